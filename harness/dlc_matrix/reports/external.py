"""Finds other tools' JUnit files in a directory, and reads them as one cell."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dlc_matrix.analysis.merging import merge_results
from dlc_matrix.incell.junit import BadReport
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.junit_reader import read_external_report
from dlc_matrix.results.model import CellResult, Reason, Status
from dlc_matrix.util.text import digest

_ROOT_ELEMENT = re.compile(rb"<(?:\w+:)?testsuites?[\s/>]")
_HEAD_BYTES = 4096


def find_junit_files(directory: Path) -> list[Path]:
    """Return the XML files whose name or content marks them as JUnit reports, unlike coverage.xml."""
    candidates = (path for path in sorted(directory.iterdir()) if path.suffix.lower() == ".xml" and not path.is_dir())
    return [path for path in candidates if not path.name.startswith("._") and _is_junit(path)]


def _is_junit(path: Path) -> bool:
    if re.match(r"(?i:junit)|TEST-", path.name):
        return True
    try:
        with path.open("rb") as file:
            return bool(_ROOT_ELEMENT.search(file.read(_HEAD_BYTES).replace(b"\0", b"")))  # UTF-16 has zero bytes
    except OSError:
        return True  # the error is reported when the file is read


def read_cell(name: str, files: Sequence[Path]) -> CellResult:
    safe = re.sub(r"[^\w.-]+", "_", name).lstrip(".-")
    cell_id = name if safe == name else f"{safe}_{digest(name, length=6)}"
    return combine_files([read_file(cell_id, path) for path in files])


def read_file(cell_id: str, path: Path) -> CellResult:
    try:
        return read_external_report(cell_id, path)
    except BadReport as error:
        return CellResult(cell_id, {}, *judge_unreadable_report(path, str(error)))


def combine_files(results: Sequence[CellResult]) -> CellResult:
    """Combine the files of one cell. A file with only skipped tests is not a failure if another file passed."""
    passing = next((result for result in results if result.status.passing), None)

    def excuse_skipped(result: CellResult) -> CellResult:
        skipped = result.reason.code == ReasonCode.NO_TEST_PASSED and result.cases
        return replace(passing, cases=result.cases) if passing and skipped else result

    return merge_results(list(map(excuse_skipped, results)))


def judge_unreadable_report(path: Path, state: str) -> tuple[Status, Reason]:
    return Status.CRASHED, Reason(ReasonCode.BAD_REPORT if path.exists() else ReasonCode.NO_REPORT, f"{path} {state}")
