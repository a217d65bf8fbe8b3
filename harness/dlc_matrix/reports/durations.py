"""Measures the durations of cells and tests from their results."""

import math
from collections import defaultdict
from collections.abc import Sequence

from dlc_matrix.incell.division import remove_group_name
from dlc_matrix.results.model import CellResult, collect_durations
from dlc_matrix.scheduling.durations import Durations, TestDurations


def measure_durations(results: Sequence[CellResult]) -> Durations:
    own = {result.id: _measure_tests(result) for result in results}
    found = defaultdict(list)
    for measured in own.values():
        for test, seconds in measured.tests.items():
            found[test].append(seconds)
    return Durations(
        collect_durations(results),
        {test: sum(values) / len(values) for test, values in found.items()},
        {result.id: own[result.id] for result in results if result.split and result.cases},
    )


def _measure_tests(result: CellResult) -> TestDurations:
    """pytest counts a shared fixture towards the first test that uses it, which is another test in each division."""
    tests = {case.id: case.seconds for case in result.cases if not case.not_reached and math.isfinite(case.seconds)}
    fixtures: dict[str, dict[str, float]] = defaultdict(dict)
    for setup in result.split.setups if result.split else ():
        if setup.test in tests:
            tests[setup.test] = max(0.0, tests[setup.test] - setup.seconds)
        if setup.scope:  # the session's fixtures cost every part the same
            fixtures[setup.scope][setup.fixture] = setup.seconds
    setups = {scope: sum(seconds.values()) for scope, seconds in fixtures.items()}
    return TestDurations({remove_group_name(test): seconds for test, seconds in tests.items()}, setups)
