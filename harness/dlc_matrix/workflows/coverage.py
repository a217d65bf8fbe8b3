"""Writes `reports/coverage/` from the measurements among the cells' artifacts. No verdict depends on it."""

import json
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from dlc_matrix.errors import CancelledError
from dlc_matrix.host.locks import this_run
from dlc_matrix.incell.measurement import FILE_PATTERN
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports import coverage_files
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.results.coverage import CoverageSummary
from dlc_matrix.results.model import CellResult
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process


def merge_coverage(
    results: Sequence[CellResult], reports: ReportDirectory, root: Path, cancellation: Cancellation
) -> CoverageSummary | None:
    """`root` is the directory of the code. Return None if no cell asks for coverage."""
    if not any(result.coverage for result in results):
        return None
    # A cell that no shard reported has no settings, so it may have asked too.
    results = [result for result in results if result.coverage or result.reason.code == ReasonCode.MISSING]
    cells = {
        result.id: sorted(str(path.absolute()) for path in reports.artifacts(result.id).rglob(FILE_PATTERN.format("*")))
        for result in results
    }
    try:
        summary = _write_reports(cells, reports, root, cancellation)
    except CancelledError:
        summary = CoverageSummary(problem="the run was cancelled")
    except OSError as error:
        summary = CoverageSummary(problem=f"cannot write it: {error}")
    incomplete = (result.id for result in results if result.id in summary.incomplete or not _ran_to_the_end(result))
    return replace(summary, incomplete=tuple(incomplete))


def _write_reports(
    cells: dict[str, list[str]], reports: ReportDirectory, root: Path, cancellation: Cancellation
) -> CoverageSummary:
    if external := coverage_files.find_external_files(reports.path):
        return CoverageSummary(problem=f"it would replace {external[0]}, which dlc-matrix did not write")
    with tempfile.TemporaryDirectory(prefix=this_run().prefix) as scratch:
        request, out, answer = (Path(scratch, name) for name in ("request.json", "report", "answer.json"))
        request.write_text(json.dumps(cells))
        out.mkdir()
        # With -P, no file of the project can take the place of one of the program's modules.
        command = [sys.executable, "-P", "-m", "dlc_matrix.reports.coverage_writer", *map(str, (request, out, answer))]
        env = {name: value for name, value in os.environ.items() if not name.startswith("COVERAGE_")}
        finished = run_process(command, cancellation, env=env, cwd=root)
        if finished.code:
            return CoverageSummary(problem="coverage.py failed: " + finished.output.strip().rpartition("\n")[2])
        if any(out.iterdir()):
            coverage_files.install(out, reports.path)
        return msgspec.json.decode(answer.read_bytes(), type=CoverageSummary)


def _ran_to_the_end(result: CellResult) -> bool:
    """A process that is killed, as for a test-timeout, loses what it has measured."""
    stopped = any(case.unfinished or case.not_reached for case in result.cases)
    ended = result.status.passing or result.explained_by_cases
    return ended and not (stopped or result.only_failed or result.lacks_parts)
