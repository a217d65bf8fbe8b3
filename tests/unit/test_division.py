"""Dividing a cell's tests into parts."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.incell.division import divide, remove_group_name

IDS = st.from_regex(r"[ab/]{1,3}(::[xy@]{1,2}){0,2}(\[[1:\[]{0,2}\])?", fullmatch=True)


def make_module(name, *seconds):
    return {f"{name}.py::test_{index:03}": value for index, value in enumerate(seconds)}


def list_modules(parts):
    return sorted(sorted({test.partition(".")[0] for test in part}) for part in parts)


@given(st.dictionaries(IDS, st.none() | st.floats(0, 100), max_size=12), st.integers(1, 5), st.randoms())
def test_each_test_is_in_one_part_whatever_the_order_of_collection(seconds, count, generator):
    durations = {test: value for test, value in seconds.items() if value is not None}
    parts = divide(seconds, count, durations, {"a": 3}, {})
    assert len(parts) == count
    assert sorted(itertools.chain(*parts)) == sorted(seconds)
    assert divide(generator.sample(list(seconds), len(seconds)), count, durations, {"a": 3}, {}) == parts


@pytest.mark.parametrize("seed", range(10))
def test_a_few_long_tests_are_divided_almost_as_well_as_by_trying_every_way(seed):
    generator = random.Random(seed)
    seconds = {f"m{generator.randrange(3)}.py::test_{index}": generator.uniform(5, 15) for index in range(8)}
    best = min(
        max(sum(value for value, part in zip(seconds.values(), choice, strict=True) if part == own) for own in range(3))
        for choice in itertools.product([0], *[range(3)] * 7)
    )
    assert max(sum(map(seconds.get, part)) for part in divide(seconds, 3, seconds, {}, {})) <= 1.05 * best


@pytest.mark.parametrize("count", [2, 4, 16])
def test_a_large_suite_is_divided_evenly(count):
    generator = random.Random(count)
    seconds = {
        f"m{int(generator.paretovariate(1))}.py::C{generator.randrange(3)}::test[{index}]": generator.expovariate(1)
        for index in range(2000)
    }
    longest = max(sum(map(seconds.get, part)) for part in divide(seconds, count, seconds, {}, {}))
    assert longest <= 1.05 * sum(seconds.values()) / count


def test_modules_stay_whole_if_cutting_them_gains_nothing():
    seconds = make_module("a", 2, 2, 2) | make_module("b", 1, 1, 1) | make_module("c", 1, 2)
    assert list_modules(divide(seconds, 2, seconds, {}, {})) == [["a"], ["b", "c"]]


def test_a_module_is_cut_between_its_classes():
    seconds = {f"a.py::{name}::test_{index}": 1 for name in "AB" for index in range(4)}
    parts = divide(seconds, 2, seconds, {}, {})
    assert sorted({test.split("::")[1] for test in part}.pop() for part in parts) == ["A", "B"]


@pytest.mark.parametrize(("setup", "modules"), [(0.1, [["a"], ["a", "b"]]), (20, [["a"], ["b"]])])
def test_a_module_is_not_cut_if_its_set_up_takes_longer_than_its_tests(setup, modules):
    seconds = make_module("a", *[1] * 8) | make_module("b", 1, 1)
    assert list_modules(divide(seconds, 2, seconds, {"a.py": setup}, {})) == modules


def test_bundled_tests_stay_together():
    seconds = make_module("a", 1, 1) | make_module("b", 1, 1)
    bundle = ["a.py::test_000", "a.py::test_001", "b.py::test_000"]
    assert bundle in divide(seconds, 4, seconds, {}, dict.fromkeys(bundle, "one"))


@pytest.mark.parametrize(
    ("test", "plain"), [("a.py::t[x]@db", "a.py::t[x]"), ("a.py::t[x@y]", "a.py::t[x@y]"), ("@a/b.py::t", "@a/b.py::t")]
)
def test_only_the_group_that_xdist_adds_is_removed_from_an_id(test, plain):
    assert remove_group_name(test) == plain
