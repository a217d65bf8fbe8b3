"""Reads folders of reports back: this tool's runs, and other tools' JUnit files."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec

from dlc_matrix.analysis.merging import merge_results
from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports import results_json
from dlc_matrix.reports.directory import SAFE_ID, ReportDirectory
from dlc_matrix.reports.external import JUNIT, find_junit_files, judge_unreadable_report, read_cell, read_file
from dlc_matrix.reports.history import HISTORY_DIRECTORY, HistoryStore
from dlc_matrix.reports.junit import OMISSIONS_SUITE
from dlc_matrix.reports.text import RERUN_DIRECTORY
from dlc_matrix.results import store
from dlc_matrix.results.junit_reader import BadReport, parse_report
from dlc_matrix.results.model import COVER, HARNESS_NAME, LAST_FAILED, CellResult, LeftOutCell, RunMetadata

# A run's cells are read through its results.json. The other folders hold later looks at single cells.
_PARTS_OF_A_RUN = ("cells", HISTORY_DIRECTORY, RERUN_DIRECTORY, "bisect", "by-hand")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    cells: tuple[tuple[CellResult, Path], ...]  # each with its folder
    metadata: RunMetadata | None = None
    cancelled: bool = False
    foreign: bool = False


def load_runs(path: Path, *, but_for: Path | None = None) -> list[StoredRun]:
    """Return every run and every JUnit file under a folder. An earlier merge in `but_for` is passed over."""
    if not path.is_dir():
        fix = f"name its folder, {path.parent}" if path.exists() else "check the path"
        raise UsageError(f"{path} is not a folder of reports; {fix}")
    spare = but_for.resolve() if but_for and but_for.is_dir() and _is_merge_output(but_for) else None
    try:
        runs, files, own_files = _search(path, spare)
        cells = _load_external_cells(path, runs, files, spare) if runs or files else ()
    except OSError as error:
        raise UsageError(f"cannot read {error.filename}: {error.strerror}; it may hold reports, so fix that") from None
    if not (runs or cells):
        raise UsageError(f"{path} holds no reports; name the --out of a run, or a folder of <cell>/{JUNIT}")
    return [
        *map(_load_run, runs),
        *([StoredRun(path, cells, _read_left_out(own_files), foreign=True)] if cells else []),
    ]


def _search(top: Path, spare: Path | None) -> tuple[list[Path], dict[Path, list[Path]], list[Path]]:
    """Return the folders of this tool's runs, the other JUnit files by folder, and those that this tool wrote."""
    runs, files, own_files, pending = [], {}, [], [top]
    while pending:
        folder = pending.pop(0)
        found, inner = find_junit_files(folder), [one for one in _list_directories(folder) if one.resolve() != spare]
        if _is_run(folder):
            runs.append(folder)
            found = [file for file in found if file.name != JUNIT]
            inner = [one for one in inner if one.name not in _PARTS_OF_A_RUN]
        elif folder / JUNIT in found and _is_from_this_tool(folder / JUNIT):
            # The files that a cell's tests left are not reports, and a run's file only repeats those of its cells.
            inner = [one for one in inner if one.name != "artifacts"]
            found = [file for file in found if not _repeats_cells(file)]
            own_files.append(folder / JUNIT)
        if found:
            files[folder] = found
        ancestors = {one.resolve() for one in (folder, *folder.parents)}
        pending += [one for one in inner if one.resolve() not in ancestors]  # a link may lead back up
    return runs, files, own_files


def _is_from_this_tool(file: Path) -> bool:
    try:
        return parse_report(str(file)).get("name") == HARNESS_NAME
    except BadReport:
        return False


def _repeats_cells(file: Path) -> bool:
    if file.name != JUNIT:
        return False
    names = [suite.get("name", "") for suite in parse_report(str(file))]
    return all((file.parent / "cells" / name / JUNIT).is_file() for name in names if name != OMISSIONS_SUITE)


def _read_left_out(files: Sequence[Path]) -> RunMetadata | None:
    """Recover what runs left out from their JUnit files, for when nothing else of those runs was kept."""
    left_out = [
        LeftOutCell(cell_id, reason=reason)
        for root in map(parse_report, map(str, files))
        for reason in (COVER, LAST_FAILED)
        for skipped in root.iterfind(f"*[@name='{OMISSIONS_SUITE}']/*[@name='left-out[{reason}]']/skipped")
        for cell_id in (skipped.text or "").split()
    ]
    return RunMetadata(left_out=tuple(left_out)) if left_out else None


def _load_external_cells(
    path: Path, runs: Sequence[Path], files: dict[Path, list[Path]], spare: Path | None
) -> tuple[tuple[CellResult, Path], ...]:
    """Each folder with JUnit files is a cell, and is named by its path from the top."""
    files = dict(files)
    for folder in list(_find_unfinished(path, runs, files, spare)):
        files[folder] = [folder / JUNIT, *files.get(folder, ())]

    def name_of(folder: Path) -> str:
        parts = [part for part in folder.relative_to(path).parts if part != "cells"]
        return "-".join(parts) or folder.resolve().name

    return tuple((read_cell(name_of(folder), found), folder) for folder, found in sorted(files.items()))


