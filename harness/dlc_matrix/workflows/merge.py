"""Merges stored runs into one result per cell, after checking that the runs belong together."""

import itertools
import shlex
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dlc_matrix.analysis.gates import apply_gates
from dlc_matrix.analysis.joining import join_parts
from dlc_matrix.analysis.merging import merge_results
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import UsageError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports.loader import StoredRun, load_runs
from dlc_matrix.reports.omissions import PYTEST_ARGUMENTS_NOTE
from dlc_matrix.results.model import LAST_FAILED, CellResult, LeftOutCell, Reason, RunMetadata, Status, exit_code
from dlc_matrix.runtimes.registry import uses_lock

MISSING = Reason(ReasonCode.MISSING, "it was planned, and no report has it; look for the shard that did not finish")

# The results that the runs have for one cell, each with its directory.
Sources = list[tuple[CellResult, Path]]


@dataclass(frozen=True)
class MergedRuns:
    results: dict[str, CellResult]
    sources: dict[str, Sources]
    metadata: RunMetadata | None
    cancelled: bool


def merge_runs(
    runs: Sequence[StoredRun], planned: Mapping[str, Mapping[str, str]], left_out: Sequence[LeftOutCell] = ()
) -> MergedRuns:
    """`planned` maps cell ids to axes. A cell that it or a run planned, and that no run has, is `not-run`.

    A cell that the plan or a run left out stays left out, unless another run has it or was expected to.
    """
    metadata = _merge_metadata(runs)
    if planned and metadata and not uses_lock(metadata.runtime):
        raise UsageError(f"the {metadata.runtime} runtime makes cells of its own, which no plan has; leave out --plan")
    found: dict[str, Sources] = defaultdict(list)
    for run in runs:
        for result, directory in _note_pytest_args(run, metadata).cells:
            found[result.id].append((result, directory))
    sources = {cell_id: found.get(cell_id, []) for cell_id in [*planned, *_list_expected(runs), *found]}
    omitted = {cell.id: cell for cell in (*left_out, *(metadata.left_out if metadata else ()))}
    if omitted:
        still_omitted = tuple(cell for cell in omitted.values() if cell.id not in sources)
        metadata = replace(metadata or RunMetadata(), left_out=still_omitted)
    if not sources:
        raise UsageError("there is no cell to report on, so nothing was tested; name a table that has some")
    results = {}
    for cell_id, pairs in sources.items():
        if pairs:
            results[cell_id] = merge_results(join_parts([result for result, _ in pairs]))
        else:
            results[cell_id] = CellResult(cell_id, planned.get(cell_id, {}), Status.NOT_RUN, MISSING)
    has_cancelled_cell = any(result.reason.code == ReasonCode.CANCELLED for result in results.values())
    return MergedRuns(results, sources, metadata, has_cancelled_cell and any(run.cancelled for run in runs))


def load_verdict(path: Path) -> RunResult:
    """Return the results under a directory and their exit code, without writing anything.

    The directory of one run gives that run's own cells, even if it was a shard. Anything else is merged.
    """
    runs = load_runs(path)
    if len(runs) == 1 and runs[0].path == path and runs[0].metadata:
        results, cancelled = {result.id: result for result, _ in runs[0].cells}, runs[0].cancelled
        metadata: RunMetadata | None = runs[0].metadata
    else:
        merged = merge_runs(runs, {})
        results, cancelled, metadata = merged.results, merged.cancelled, merged.metadata
    gated = [apply_gates(result, results) for result in results.values()]
    return RunResult(gated, exit_code(gated, cancelled=cancelled), metadata)


def _list_expected(runs: Sequence[StoredRun]) -> list[str]:
    """Return the cells that the runs planned, apart from those that a run with --last-failed then left out."""
    known = [run.metadata for run in runs if run.metadata]
    # The shards of a run have the same plan, and each knows only what it has left out itself.
    left_out: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for metadata in known:
        left_out[metadata.planned].update(cell.id for cell in metadata.left_out if cell.reason == LAST_FAILED)
    return [cell_id for planned, spared in left_out.items() for cell_id in planned if cell_id not in spared]


def _merge_metadata(runs: Sequence[StoredRun]) -> RunMetadata | None:
    known = [(run.path, run.metadata) for run in runs if run.metadata]
    for (first, one), (second, other) in itertools.combinations(known, 2):
        if difference := one.differs_from(other):
            raise UsageError(
                f"cannot merge {first} and {second} because they used different {difference}; run every shard "
                "with one command, on one commit and one matrix.lock, or compare the two with --baseline"
            )
    _check_shards([(path, metadata) for path, metadata in known if metadata.shard])
    if not known:
        return None
    all_metadata = [metadata for _, metadata in known]
    pytest_args = {metadata.pytest_args for metadata in all_metadata}
    return replace(
        max(all_metadata, key=lambda metadata: bool(metadata.code)),
        pytest_args=pytest_args.pop() if len(pytest_args) == 1 else (),
        shard=None,
        planned=tuple(dict.fromkeys(cell_id for metadata in all_metadata for cell_id in metadata.planned)),
        lock={key: value for metadata in all_metadata for key, value in metadata.lock.items()},
        left_out=tuple(cell for metadata in all_metadata for cell in metadata.left_out),
        last_failed=all(metadata.last_failed for metadata in all_metadata),
    )


def _note_pytest_args(run: StoredRun, common: RunMetadata | None) -> StoredRun:
    """Add a note to each cell of a run that chose other tests than the rest did."""
    if not (run.metadata and common) or run.metadata.pytest_args in ((), common.pytest_args):
        return run
    note = f"{PYTEST_ARGUMENTS_NOTE} {shlex.join(run.metadata.pytest_args)}"
    cells = tuple(
        (replace(result, notes=tuple(dict.fromkeys([*result.notes, note]))), directory)
        for result, directory in run.cells
    )
    return replace(run, cells=cells)


def _check_shards(shards: Sequence[tuple[Path, RunMetadata]]) -> None:
    """Refuse shards of one plan that disagree. Separate plans, such as for CPU and GPU cells, may be merged."""
    names = [metadata.shard for _, metadata in shards]
    one_series = len(set(names)) == len(names) and len({str(name).partition("/")[2] for name in names}) == 1
    for (first, one), (second, other) in itertools.combinations(shards, 2):
        cells, other_cells = set(one.planned), set(other.planned)
        if cells != other_cells and (one_series or cells & other_cells):
            difference = f"only one of them planned the cell {min(cells ^ other_cells)}"
        elif cells == other_cells and one.pytest_args != other.pytest_args:
            difference = f"pytest had {_quote(one.pytest_args)} in one and {_quote(other.pytest_args)} in the other"
        else:
            continue
        raise UsageError(
            f"the shards {first} and {second} ran different selections: {difference}; "
            "give every shard the same cells, and the same arguments after --"
        )


def _quote(arguments: Sequence[str]) -> str:
    return f"`{shlex.join(arguments)}`" if arguments else "no arguments"
