"""Merges stored runs into one reports directory with one verdict."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec

from dlc_matrix.analysis.merging import rank_result
from dlc_matrix.analysis.rules import Rules
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import UsageError
from dlc_matrix.reports.directory import SAFE_ID, ReportDirectory
from dlc_matrix.reports.loader import StoredRun, load_runs
from dlc_matrix.reports.ownership import LOG
from dlc_matrix.reports.part_files import add_part_files
from dlc_matrix.results import store
from dlc_matrix.results.history import RunRecord, make_record
from dlc_matrix.results.model import CellResult, LeftOutCell, Status
from dlc_matrix.results.parts import name_parts
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.coverage import merge_coverage
from dlc_matrix.workflows.explain import Baseline, Explainer
from dlc_matrix.workflows.history import add_times, remember
from dlc_matrix.workflows.merge import MISSING, Sources, merge_runs


@dataclass(frozen=True)
class ReportOptions:
    reports: ReportDirectory
    rules: Callable[[], Rules]
    plan: Path | None = None
    baseline: Baseline | None = None
    root: Path = Path()  # the directory of the code, which a coverage report shows


def report(
    paths: Sequence[Path], options: ReportOptions, warn: Callable[[str], None], cancellation: Cancellation
) -> RunResult:
    reports = options.reports
    planned, left_out = _read_plan(options.plan) if options.plan else ({}, [])
    # With a plan, a missing or empty directory is not an error, because its cells are reported as missing.
    present = [path for path in dict.fromkeys(paths) if not options.plan or (path.exists() and not _is_empty(path))]
    runs = [add_times(run) for path in present for run in load_runs(path, exclude=reports.path)]
    _check_out_is_separate(runs, reports.path)
    merged = merge_runs(runs, planned, left_out)
    cells, sources = merged.results, merged.sources
    explainer = Explainer(reports, options.rules, options.baseline)
    with reports.locked():
        in_place = any(run.path.resolve() == reports.path.resolve() and not run.external for run in runs)
        if in_place:
            staying = [cell for cell in cells if not _source_to_copy(sources[cell], reports.cell(cell))]
            reports.check_ownership(cells, untouched=list(map(reports.artifacts, staying)))
        else:
            reports.begin([CellResult(cell, {}, Status.NOT_RUN, MISSING) for cell in cells])
        for cell in cells:
            if _has_only_parts(sources[cell]):
                _copy_part_files(sources[cell], reports, cell)
            else:
                _copy_cell_files(sources[cell], reports, cell, in_place=in_place)
        results = [explainer.judged(result, cells) for result in cells.values()]
        run_result = explainer.explain(results, merged.metadata, cancelled=merged.cancelled)
        for result in results:
            reports.write_cell(result)
        run_result = replace(run_result, coverage=merge_coverage(results, reports, options.root, cancellation))
        trends = remember(reports.history, _list_records(runs, results), cells, warn)
        reports.write_run(replace(run_result, merged=not in_place, trends=trends))
    return run_result


def _list_records(runs: Sequence[StoredRun], results: Sequence[CellResult]) -> list[RunRecord | None]:
    """Runs of different cells are the shards of one run. Runs that repeat a cell stay apart in the history."""
    metadata = [(result.id, run.metadata) for run in runs for result, _ in run.cells]
    by_cell = dict(metadata)
    whole = [result.id for run in runs for result, _ in run.cells if not result.lacks_parts]
    if len(set(whole)) < len(whole):
        return [make_record((result, run.metadata) for result, _ in run.cells) for run in runs]
    return [make_record((result, by_cell.get(result.id)) for result in results)]


def _is_empty(path: Path) -> bool:
    return path.is_dir() and not any(path.iterdir())


def _read_plan(path: Path) -> tuple[dict[str, dict[str, str]], list[LeftOutCell]]:
    """Return each cell's axes by its id, and the cells that were left out, from `plan --json` or `plan --github`."""
    try:
        plan = json.loads(path.read_bytes())
        if "include" in plan:
            found = {cell: dict[str, str]() for job in plan["include"] for cell in job["cells"]}
            omitted = [{"id": cell} for job in plan["include"] if "left-out" in job for cell in job["left-out"]]
        else:
            found = {cell["id"]: dict(cell["axes"]) for cell in plan["cells"]}
            omitted = plan.get("left_out", [])
        left_out = msgspec.convert(omitted, list[LeftOutCell])
        if not all(map(SAFE_ID.fullmatch, found)):
            raise ValueError
    except (OSError, ValueError, KeyError, TypeError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a plan"
        raise UsageError(f"cannot read {path}: {cause}; save what `dlc-matrix plan --json` prints") from None
    return found, left_out


def _check_out_is_separate(runs: Sequence[StoredRun], out: Path) -> None:
    for run in runs:
        in_place = run.path.resolve() == out.resolve()
        directories = [cell.resolve() for _, cell in run.cells]
        inside = any(cell == out.resolve() or cell.is_relative_to(out.resolve() / "cells") for cell in directories)
        if (run.external and in_place) or (inside and (run.external or not in_place)):
            raise UsageError(f"{out} holds reports that would be written over; choose another directory with --out")


def _source_to_copy(sources: Sources, destination: Path) -> Path | None:
    """Return the directory of the result that stands for the cell, unless it is the destination."""
    source = max(sources, key=lambda pair: rank_result(pair[0]))[1] if sources else destination
    return source if source.resolve() != destination.resolve() else None


def _copy_cell_files(sources: Sources, reports: ReportDirectory, cell_id: str, *, in_place: bool) -> None:
    """Copy the log and artifacts of the result that stands for the cell."""
    destination = reports.cell(cell_id)
    if not (source := _source_to_copy(sources, destination)):
        return
    if in_place:  # otherwise the cell is new
        reports.delete_cell(cell_id)
        reports.write_cell(CellResult(cell_id, {}, Status.NOT_RUN, MISSING))
    # Links are not followed, so that a downloaded directory cannot bring this machine's files into the report.
    if (log := source / LOG).is_file() and not log.is_symlink():
        shutil.copyfile(log, destination / LOG)
    if (artifacts := source / "artifacts").is_dir() and not artifacts.is_symlink():
        shutil.copytree(artifacts, destination / "artifacts", ignore=_list_links, dirs_exist_ok=True)


def _has_only_parts(sources: Sources) -> bool:
    return len(sources) > 1 and all(result.lacks_parts for result, _ in sources)


def _copy_part_files(sources: Sources, reports: ReportDirectory, cell_id: str) -> None:
    """Join the logs and artifacts of the shards that each ran some parts of the cell."""
    destination = reports.cell(cell_id)
    others = [(result, source) for result, source in sources if source.resolve() != destination.resolve()]
    if len(others) == len(sources):
        reports.delete_cell(cell_id)
    # Without its list of artifacts, the result lists them anew when it is written.
    (destination / store.FILE_NAME).unlink(missing_ok=True)
    reports.write_cell(CellResult(cell_id, {}, Status.NOT_RUN, MISSING))
    for result, source in others:
        indexes = [part.index for part in result.split.parts] if result.split else []
        add_part_files(source, destination, min(indexes, default=0), f"the shard with {name_parts(indexes)}")


def _list_links(directory: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(directory, name).is_symlink()]
