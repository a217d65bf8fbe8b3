"""The `report` command: many folders, one verdict."""

import json
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from dlc_matrix.analysis.merging import rank_result
from dlc_matrix.analysis.rules import Rules
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import UsageError
from dlc_matrix.reports.directory import SAFE_ID, ReportDirectory
from dlc_matrix.reports.loader import StoredRun, load_runs
from dlc_matrix.results.model import CellResult, Status
from dlc_matrix.workflows.explain import Baseline, Explainer
from dlc_matrix.workflows.merge import MISSING, Sources, merge_runs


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
    merged = merge_runs(runs, planned)
    cells, sources = merged.results, merged.sources
    explainer = Explainer(folder, options.rules, options.baseline)
    with folder.held():
        in_place = any(run.path.resolve() == folder.path.resolve() and not run.foreign for run in runs)
        if in_place:
            staying = [cell for cell in cells if not _source_to_copy(sources[cell], folder.cell(cell))]
            folder.check_ownership(cells, untouched=list(map(folder.artifacts, staying)))
        else:
            folder.begin([CellResult(cell, {}, Status.NOT_RUN, MISSING) for cell in cells])
        for cell in cells:
            _gather(sources[cell], folder, cell)
        results = [explainer.judged(result, cells) for result in cells.values()]
        explanation = explainer.explain(results, merged.metadata, cancelled=merged.cancelled)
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
    folder.write_cell(CellResult(cell_id, {}, Status.NOT_RUN, MISSING))
    # No link is followed: a folder from elsewhere must not bring this machine's files into the report.
    if (log := source / "log.txt").is_file() and not log.is_symlink():
        shutil.copyfile(log, destination / "log.txt")
    if (artifacts := source / "artifacts").is_dir() and not artifacts.is_symlink():
        shutil.copytree(artifacts, destination / "artifacts", ignore=_links, dirs_exist_ok=True)


def _links(folder: str, names: list[str]) -> list[str]:
    return [name for name in names if Path(folder, name).is_symlink()]
