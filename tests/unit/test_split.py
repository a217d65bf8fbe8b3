"""Running a cell in parts, on one host and across shards."""

import json
import shutil

import pytest

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports.part_files import add_part_files
from dlc_matrix.scheduling.parts import count_parts
from support.matrices import only_cell
from support.memory_runtime import PYTHON, MemorySession, ScriptedTest

CELL = f"py{PYTHON}"
NAMES = [f"test_{number}" for number in range(8)]
GATE = 'gates = [{ metric = "loss", max = 1 }]'


@pytest.fixture
def run(project, memory):
    """`run(settings)` runs a cell with eight tests. `run.outcomes` changes how they end."""

    def run(settings="split = 4", *arguments, **options):
        project.matrix(f'[[matrix]]\npython = "{PYTHON}"\n{settings}')
        memory.started.clear()
        return project.cli("run", "--runtime", "memory", "--jobs", "2", *arguments, **options)

    def list_tests(job):
        names = [name for name in NAMES if not job.last_failed or f"test_it.py::{name}" in job.last_failed]
        return [
            ScriptedTest(
                name,
                run.outcomes.get(name, "passed"),
                metrics={"loss": run.loss} if name == "test_7" else {},
                artifacts={name: "", "shared": name},
            )
            for name in names
        ]

    run.outcomes, run.loss, memory.tests = {}, 0.5, list_tests
    project.write(".gitignore", "shards/\n")
    return run


@pytest.fixture
def shards(project, run):
    """Run two shards with these exit codes."""

    def shards(settings="split = 4", *arguments, exits=(0, 0)):
        for number, code in enumerate(exits, 1):
            run(settings, "--shard", f"{number}/2", "--out", f"shards/{number}", *arguments, exits=code)

    return shards


def merge(project, exits=0):
    project.cli("report", "shards", "--out", "reports", exits=exits)
    return project.results[CELL]


def fail_in_part(monkeypatch, index):
    test = MemorySession.test

    def fail(self, job):
        if job.part.index == index:
            raise HostError(ReasonCode.ENGINE_ERROR, "the container is gone")
        return test(self, job)

    monkeypatch.setattr(MemorySession, "test", fail)


def check_whole_cell(project):
    result = project.results[CELL]
    assert (result["status"], result["tests"]["passed"], result["deviations"]) == ("passed", 8, [])
    assert [gate["outcome"] for gate in result["gates"]] == ["passed"]
    assert [part["tests"] for part in result["split"]["parts"]] == [2, 2, 2, 2]
    assert [project.log(CELL).count(f"{name} passed") for name in NAMES] == [1] * 8
    artifacts = project.root / "reports/cells" / CELL / "artifacts"
    assert sorted(path.name for path in artifacts.glob("test_*")) == NAMES
    assert len({path.read_text() for path in artifacts.rglob("shared")}) == 4
    durations = json.loads((project.root / "reports/durations.json").read_text())
    assert (list(durations["cells"]), len(durations["split"][CELL]["tests"])) == ([CELL], 8)


def test_the_parts_on_one_host_give_one_result(project, memory, run):
    assert "ran in 4 parts" in run(f"split = 4\n{GATE}").stdout
    assert memory.started == [CELL] * 4
    check_whole_cell(project)


def test_no_artifact_is_lost_when_a_shard_already_has_a_directory_for_its_first_part(project):
    for name, text in {"cell/artifacts/x": "1", "shard/artifacts/x": "4", "shard/artifacts/part-2/x": "2"}.items():
        project.write(name, text)
    add_part_files(project.root / "shard", project.root / "cell", 2, "the shard with parts 2 and 4")
    assert sorted(path.read_text() for path in (project.root / "cell").rglob("x")) == ["1", "2", "4"]


def test_the_parts_on_several_shards_give_one_result(project, shards):
    shards(f"split = 4\n{GATE}")
    [own] = json.loads((project.root / "shards/1/results.json").read_text())["cells"]
    assert (own["status"], own["tests"]["passed"], own["gates"][0]["outcome"]) == ("partial", 4, "skipped")
    for _ in range(2):
        merge(project)
        check_whole_cell(project)
    assert json.loads(project.cli("history", "--json").stdout)["runs"] == 1


def test_a_gate_fails_once_the_shards_are_merged(project, run, shards):
    run.loss = 2
    shards(f"split = 4\n{GATE}")
    assert merge(project, exits=1)["reason"]["code"] == "gates-failed"


@pytest.mark.parametrize("settings", ["split = 4", 'split = "auto"', "split = 2\nallow-failure = true"])
def test_a_dropped_shard_leaves_the_cell_incomplete(project, shards, settings):
    shards(settings)
    shutil.rmtree(project.root / "shards/2")
    result = merge(project, exits=3)
    assert (result["status"], result["reason"]["code"], result["tests"]["passed"]) == ("not-run", "missing", 4)
    assert "no report has part" in result["reason"]["message"]


def test_a_shard_that_is_there_twice_does_not_stand_in_for_another(project, shards):
    shards()
    shutil.rmtree(project.root / "shards/2")
    shutil.copytree(project.root / "shards/1", project.root / "shards/2")
    assert merge(project, exits=3)["reason"]["code"] == "missing"


