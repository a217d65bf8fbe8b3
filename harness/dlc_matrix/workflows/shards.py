"""Checks that several runs can be shown as one."""

import itertools
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.reports.reading import StoredRun
from dlc_matrix.results.origin import Origin

_Known = tuple[Path, Origin]


def common_origin(runs: Sequence[StoredRun]) -> Origin | None:
    known = [(run.path, run.origin) for run in runs if run.origin]
    for (first, one), (second, other) in itertools.combinations(known, 2):
        if difference := one.differs_from(other):
            raise UsageError(
                f"{first} and {second} ran on different {difference}, so they make no one verdict; run every shard "
                "with one command, on one commit and one matrix.lock, or compare the two with --baseline"
            )
    _check_shards([(path, origin) for path, origin in known if origin.shard])
    if not known:
        return None
    origins = [origin for _, origin in known]
    return replace(
        max(origins, key=lambda origin: bool(origin.code)),
        pytest_args=_shared_arguments(runs),
        shard=None,
        planned=tuple(dict.fromkeys(cell for origin in origins for cell in origin.planned)),
        lock={question: answer for origin in origins for question, answer in origin.lock.items()},
    )


def with_arguments_noted(run: StoredRun, common: Origin | None) -> StoredRun:
    """Separate runs may choose different tests, and then each cell says which it ran."""
    if not (run.origin and common) or run.origin.pytest_args in ((), common.pytest_args):
        return run
    note = f"ran with the pytest arguments {shlex.join(run.origin.pytest_args)}"
    return replace(
        run,
        cells=tuple(
            (replace(one, notes=tuple(dict.fromkeys([*one.notes, note]))), folder) for one, folder in run.cells
        ),
    )


def _shared_arguments(runs: Sequence[StoredRun]) -> tuple[str, ...]:
    arguments = {run.origin.pytest_args for run in runs if run.origin}
    return arguments.pop() if len(arguments) == 1 else ()


def _check_shards(shards: Sequence[_Known]) -> None:
    """Shards of separate plans may be merged, as when the CPU and the GPU cells were each sharded."""
    numbers = [origin.shard for _, origin in shards]
    one_series = len(set(numbers)) == len(numbers) and len({str(name).partition("/")[2] for name in numbers}) == 1
    for (first, one), (second, other) in itertools.combinations(shards, 2):
        mine, theirs = set(one.planned), set(other.planned)
        if mine != theirs and (one_series or mine & theirs):
            difference = f"only one of them planned the cell {min(mine ^ theirs)}"
        elif mine == theirs and one.pytest_args != other.pytest_args:
            difference = (
                f"pytest had {_described(one.pytest_args)} in one and {_described(other.pytest_args)} in the other"
            )
        else:
            continue
        raise UsageError(
            f"the shards {first} and {second} ran different selections: {difference}; "
            "give every shard the same cells, and the same arguments after --"
        )


def _described(arguments: Sequence[str]) -> str:
    return f"`{shlex.join(arguments)}`" if arguments else "no arguments"
