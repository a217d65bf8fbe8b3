"""What changed in each cell since an earlier run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dlc_matrix.results.model import CellResult, Outcome, Status


@dataclass(frozen=True)
class MetricChange:
    test: str | None
    name: str
    before: float | None
    after: float | None

    @property
    def size(self) -> float:
        """Relative to what it was. Coming, going and turning NaN are the largest."""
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


@dataclass(frozen=True)
class Comparison:
    baseline: str  # in words
    compared: int
    cells: tuple[CellChange, ...]  # those that changed
    new_cells: tuple[str, ...]
    same_tests: bool  # whether pytest had the same arguments, without which a test may be absent on purpose


def compare(results: Sequence[CellResult], earlier: Sequence[CellResult], name: str, *, same_tests: bool) -> Comparison:
    before = {result.id: result for result in earlier}
    changes = [_compare_cell(before[now.id], now, same_tests=same_tests) for now in results if now.id in before]
    changed = tuple(change for change in changes if change != CellChange(change.cell, change.before, change.before))
    return Comparison(name, len(changes), changed, tuple(r.id for r in results if r.id not in before), same_tests)


def _compare_cell(then: CellResult, now: CellResult, *, same_tests: bool) -> CellChange:
    old, new = ({case.id: case for case in result.checks} for result in (then, now))
    # A cell that stopped early says so itself, and has lost no test for good.
    whole = same_tests and bool(now.cases) and (now.status.passing or now.reason.code.endswith(("-failed", "-passed")))
    failed_before = {test for test, case in old.items() if case.outcome.failing}
    ran_before = {test for test, case in old.items() if case.outcome is not Outcome.SKIPPED}
    # A file that could not be collected is a case of its own, which goes when the file's tests are back.
    files_now = {test.partition("::")[0] for test in new}
    collected = [test for test in old if test in failed_before and test not in new and test in files_now]
    skipped = (t for t, c in new.items() if c.outcome is Outcome.SKIPPED and not c.not_reached)
    return CellChange(
        now.id,
        then.status,
        now.status,
        tuple(test for test, case in new.items() if then.cases and case.outcome.failing and test not in failed_before),
        (*collected, *(test for test, case in new.items() if case.outcome is Outcome.PASSED and test in failed_before)),
        tuple(test for test in old if whole and test not in new and test not in collected),
        tuple(test for test in skipped if test in ran_before),
        _compare_metrics(then, now, whole=whole),
        _compare_packages(then, now),
    )


def _compare_metrics(then: CellResult, now: CellResult, *, whole: bool) -> tuple[MetricChange, ...]:
    old, new = then.final_metrics, now.final_metrics
    changes = [
        MetricChange(*key, value, new.get(key))
        for key, value in old.items()
        if (whole or key in new) and str(value) != str(new.get(key))  # as text, NaN equals itself
    ]
    return tuple(sorted(changes, key=lambda change: -change.size))


def _compare_packages(then: CellResult, now: CellResult) -> tuple[PackageChange, ...]:
    old: Mapping[str, str]
    new: Mapping[str, str]
    old, new = (then.pins, now.pins) if then.pins and now.pins else (then.versions, now.versions)
    names = sorted({*old, *new}, key=lambda name: (name not in now.axes, name)) if old and new else []
    return tuple(PackageChange(name, old.get(name), new.get(name)) for name in names if old.get(name) != new.get(name))
