"""Analyses the cells' results: applies gates, diagnoses failures, and compares the run with a baseline."""

import collections
import contextlib
import io
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import BinaryIO, cast

from dlc_matrix.analysis.causes import Diagnostician, find_causes
from dlc_matrix.analysis.changes import compare
from dlc_matrix.analysis.diagnosis import diagnose
from dlc_matrix.analysis.gates import apply_gates
from dlc_matrix.analysis.joining import join_parts
from dlc_matrix.analysis.merging import merge_results
from dlc_matrix.analysis.name_changes import add_name_changes
from dlc_matrix.analysis.rules import Rules, load_rules
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.analysis.settling import add_settling_cells
from dlc_matrix.errors import UsageError
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.loader import StoredRun, load_last_run, load_runs
from dlc_matrix.results.model import Case, CellResult, Diagnosis, RunMetadata, exit_code
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.encoding import decode_lines

_LOG_END_LINES = 60
_MAX_LINE_LENGTH = 2**20
_GZIP = b"\x1f\x8b"


@dataclass(frozen=True)
class Baseline:
    name: str
    results: Sequence[CellResult]
    pytest_args: tuple[str, ...] = ()


def make_rules_loader(matrix: Path, given: Path | None = None) -> Callable[[], Rules]:
    """Return a function that loads the diagnosis rules on first use, because a passing run does not need them.

    A user's own rules are loaded now, so that a mistake in them is reported before anything runs.
    """
    beside = matrix.with_suffix(".rules.toml")
    user_rules = given or (beside if beside.exists() else None)
    rules = cache(partial(load_rules, user_rules))
    if user_rules:
        rules()
    return rules


def load_baseline(path: Path) -> Baseline:
    return _make_baseline(str(path), load_runs(path))


def load_last_run_baseline(reports: ReportDirectory) -> Baseline | None:
    run = load_last_run(reports)
    return _make_baseline("the last run", [run]) if run else None


def _make_baseline(name: str, runs: Sequence[StoredRun]) -> Baseline:
    found = collections.defaultdict(list)
    for result, _ in (cell for run in runs for cell in run.cells):
        found[result.id].append(result)
    # The last run of a shard is compared as it was, without the parts that other shards had.
    merged = [merge_results(join_parts(results) if len(results) > 1 else results) for results in found.values()]
    arguments = next((run.metadata.pytest_args for run in runs if run.metadata), ())
    return Baseline(name, merged, arguments)


def read_log_lines(path: Path) -> Iterator[str]:
    with contextlib.suppress(OSError), path.open(encoding="utf-8", errors="replace") as file:
        yield from iter(partial(file.readline, _MAX_LINE_LENGTH), "")


def explain_log(log: Path | BinaryIO, rules: Rules, cancellation: Cancellation) -> Diagnosis | None:
    """Return the diagnosis of a log, or None if it has none."""
    try:
        with log.open("rb") if isinstance(log, Path) else log as source:
            stream = cast(io.BufferedReader, source)
            if stream.peek(2)[:2] == _GZIP:
                raise UsageError("this log is compressed; pipe it, as in `zcat LOG | dlc-matrix explain -`")
            lines = decode_lines(stream, _MAX_LINE_LENGTH)
            return diagnose(itertools.takewhile(lambda _: not cancellation.requested, lines), rules)
    except OSError as error:
        fix = (
            "name a cell's log.txt, or use `dlc-matrix report`"
            if isinstance(error, IsADirectoryError)
            else "check the path"
        )
        raise UsageError(f"cannot read {log}: {error.strerror}; {fix}") from None


class Explainer:
    def __init__(self, reports: ReportDirectory, rules: Callable[[], Rules], baseline: Baseline | None) -> None:
        self._reports = reports
        self._diagnostician = Diagnostician(rules)
        self._baseline = baseline

    def judged(self, result: CellResult, others: dict[str, CellResult]) -> CellResult:
        """Return the result with its gates applied and its diagnosis added. `others` holds the gates' baselines."""
        result = apply_gates(result, others)
        if result.diagnosis or result.status.passing:
            return result
        log = partial(read_log_lines, self._reports.log(result.id))
        return replace(result, diagnosis=self._diagnostician.diagnose_cell(result, log))

    def diagnose_early(self, case: Case) -> None:
        """Remember a failed test's diagnosis, so that its cell's verdict need not wait for it."""
        with contextlib.suppress(Exception):  # it is raised again for the cell, where it stops no other
            self._diagnostician.diagnose_case(case)

    def list_diagnoses(self, result: CellResult) -> list[Diagnosis]:
        """Return the diagnoses of a cell and of each of its failed tests."""
        of_cases = map(self._diagnostician.diagnose_case, result.failed_cases)
        return list(dict.fromkeys(filter(None, (result.diagnosis, *of_cases))))

    def explain(self, results: Sequence[CellResult], metadata: RunMetadata | None, *, cancelled: bool) -> RunResult:
        comparison = None
        if (baseline := self._baseline) and not cancelled:
            same_tests = baseline.pytest_args == (metadata.pytest_args if metadata else ())
            comparison = compare(results, baseline.results, baseline.name, same_tests=same_tests)
        stopped = [r.id for r in results if r.status.failing and not r.explained_by_cases]
        causes = add_name_changes(find_causes(results, self._diagnostician), results)
        return RunResult(
            results,
            exit_code(results, cancelled=cancelled),
            metadata,
            add_settling_cells(causes, results, metadata.left_out if metadata else ()),
            comparison,
            log_ends={
                cell: "".join(collections.deque(read_log_lines(self._reports.log(cell)), _LOG_END_LINES))
                for cell in stopped
            },
        )
