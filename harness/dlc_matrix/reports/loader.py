"""Loads directories of reports: runs of dlc-matrix, and other tools' JUnit files."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any
from xml.parsers import expat

import msgspec

from dlc_matrix.analysis.merging import merge_results
from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.incell.junit import BadReport, parse_report
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports import results_json
from dlc_matrix.reports.directory import SAFE_ID, ReportDirectory
from dlc_matrix.reports.external import find_junit_files, judge_unreadable_report, read_cell, read_file
from dlc_matrix.reports.history import HISTORY_DIRECTORY, HistoryStore
from dlc_matrix.reports.junit import OMISSIONS_SUITE
from dlc_matrix.reports.ownership import JUNIT, SIGNATURES
from dlc_matrix.reports.text import RERUN_DIRECTORY
from dlc_matrix.results import store
from dlc_matrix.results.model import COVER, HARNESS_NAME, LAST_FAILED, CellResult, LeftOutCell, RunMetadata

# A run's cells are read through its results.json. The other subdirectories contain history and reruns.
_RUN_SUBDIRECTORIES = ("cells", HISTORY_DIRECTORY, RERUN_DIRECTORY, "bisect", "support", "by-hand")


@dataclass(frozen=True)
class StoredRun:
    path: Path
    cells: tuple[tuple[CellResult, Path], ...]  # each result with its directory
    metadata: RunMetadata | None = None
    cancelled: bool = False
    external: bool = False


def load_runs(path: Path, *, exclude: Path | None = None) -> list[StoredRun]:
    """Return every run and every JUnit file under a directory, except an earlier merge's output in `exclude`."""
    if not path.is_dir():
        fix = f"pass its directory, {path.parent}" if path.exists() else "check the path"
        raise UsageError(f"{path} is not a directory of reports; {fix}")
    excluded = exclude.resolve() if exclude and exclude.is_dir() and _is_merge_output(exclude) else None
    try:
        runs, files, own_files = _search(path, excluded)
        cells = _load_external_cells(path, runs, files, excluded) if runs or files else ()
    except OSError as error:
        raise UsageError(
            f"cannot read {error.filename}: {error.strerror}; it may contain reports, so make it readable"
        ) from None
    if not (runs or cells):
        raise UsageError(f"{path} contains no reports; pass the --out of a run, or a directory of <cell>/{JUNIT}")
    return [
        *map(_load_run, runs),
        *([StoredRun(path, cells, _read_left_out(own_files), external=True)] if cells else []),
    ]


def _search(top: Path, excluded: Path | None) -> tuple[list[Path], dict[Path, list[Path]], list[Path]]:
    """Return the directories of runs, the other JUnit files by directory, and those that dlc-matrix wrote."""
    runs, files, own_files, pending = [], {}, [], [top]
    while pending:
        directory = pending.pop(0)
        found = find_junit_files(directory)
        children = [child for child in _list_directories(directory) if child.resolve() != excluded]
        if _is_run(directory):
            runs.append(directory)
            found = [file for file in found if file.name != JUNIT]
            children = [child for child in children if child.name not in _RUN_SUBDIRECTORIES]
        elif directory / JUNIT in found and _is_from_this_tool(directory / JUNIT):
            # A cell's artifacts are not reports, and a run's junit.xml only repeats the files of its cells.
            children = [child for child in children if child.name != "artifacts"]
            found = [file for file in found if not _repeats_cells(file)]
            own_files.append(directory / JUNIT)
        if found:
            files[directory] = found
        ancestors = {child.resolve() for child in (directory, *directory.parents)}
        pending += [child for child in children if child.resolve() not in ancestors]  # a link may lead back up
    return runs, files, own_files


def _is_from_this_tool(file: Path) -> bool:
    try:
        # Searching the bytes saves parsing every other tool's report twice.
        return HARNESS_NAME.encode() in file.read_bytes() and parse_report(str(file)).get("name") == HARNESS_NAME
    except (BadReport, OSError):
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
    path: Path, runs: Sequence[Path], files: dict[Path, list[Path]], excluded: Path | None
) -> tuple[tuple[CellResult, Path], ...]:
    """Load each directory with JUnit files as a cell, named after its path relative to `path`."""
    files = dict(files)
    for directory in list(_find_unfinished(path, runs, files, excluded)):
        files[directory] = [directory / JUNIT, *files.get(directory, ())]

    def make_cell_name(directory: Path) -> str:
        parts = [part for part in directory.relative_to(path).parts if part != "cells"]
        return "-".join(parts) or directory.resolve().name

    return tuple((read_cell(make_cell_name(directory), found), directory) for directory, found in sorted(files.items()))


