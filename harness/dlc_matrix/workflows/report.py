"""The `report` command: many folders, one verdict."""

import itertools
import json
import shlex
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dlc_matrix.analysis.merging import merge_results, rank_result
from dlc_matrix.analysis.rules import Rules
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import UsageError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports.directory import SAFE_ID, ReportDirectory
from dlc_matrix.reports.loader import StoredRun, load_runs
from dlc_matrix.results.model import CellResult, Reason, RunMetadata, Status
from dlc_matrix.runtimes.registry import uses_lock
from dlc_matrix.workflows.explain import Baseline, Explainer

Sources = list[tuple[CellResult, Path]]
_MISSING = Reason(ReasonCode.MISSING, "it was planned, and no report has it; look for the shard that did not finish")


@dataclass(frozen=True)
class ReportOptions:
    folder: ReportDirectory
    rules: Callable[[], Rules]
    plan: Path | None = None
    baseline: Baseline | None = None


def report(paths: Sequence[Path], options: ReportOptions) -> RunResult:
    folder = options.folder
    planned = _planned(options.plan) if options.plan else {}
    # With a plan, shards that left nothing at all are missing like any other.
    present = [path for path in dict.fromkeys(paths) if not options.plan or (path.exists() and not _is_empty(path))]
    runs = [run for path in present for run in load_runs(path, but_for=folder.path)]
    _check_apart(runs, folder.path)
    origin = common_origin(runs)
    runs = [with_arguments_noted(run, origin) for run in runs]
    if planned and origin and not uses_lock(origin.runtime):
        raise UsageError(f"the {origin.runtime} runtime makes cells of its own, which no plan has; leave out --plan")
    sources: dict[str, Sources] = defaultdict(list)
    for result, cell_folder in (cell for run in runs for cell in run.cells):
        sources[result.id].append((result, cell_folder))
    cells = {
        cell: merge_results([result for result, _ in sources[cell]])
        if sources[cell]
        else CellResult(cell, planned.get(cell, {}), Status.NOT_RUN, _MISSING)
        for cell in dict.fromkeys([*planned, *(origin.planned if origin else ()), *sources])
    }
    if not cells:
        raise UsageError("there is no cell to report on, so nothing was tested; name a table that has some")
    cancelled = any(run.cancelled for run in runs) and any(
        r.reason.code == ReasonCode.CANCELLED for r in cells.values()
    )
    explainer = Explainer(folder, options.rules, options.baseline)
    with folder.held():
        in_place = any(run.path.resolve() == folder.path.resolve() and not run.foreign for run in runs)
        if in_place:
            staying = [cell for cell in cells if not _source_to_copy(sources[cell], folder.cell(cell))]
            folder.check_ownership(cells, untouched=list(map(folder.artifacts, staying)))
        else:
            folder.begin([CellResult(cell, {}, Status.NOT_RUN, _MISSING) for cell in cells])
        for cell in cells:
            _gather(sources[cell], folder, cell)
        results = [explainer.judged(result, cells) for result in cells.values()]
        explanation = explainer.explain(results, origin, cancelled=cancelled)
        for result in results:
            folder.write_cell(result)
        folder.write_run(replace(explanation, merged=not in_place))
    return explanation


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _planned(path: Path) -> dict[str, dict[str, str]]:
    """Each cell's axes, from what `plan --json` or `plan --github` printed."""
    try:
        plan = json.loads(path.read_bytes())
        if "include" in plan:
            found = {cell: dict[str, str]() for job in plan["include"] for cell in job["cells"]}
        else:
            found = {cell["id"]: dict(cell["axes"]) for cell in plan["cells"]}
        if not all(map(SAFE_ID.fullmatch, found)):
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a plan"
        raise UsageError(f"cannot read {path}: {cause}; save what `dlc-matrix plan --json` prints") from None
    return found


def _check_apart(runs: Sequence[StoredRun], out: Path) -> None:
    for run in runs:
        in_place = run.path.resolve() == out.resolve()
        folders = [cell.resolve() for _, cell in run.cells]
        inside = any(cell == out.resolve() or cell.is_relative_to(out.resolve() / "cells") for cell in folders)
        if (run.foreign and in_place) or (inside and (run.foreign or not in_place)):
            raise UsageError(f"{out} holds reports that would be written over; choose another folder with --out")


def _source_to_copy(sources: Sources, destination: Path) -> Path | None:
    """Return the folder of the result that stands for the cell, unless it is the destination."""
    source = max(sources, key=lambda pair: rank_result(pair[0]))[1] if sources else destination
    return source if source.resolve() != destination.resolve() else None


def _gather(sources: Sources, folder: ReportDirectory, cell_id: str) -> None:
    """Copy the log and artifacts of the result that stands for the cell."""
    destination = folder.cell(cell_id)
    if not (source := _source_to_copy(sources, destination)):
        return
    folder.forget_cell(cell_id)
    folder.write_cell(CellResult(cell_id, {}, Status.NOT_RUN, _MISSING))
    # No link is followed: a folder from elsewhere must not bring this machine's files into the report.
    if (log := source / "log.txt").is_file() and not log.is_symlink():
        shutil.copyfile(log, destination / "log.txt")
    if (artifacts := source / "artifacts").is_dir() and not artifacts.is_symlink():
        shutil.copytree(artifacts, destination / "artifacts", ignore=_links, dirs_exist_ok=True)


def _links(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name).is_symlink()]


_Known = tuple[Path, RunMetadata]


def common_origin(runs: Sequence[StoredRun]) -> RunMetadata | None:
    known = [(run.path, run.metadata) for run in runs if run.metadata]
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


def with_arguments_noted(run: StoredRun, common: RunMetadata | None) -> StoredRun:
    """Separate runs may choose different tests, and then each cell says which it ran."""
    if not (run.metadata and common) or run.metadata.pytest_args in ((), common.pytest_args):
        return run
    note = f"ran with the pytest arguments {shlex.join(run.metadata.pytest_args)}"
    return replace(
        run,
        cells=tuple(
            (replace(one, notes=tuple(dict.fromkeys([*one.notes, note]))), folder) for one, folder in run.cells
        ),
    )


def _shared_arguments(runs: Sequence[StoredRun]) -> tuple[str, ...]:
    arguments = {run.metadata.pytest_args for run in runs if run.metadata}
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