def test_failures_of_several_shards_are_added_up(project, run, shards):
    run.outcomes = dict.fromkeys(NAMES, "failed")
    shards(exits=(1, 1))
    assert merge(project, exits=1)["reason"]["message"] == "8 tests failed"


def test_a_shard_may_skip_all_of_its_tests_but_the_cell_may_not(project, run, shards):
    run.outcomes = dict.fromkeys(NAMES[1:], "skipped")
    shards()
    assert merge(project)["status"] == "passed"
    run.outcomes = dict.fromkeys(NAMES, "skipped")
    shards()
    assert merge(project, exits=1)["reason"]["code"] == "no-test-passed"


def test_parts_that_collected_different_tests_fail(project, memory, run, shards):
    memory.tests = lambda job: [ScriptedTest(name) for name in (*NAMES, f"test_random_{job.part.index}")]
    run(exits=1)
    assert project.verdicts[CELL] == ("failed", "parts-differ")
    assert "such as test_it.py::test_random_1" in project.results[CELL]["reason"]["message"]
    shards("split = 2")
    assert "collected different tests" in merge(project, exits=1)["reason"]["message"]


def test_shards_with_different_durations_fail(project, run, tmp_path):
    tests = {f"test_it.py::{name}": 1 for name in NAMES} | {"test_it.py::test_0": 100}
    (tmp_path / "durations.json").write_text(json.dumps({"format": 1, "cells": {}, "tests": tests}))
    run("split = 2", "--shard", "1/2", "--out", "shards/1")
    run("split = 2", "--shard", "2/2", "--out", "shards/2", "--durations", tmp_path / "durations.json")
    assert "same --durations" in merge(project, exits=1)["reason"]["message"]


def test_a_part_that_the_host_loses_does_not_stop_the_others_or_hide_their_failures(project, run, monkeypatch):
    fail_in_part(monkeypatch, 1)
    run(exits=3)
    result = project.results[CELL]
    assert (result["reason"]["message"], result["tests"]["passed"]) == ("part 1 of 4: the container is gone", 6)
    run.outcomes = dict.fromkeys(NAMES, "failed")
    run(f"split = 4\n{GATE}", exits=1)
    assert "6 tests failed, and part 1 of 4 did not run" in project.results[CELL]["reason"]["message"]
    assert project.results[CELL]["gates"][0]["outcome"] == "skipped"


def test_a_second_attempt_of_a_shard_completes_the_cell(project, run, shards, monkeypatch):
    with monkeypatch.context() as patch:
        fail_in_part(patch, 1)
        shards(exits=(3, 0))
    assert merge(project, exits=3)["reason"]["code"] == "engine-error"
    run("split = 4", "--shard", "1/2", "--out", "shards/again")
    assert merge(project)["tests"]["passed"] == 8


def test_a_crash_names_its_part(project, run):
    run.outcomes = {"test_0": "crashed"}
    run(exits=1)
    assert project.verdicts[CELL] == ("crashed", "crashed")
    assert project.results[CELL]["reason"]["message"].startswith("part ")


def test_resume_reuses_a_whole_cell_and_only_the_same_parts_of_a_shard(project, memory, run):
    for arguments, parts in (([], 4), (["--shard", "1/2"], 2), (["--shard", "2/2"], 2)):
        for expected in (parts, 0):
            run("split = 4", "--resume", *arguments)
            assert len(memory.started) == expected


def test_last_failed_starts_no_more_parts_than_it_needs(project, memory, run, shards):
    run.outcomes = {"test_0": "failed"}
    run(exits=1)
    shards(exits=(1, 0))
    run.outcomes = {}
    for arguments in ([], ["--shard", "1/2", "--out", "shards/1"]):
        assert "Not a full verdict" in run("split = 4", "--last-failed", *arguments).stdout
        assert len(memory.started) == 1
    project.cli("report", "shards", "--out", "reports")
    assert project.results[CELL]["only_failed"]


def test_a_budget_takes_all_parts_of_a_cell_or_none(project, memory, run):
    run("split = 4\nenv = { N = [1, 2, 3, 4] }", "--budget", "0.0001s", "--shard", "1/2")
    assert len(memory.started) == 4
    assert sorted(project.verdicts.values()) == [("not-run", "over-budget"), ("passed", "passed")]


def test_auto_uses_the_gpus_that_there_are(project, memory, gpus):
    gpus(3)
    memory.tests = lambda job: [ScriptedTest(name) for name in NAMES]
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\ngpus = 1\nsplit = "auto"')
    project.cli("run", "--runtime", "memory", "--jobs", "8")
    assert len(memory.started) == 3


@pytest.mark.parametrize(("seconds", "parts"), [(None, 4), (3600, 4), (70, 2), (5, 1)])
def test_auto_makes_no_short_parts(seconds, parts):
    cell = only_cell('split = "auto"')
    assert count_parts([cell], 4, {cell.id: seconds} if seconds else {}) == {cell.id: parts}


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ("split = 0", "from 1 to 64"),
        ("split = 65", "from 1 to 64"),
        ("split = true", "auto"),
        ('split = 2\ncommand = "true"', "runs a command"),
    ],
)
def test_a_split_that_cannot_work_is_refused(run, settings, error):
    assert error in run(settings, exits=2).stderr