def _find_unfinished(
    path: Path, runs: Sequence[Path], files: dict[Path, list[Path]], excluded: Path | None
) -> Iterator[Path]:
    """Yield the directories that have no report although their siblings do. A job that died leaves such a directory."""
    top = path / "cells" if (path / "cells").is_dir() else path
    report_ancestors = {parent for directory in (*runs, *files) for parent in directory.parents}
    standard = {*runs, *(directory for directory, found in files.items() if directory / JUNIT in found)}
    cell_parents = {directory.parent for directory in standard if directory != path}
    # Subdirectories of a run or a cell, such as one with coverage data, are not cells.
    for parent in (cell_parents | {top}) - (files.keys() - (cell_parents & {top})):
        if not any(map(parent.is_relative_to, runs)):
            for directory in _list_directories(parent):
                has_reports = (
                    directory in report_ancestors
                    or directory in standard
                    or (directory in files and parent not in cell_parents)
                )
                if not (has_reports or HistoryStore(directory).list_files()) and directory.resolve() != excluded:
                    yield directory


def load_last_run(directory: ReportDirectory) -> StoredRun | None:
    """Return the last run, or None if it cannot be read. A damaged run must not block the next one."""
    try:
        return _load_run(directory.path, checked=False) if _is_run(directory.path) else None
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
    return not (
        _is_run(out) or any(find_junit_files(directory) for directory in (out, *out.rglob("*")) if directory.is_dir())
    )


def _load_run(path: Path, *, checked: bool = True) -> StoredRun:
    document = results_json.load_document(path / results_json.FILE_NAME)
    try:
        if document is None:
            raise ValueError("it is missing or damaged")
        if document["format"] > results_json.FORMAT:
            raise UsageError(f"{path} has format {document['format']}, from a newer dlc-matrix; upgrade dlc-matrix")
        stored = document.get("run") and {**document["run"], "left_out": document.get("left_out", ())}
        metadata = msgspec.convert(stored, RunMetadata) if stored else None
        cell_ids = [cell["id"] for cell in document["cells"]]
        if not all(map(SAFE_ID.fullmatch, (*cell_ids, *(metadata.planned if metadata else ())))):
            raise ValueError("it contains an invalid cell id")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        file = path / results_json.FILE_NAME
        raise UsageError(f"cannot read {file}: {error}; download that run again, or rerun it") from None
    directories = [path / "cells" / name for name in cell_ids]
    if checked and (unlisted := sorted({file.parent for file in path.glob(f"cells/*/{JUNIT}")} - set(directories))):
        raise UsageError(
            f"{unlisted[0]} is not in {path / results_json.FILE_NAME}, "
            "probably because several runs were copied into one directory; "
            "give each run its own directory, or move that cell elsewhere"
        )
    cells = [_load_cell(*pair, checked=checked) for pair in zip(document["cells"], directories, strict=True)]
    cancelled = document.get("exit_code") == ExitCode.CANCELLED
    return StoredRun(path, tuple(zip(cells, directories, strict=True)), metadata, cancelled)


def _shows_failure(file: Path) -> bool:
    """Return whether a JUnit report has a failure or an error. Raise BadReport if it is damaged."""
    # A report as dlc-matrix writes it can be checked without building its tree, which takes three times as long.
    with contextlib.suppress(OSError, expat.ExpatError, ValueError, LookupError):
        content = file.read_bytes()
        if re.match(SIGNATURES[JUNIT], content) and b"xmlns" not in content and b"<!" not in content:
            expat.ParserCreate(namespace_separator="}").Parse(content, True)
            return re.search(rb"<(?:failure|error)[\s/>]", content) is not None
    return any(element.tag in ("failure", "error") for element in parse_report(str(file)).iter())


def _load_cell(listed: dict[str, Any], directory: Path, *, checked: bool) -> CellResult:
    """Load a cell from its own files, which are newer than results.json if the run was killed."""
    result = store.load_result(directory / store.FILE_NAME)
    if result is None or result.id != listed["id"]:
        state = "cannot be read" if (directory / store.FILE_NAME).exists() else "is missing"
        axes = listed["axes"] if isinstance(listed.get("axes"), dict) else {}
        return CellResult(listed["id"], axes, *judge_unreadable_report(directory / store.FILE_NAME, state))
    try:
        if checked and _shows_failure(directory / JUNIT) and result.status.passing:
            raise BadReport(f"shows a failure that {store.FILE_NAME} does not")
    except BadReport as error:
        status, reason = judge_unreadable_report(directory / JUNIT, str(error))
        return replace(result, status=status, reason=reason, allowed=False, diagnosis=None)
    others = [file for file in find_junit_files(directory) if file.name != JUNIT] if checked else []
    # Another report may add failures, but its passes must not make a cell that did not run pass.
    found = [read_file(result.id, file) for file in others]
    failing = [other for other in found if other.status.failing and other.reason.code != ReasonCode.NO_TEST_PASSED]
    return merge_results(
        [result, *(replace(result, status=other.status, reason=other.reason, cases=other.cases) for other in failing)]
    )