def _find_unfinished(
    path: Path, runs: Sequence[Path], files: dict[Path, list[Path]], spare: Path | None
) -> Iterator[Path]:
    """Yield the folders that lack a report although those beside them have one, as a job that died leaves them."""
    top = path / "cells" if (path / "cells").is_dir() else path
    holders = {parent for folder in (*runs, *files) for parent in folder.parents}
    standard = {*runs, *(folder for folder, found in files.items() if folder / JUNIT in found)}
    lists = {folder.parent for folder in standard if folder != path}
    # The folders inside a run or a cell are its own, such as one with coverage data.
    for parent in (lists | {top}) - (files.keys() - (lists & {top})):
        if not any(map(parent.is_relative_to, runs)):
            for folder in _list_directories(parent):
                has_reports = folder in holders or folder in standard or (folder in files and parent not in lists)
                if not (has_reports or HistoryStore(folder).list_files()) and folder.resolve() != spare:
                    yield folder


def load_last_run(folder: ReportDirectory) -> StoredRun | None:
    """Whatever is wrong with it, it must not stand in the way of the next."""
    try:
        return _load_run(folder.path, checked=False) if _is_run(folder.path) else None
    except UsageError:
        return None


def _list_directories(path: Path) -> Iterator[Path]:
    return (one for one in sorted(path.iterdir()) if one.is_dir() and not one.name.startswith((".", "__")))


def _is_run(path: Path) -> bool:
    return (
        any(path.glob(f"cells/*/{store.FILE_NAME}"))
        or results_json.load_document(path / results_json.FILE_NAME) is not None
    )


def _is_merge_output(out: Path) -> bool:
    if document := results_json.load_document(out / results_json.FILE_NAME):
        return bool(document.get("merged"))
    return not (_is_run(out) or any(find_junit_files(folder) for folder in (out, *out.rglob("*")) if folder.is_dir()))


def _load_run(path: Path, *, checked: bool = True) -> StoredRun:
    document = results_json.load_document(path / results_json.FILE_NAME)
    try:
        if document is None:
            raise ValueError("it is missing or damaged")
        if document["format"] > results_json.FORMAT:
            raise UsageError(f"{path} has format {document['format']}, from a newer dlc-matrix; upgrade dlc-matrix")
        stored = document.get("run") and {**document["run"], "left_out": document.get("left_out", ())}
        origin = msgspec.convert(stored, RunMetadata) if stored else None
        if not all(
            SAFE_ID.fullmatch(name) for name in (*_list_ids(document["cells"]), *(origin.planned if origin else ()))
        ):
            raise ValueError("it names a cell that no matrix could have")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        file = path / results_json.FILE_NAME
        raise UsageError(f"cannot read {file}: {error}; fetch that run again, or repeat it") from None
    folders = [path / "cells" / name for name in _list_ids(document["cells"])]
    if checked and (unlisted := sorted({file.parent for file in path.glob(f"cells/*/{JUNIT}")} - set(folders))):
        raise UsageError(
            f"{unlisted[0]} is not in {path / results_json.FILE_NAME}, "
            "as when several runs were copied into one folder; give each run a folder of its own, or move that away"
        )
    cells = [_load_cell(*pair, checked=checked) for pair in zip(document["cells"], folders, strict=True)]
    cancelled = document.get("exit_code") == ExitCode.CANCELLED
    return StoredRun(path, tuple(zip(cells, folders, strict=True)), origin, cancelled)


def _list_ids(cells: Sequence[dict[str, Any]]) -> list[str]:
    return [cell["id"] for cell in cells]


def _load_cell(listed: dict[str, Any], folder: Path, *, checked: bool) -> CellResult:
    """The cell's own files are the newer: a run that is killed has written those, and not results.json."""
    result = store.load_result(folder / store.FILE_NAME)
    if result is None or result.id != listed["id"]:
        state = "cannot be read" if (folder / store.FILE_NAME).exists() else "is missing"
        axes = listed["axes"] if isinstance(listed.get("axes"), dict) else {}
        return CellResult(listed["id"], axes, *judge_unreadable_report(folder / store.FILE_NAME, state))
    try:
        root = parse_report(str(folder / JUNIT)) if checked else None
        if root is not None and result.status.passing and any(one.tag in ("failure", "error") for one in root.iter()):
            raise BadReport(f"shows a failure that {store.FILE_NAME} does not")
    except BadReport as error:
        status, reason = judge_unreadable_report(folder / JUNIT, str(error))
        return replace(result, status=status, reason=reason, allowed=False, diagnosis=None)
    others = [file for file in find_junit_files(folder) if file.name != JUNIT] if checked else []
    # Another report may add failures, but its passes must not stand for a cell that did not run.
    found = [read_file(result.id, file) for file in others]
    red = [one for one in found if one.status.failing and one.reason.code != ReasonCode.NO_TEST_PASSED]
    return merge_results(
        [result, *(replace(result, status=one.status, reason=one.reason, cases=one.cases) for one in red)]
    )
