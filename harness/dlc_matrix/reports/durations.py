"""Measures the durations of cells and tests from their results."""

import math
from collections import defaultdict
from collections.abc import Sequence

from dlc_matrix.incell.division import remove_group_name
from dlc_matrix.results.model import CellResult, collect_durations
from dlc_matrix.scheduling.durations import Durations, TestDurations


def measure_durations(results: Sequence[CellResult]) -> Durations:
    # Most cells have the same tests, and their durations can then be added up a column at a time.
    rows_by_tests = defaultdict(list)
    split = {}
    for result in results:
        measured = _measure_tests(result)
        rows_by_tests[tuple(measured.tests)].append(measured.tests.values())
        if result.split and result.cases:
            split[result.id] = measured
    found: dict[str, list[float]] = defaultdict(list)
    for tests, rows in rows_by_tests.items():
        for test, column in zip(tests, zip(*rows, strict=True), strict=True):
            found[test] += column
    means = {test: sum(values) / len(values) for test, values in found.items()}
    return Durations(collect_durations(results), means, split)


def _measure_tests(result: CellResult) -> TestDurations:
    """pytest counts a shared fixture towards the first test that uses it, which is another test in each division."""
    tests = {case.id: case.seconds for case in result.cases if case.kind is None or not case.not_reached}
    if not math.isfinite(sum(tests.values())):
        tests = {test: seconds for test, seconds in tests.items() if math.isfinite(seconds)}
    fixtures: dict[str, dict[str, float]] = defaultdict(dict)
    for setup in result.split.setups if result.split else ():
        if setup.test in tests:
            tests[setup.test] = max(0.0, tests[setup.test] - setup.seconds)
        if setup.scope:  # the session's fixtures cost every part the same
            fixtures[setup.scope][setup.fixture] = setup.seconds
    setups = {scope: sum(seconds.values()) for scope, seconds in fixtures.items()}
    if "@" in "".join(tests):  # only then can an id have the name of a group
        tests = {remove_group_name(test): seconds for test, seconds in tests.items()}
    return TestDurations(tests, setups)
