"""Adds runs to the history, and reads it from its store or from folders of reports."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from dlc_matrix.analysis.trends import Trends, find_trends
from dlc_matrix.errors import UsageError
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.history import HistoryStore, is_valid_time
from dlc_matrix.reports.loader import StoredRun, load_runs
from dlc_matrix.results.history import RunRecord, drop_repeats, format_time, make_record
from dlc_matrix.results.model import CellResult

Warn = Callable[[str], None]


def remember(
    store: HistoryStore,
    records: Iterable[RunRecord | None],
    cells: Collection[str],
    warn: Warn,
) -> Trends:
    """Add runs to the store, and return the trends of these cells. No verdict depends on it, so it never fails."""
    try:
        for record in filter(None, records):
            store.add(record)
    except OSError as error:
        warn(f"cannot add this run to the history in {store.path}: {error.strerror}")
    return find_trends(store.load(warn), cells)


def load_store(reports: ReportDirectory, warn: Warn) -> list[RunRecord]:
    records = reports.history.load(warn)
    if not reports.history.list_files():
        warn(f"there is no history in {reports.history.path}; `dlc-matrix run` starts one, or name folders of reports")
    return records


def load_folders(paths: Sequence[Path], warn: Warn) -> list[RunRecord]:
    """Return the runs whose reports are in these folders or below them. A folder may also be a history store."""
    records: list[RunRecord] = []
    for path in dict.fromkeys(paths):
        if (store := HistoryStore(path)).list_files():
            records += store.load(warn)
            continue
        for run in map(add_times, load_runs(path)):
            records += filter(None, [make_record((result, run.metadata) for result, _ in run.cells)])
    return drop_repeats(records)


def save(records: Sequence[RunRecord], reports: ReportDirectory) -> None:
    reports.create()
    try:
        for record in records:
            reports.history.add(record)
    except OSError as error:
        raise UsageError(
            f"cannot write to {reports.history.path}: {error.strerror}; choose another folder with --out"
        ) from None


def add_times(run: StoredRun) -> StoredRun:
    """Date the results of release 0.1.0 and of other tools, which have no time, by when their files were written."""

    def add_time(result: CellResult, folder: Path) -> CellResult:
        if is_valid_time(result.run_started):
            return result
        written = [path.lstat().st_mtime for path in folder.glob("*.xml")]
        return replace(result, run_started=format_time(max(written)) if written else None)

    return replace(run, cells=tuple((add_time(result, folder), folder) for result, folder in run.cells))
