"""Compares each cell's result with its result in an earlier run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dlc_matrix.analysis.model_outputs import OutputDifference, compare_recordings
from dlc_matrix.results.model import CellResult, Outcome, Status


@dataclass(frozen=True)
class MetricChange:
    test: str | None
    name: str
    before: float | None
    after: float | None

    @property
    def size(self) -> float:
        """The relative change. It is infinite if the metric appeared, disappeared, started from zero or became NaN."""
        if self.before is None or self.after is None or not self.before:
            return math.inf
        change = abs((self.after - self.before) / self.before)
        return change if math.isfinite(change) else math.inf


@dataclass(frozen=True)
class PackageChange:
    name: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class CellChange:
    cell: str
    before: Status
    after: Status
    new_failures: tuple[str, ...] = ()
    fixed: tuple[str, ...] = ()
    vanished: tuple[str, ...] = ()
    began_to_skip: tuple[str, ...] = ()
    metrics: tuple[MetricChange, ...] = ()
    packages: tuple[PackageChange, ...] = ()
    reasons: tuple[str, ...] = ()  # the old and the new reason code, if they differ while the status is the same
    models: tuple[OutputDifference, ...] = ()
    first_failures: tuple[str, ...] = ()  # of tests that the earlier run did not select


@dataclass(frozen=True)
class Comparison:
    """The differences between two runs. The field names, also of the nested classes, are keys of results.json."""

    baseline: str  # a description of the earlier run
    compared: int
    cells: tuple[CellChange, ...]  # only the cells that changed
    new_cells: tuple[str, ...]
    same_tests: bool  # whether pytest had the same arguments; if not, a missing test may have been deselected


def compare(results: Sequence[CellResult], earlier: Sequence[CellResult], name: str, *, same_tests: bool) -> Comparison:
    # A cell that did not fit the budget has not changed.
    results = [result for result in results if not result.over_budget]
    before = {result.id: result for result in earlier if not result.over_budget}
    changes = [
        _compare_cell(before[current.id], current, same_tests=same_tests) for current in results if current.id in before
    ]
    changed = tuple(change for change in changes if change != CellChange(change.cell, change.before, change.before))
    return Comparison(name, len(changes), changed, tuple(r.id for r in results if r.id not in before), same_tests)


def _compare_cell(earlier: CellResult, current: CellResult, *, same_tests: bool) -> CellChange:
    old, new = ({case.id: case for case in result.checks} for result in (earlier, current))
    # The tests that are missing from a cell that stopped early have not been removed.
    complete = (
        same_tests
        and not (current.only_failed or current.lacks_parts)
        and bool(current.cases)
        and (current.status.passing or current.reason.code.endswith(("-failed", "-passed")))
    )
    failed_before = {test for test, case in old.items() if case.outcome.failing}
    ran_before = {test for test, case in old.items() if case.outcome is not Outcome.SKIPPED}
    # A collection error is a case named after its file. That case disappears once the file's tests are collected.
    current_files = {test.partition("::")[0] for test in new}
    collectable_again = [test for test in old if test in failed_before and test not in new and test in current_files]
    skipped = (test for test, case in new.items() if case.outcome is Outcome.SKIPPED and not case.not_reached)
    failures = [
        test for test, case in new.items() if earlier.cases and case.outcome.failing and test not in failed_before
    ]
    unselected = set()
    if earlier.only_failed or not same_tests:
        unselected = set(failures) - old.keys() - {test.partition("::")[0] for test in old}
    codes = (str(earlier.reason.code), str(current.reason.code))
    return CellChange(
        current.id,
        earlier.status,
        current.status,
        tuple(test for test in failures if test not in unselected),
        (
            *collectable_again,
            *(test for test, case in new.items() if case.outcome is Outcome.PASSED and test in failed_before),
        ),
        tuple(test for test in old if complete and test not in new and test not in collectable_again),
        tuple(test for test in skipped if test in ran_before),
        _compare_metrics(earlier, current, complete=complete),
        _compare_packages(earlier, current),
        codes if earlier.status == current.status and codes[0] != codes[1] else (),
        compare_recordings(earlier, current),
        tuple(test for test in failures if test in unselected),
    )


def _compare_metrics(earlier: CellResult, current: CellResult, *, complete: bool) -> tuple[MetricChange, ...]:
    old, new = earlier.final_metrics, current.final_metrics
    changes = [
        MetricChange(*key, value, new.get(key))
        for key, value in old.items()
        if (complete or key in new) and str(value) != str(new.get(key))  # compared as text, so NaN equals NaN
    ]
    return tuple(sorted(changes, key=lambda change: -change.size))


def _compare_packages(earlier: CellResult, current: CellResult) -> tuple[PackageChange, ...]:
    old, new = (earlier.pins, current.pins) if earlier.pins and current.pins else (earlier.versions, current.versions)
    names = sorted({*old, *new}, key=lambda name: (name not in current.axes, name)) if old and new else []
    return tuple(PackageChange(name, old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name))
