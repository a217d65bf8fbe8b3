"""Summarises the history: how often each test failed, which tests are flaky, and how the metrics moved."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from dlc_matrix.results.history import FAILED, PASSED_ON_RETRY, CellRecord, RunRecord
from dlc_matrix.results.outcome_table import NO_OUTCOME, PASSED

_TROUBLE = re.compile(f"[{FAILED}{PASSED_ON_RETRY}]")


@dataclass(frozen=True)
class TestHistory:
    """The record of one test in one cell. A run in which it was skipped does not count."""

    __test__ = False  # The name makes pytest take this for a test class.

    test: str
    cell: str
    runs: int
    failures: int = 0
    # The runs in which it passed only on a retry, or failed although it has also passed on the same code and lock.
    flaky_runs: int = 0
    first_failed: str | None = None  # when the current streak of failures began

    @property
    def flaky(self) -> bool:
        return self.flaky_runs > 0


@dataclass(frozen=True)
class MetricHistory:
    test: str | None
    name: str
    points: Sequence[tuple[str, str, float]]  # the time, the cell and the value, from the oldest


@dataclass(frozen=True)
class Trends:
    runs: int
    flaky: Sequence[TestHistory]  # from the highest rate
    metrics: Sequence[MetricHistory]  # those that have values from more than one run


def summarize_tests(records: Sequence[RunRecord], *, only_troubled: bool = False) -> list[TestHistory]:
    """Return the history of each test in each cell, or only of those that have failed at least once."""
    by_cell: dict[str, list[_Execution]] = defaultdict(list)
    for record in records:
        indexes = {test: index for index, test in enumerate(record.tests)}
        for cell in record.cells:
            by_cell[cell.id].append(_Execution(cell, record.tests, indexes))
    summaries: list[TestHistory] = []
    for executions in by_cell.values():
        summaries += _summarize_cell(sorted(executions, key=lambda one: one.cell.time), only_troubled)
    return sorted(summaries, key=lambda summary: (summary.test, summary.cell))


def find_trends(records: Sequence[RunRecord], cells: Collection[str]) -> Trends:
    """Return the trends of these cells."""
    own = [RunRecord(record.tests, tuple(cell for cell in record.cells if cell.id in cells)) for record in records]
    own = [record for record in own if record.cells]
    flaky = [summary for summary in summarize_tests(own, only_troubled=True) if summary.flaky]
    return Trends(len(own), sorted(flaky, key=lambda one: -one.flaky_runs / one.runs), list(_list_metrics(own)))


@dataclass(frozen=True)
class _Execution:
    cell: CellRecord
    tests: Sequence[str]
    indexes: dict[str, int]

    def get_outcome(self, test: str) -> str:
        index = self.indexes.get(test)
        outcome = NO_OUTCOME if index is None else self.cell.outcomes[index]
        # A file that cannot be collected is a test of its own, which is absent once the file's tests run again.
        if outcome == NO_OUTCOME and "::" not in test and test.endswith(".py"):
            prefix = f"{test}::"
            pairs = zip(self.tests, self.cell.outcomes, strict=True)
            return PASSED if any(letter != NO_OUTCOME and one.startswith(prefix) for one, letter in pairs) else outcome
        return outcome


def _summarize_cell(executions: Sequence[_Execution], only_troubled: bool) -> Iterator[TestHistory]:
    # Most tests have never failed, and searching the letters skips them without a loop over the tests.
    tests = {one.tests[found.start()] for one in executions for found in _TROUBLE.finditer(one.cell.outcomes)}
    yield from (_summarize_test(test, executions) for test in tests)
    if only_troubled:
        return
    passes: dict[str, int] = defaultdict(int)
    for execution in executions:
        for test, letter in zip(execution.tests, execution.cell.outcomes, strict=True):
            if letter == PASSED and test not in tests:
                passes[test] += 1
    yield from (TestHistory(test, executions[0].cell.id, count) for test, count in passes.items())


def _summarize_test(test: str, executions: Sequence[_Execution]) -> TestHistory:
    outcomes = [(one.cell, letter) for one in executions if (letter := one.get_outcome(test)) != NO_OUTCOME]
    # Another tool's report does not say which code it tested, so it can show flakiness only through a retry.
    passed_with = {_get_inputs(cell) for cell, letter in outcomes if letter != FAILED and cell.code}
    first_failed = None
    for cell, letter in outcomes:
        first_failed = (first_failed or cell.time) if letter == FAILED else None
    return TestHistory(
        test,
        executions[0].cell.id,
        len(outcomes),
        sum(letter == FAILED for _, letter in outcomes),
        sum(
            letter == PASSED_ON_RETRY or (letter == FAILED and _get_inputs(cell) in passed_with)
            for cell, letter in outcomes
        ),
        first_failed,
    )


def _get_inputs(cell: CellRecord) -> tuple[str | None, ...]:
    return cell.code, cell.packages, cell.environment


def _list_metrics(records: Sequence[RunRecord]) -> Iterator[MetricHistory]:
    points: dict[tuple[str | None, str], list[tuple[str, str, float]]] = defaultdict(list)
    for record in records:
        for cell in record.cells:
            for index, name, value in cell.metrics:
                # The shards of a run start at different times, and the run's own time keeps them together.
                points[None if index is None else record.tests[index], name].append(
                    (record.time, cell.id, float(value))
                )
    for (test, name), found in points.items():
        if found[0][0] != found[-1][0]:
            yield MetricHistory(test, name, found)
