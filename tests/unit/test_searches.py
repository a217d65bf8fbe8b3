"""The search algorithms that `bisect` uses."""

import math

from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.analysis.searches import find_boundary, find_minimal_subset
from dlc_matrix.cli.commands.bisect import format_matrix_entries
from dlc_matrix.workflows.bisect import Culprit
from support.matrices import only_cell


@given(st.integers(2, 200), st.data())
def test_the_boundary_is_found_in_the_fewest_trials(count, data):
    first_bad, tried = data.draw(st.integers(1, count - 1)), []
    found = find_boundary(range(count), lambda step: tried.append(step) or step < first_bad)
    assert (found.last_good, found.first_bad, found.untested) == (first_bad - 1, first_bad, ())
    assert len(tried) <= math.ceil(math.log2(count - 1))


@given(st.lists(st.sampled_from([True, False, None]), max_size=30))
def test_the_boundary_is_real_whatever_the_trial_results(inner):
    verdicts = [True, *inner, False]
    found = find_boundary(range(len(verdicts)), verdicts.__getitem__)
    assert verdicts[found.last_good : found.first_bad + 1] == [True, *[None] * len(found.untested), False]


@given(st.sets(st.integers(0, 39), min_size=1, max_size=4))
def test_the_packages_at_fault_are_found_among_many(guilty):
    tried = set()
    assert set(find_minimal_subset(range(40), lambda chosen: tried.add(chosen) or guilty <= chosen)) == guilty
    assert len(tried) <= 8 * len(guilty)


@given(st.sets(st.frozensets(st.integers(0, 4), min_size=1)))
def test_the_result_is_minimal_even_if_failures_are_not_monotonic(sufficient):
    sufficient = sufficient | {frozenset(range(5))}
    found = frozenset(find_minimal_subset(range(5), sufficient.__contains__))
    assert found in sufficient
    assert not any(found - {one} in sufficient for one in found)


def test_the_advice_can_be_pasted_into_a_table():
    culprits = [Culprit("transformers", "4.49.0", "4.50.0"), Culprit("numpy", "1.26.4", "2.0.0")]
    lines = format_matrix_entries(culprits)
    assert lines == ['transformers = "<4.50.0"', 'packages = { numpy = "<2.0.0" }']
    packages = only_cell("\n".join(lines)).packages
    assert [packages[one.package].specifier for one in culprits] == ["<4.50.0", "<2.0.0"]
