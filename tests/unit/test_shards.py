"""How cells are split between runners, and between builders."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.errors import UsageError
from dlc_matrix.scheduling.order import order_for_building
from dlc_matrix.scheduling.shards import plan_runner_jobs, split_cells
from support.matrices import cells

TORCHES = cells("[[matrix]]\ntorch = ['2.6.0', '2.7.0', '2.8.0']\ntransformers = ['4.55.0', '4.56.0', '4.57.6']")
PLAIN = cells(f"[[matrix]]\nenv = {{ N = {list(range(20))} }}")


def ids(shares):
    return [sorted(cell.id for cell in share) for share in shares]


@given(st.integers(1, 29), st.lists(st.floats(0, 5000), min_size=29, max_size=29), st.integers())
def test_shards_partition_the_cells_whatever_the_order_of_the_durations(count, seconds, seed):
    everything = [*TORCHES, *PLAIN]
    past = list(zip((cell.id for cell in everything), seconds, strict=True))
    shares = ids(split_cells(everything, count, dict(past)))
    assert all(shares)
    assert sorted(name for share in shares for name in share) == sorted(cell.id for cell in everything)
    assert shares == ids(split_cells(everything, count, dict(random.Random(seed).sample(past, len(past)))))


@given(st.integers(2, 8), st.lists(st.floats(1, 5000), min_size=20, max_size=20))
def test_shards_are_balanced_by_past_durations(count, seconds):
    past = dict(zip((cell.id for cell in PLAIN), seconds, strict=True))
    loads = [sum(past[cell.id] for cell in share) for share in split_cells(PLAIN, count, past)]
    assert max(loads) - min(loads) <= max(seconds) + 1e-6


def test_cells_that_share_a_framework_stay_together_unless_they_are_much_slower():
    assert [len({cell.axes["torch"] for cell in share}) for share in split_cells(TORCHES, 3, {})] == [1, 1, 1]
    past = {cell.id: 3000 if cell.axes["torch"] == "2.8.0" else 10 for cell in TORCHES}
    assert [sum(cell.axes["torch"] == "2.8.0" for cell in share) for share in split_cells(TORCHES, 3, past)] == [
        1,
        1,
        1,
    ]


def test_each_framework_begins_to_build_before_any_has_a_second_cell():
    uneven = TORCHES[:-2]
    ordered = order_for_building(uneven)
    assert [cell.axes["torch"] for cell in ordered] == ["2.6.0", "2.7.0", "2.8.0", *["2.6.0", "2.7.0"] * 2]
    assert ids([ordered]) == ids([uneven])


def test_jobs_stay_within_githubs_limit_and_on_their_own_runners():
    many = cells(f"[[matrix]]\nimage = {[f'i{n}' for n in range(150)]}\ngpus = [0, 1]")
    jobs = plan_runner_jobs(many, None, {})
    assert len({job.name for job in jobs}) == len(jobs) == 256
    assert sorted(name for job in jobs for name in job.cells) == sorted(cell.id for cell in many)
    assert all(name.endswith("gpus1") == ("gpu" in job.runners.labels) for job in jobs for name in job.cells)
    with pytest.raises(UsageError, match="2 kinds of runs-on"):
        plan_runner_jobs(many, 1, {})


def test_plan_for_github(project):
    project.matrix("""
        [[matrix]]
        torch = ["2.7.0", "2.8.0"]
        transformers = ["4.56.0", "4.57.6"]
        [[override]]
        when = { torch = "2.8.0" }
        runs-on = { group = "h100", labels = "linux" }
    """)
    project.write("matrix.durations.json", '{"format": 1, "cells": {"torch2.7.0-transformers4.56.0": 1, "gone": 9e9}}')
    printed = project.cli("plan", "--github").stdout
    assert printed.count("\n") == 1
    assert json.loads(printed)["include"] == [
        {
            "name": f"torch{torch}-transformers4.56.0+1",
            "cells": [f"torch{torch}-transformers4.56.0", f"torch{torch}-transformers4.57.6"],
            "runs-on": runners,
        }
        for torch, runners in [
            ("2.7.0", ["self-hosted", "linux", "gpu"]),
            ("2.8.0", {"group": "h100", "labels": ["linux"]}),
        ]
    ]
    project.matrix("[[matrix]]\ndefault = false")
    assert project.cli("plan", "--github").stdout == '{"include":[]}\n'
