"""Bisections on the in-memory runtime. tests/runtimes/test_explaining.py has one that builds real environments."""

import json

from dlc_matrix.reports.directory import ReportDirectory
from support.memory_runtime import PYTHON, ScriptedTest

BISECT = ("bisect", "--runtime", "memory")


def write_matrix(project, *packages):
    latest = ", ".join(f'{name} = "latest"' for name in packages)
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\npackages = {{ {latest} }}')


def test_a_second_bisection_does_not_replace_the_steps_of_a_running_one(project, memory, index):
    index.add("lib", "1.0.0", "1.1.0")
    write_matrix(project, "lib")
    ReportDirectory(project.root / "reports").create()
    with ReportDirectory(project.root / "reports/bisect").locked():
        assert "another run is writing" in project.cli(*BISECT, "--package", "lib", "--good", "1.0.0", exits=2).stderr
    assert not memory.started


def test_a_release_on_which_the_test_is_skipped_or_missing_is_not_called_good(project, memory, index):
    tests = {
        "1.0.0": [ScriptedTest("test_it")],
        "1.1.0": [ScriptedTest("test_it", "skipped")],
        "1.2.0": [],
        "1.3.0": [ScriptedTest("test_it", "failed")],
    }
    index.add("lib", *tests)
    memory.tests = lambda job: [ScriptedTest("test_ok"), *tests[job.locked.versions["lib"]]]
    write_matrix(project, "lib")
    bisect = (*BISECT, "--package", "lib", "--json", "--good")
    found = json.loads(project.cli(*bisect, "1.0.0").stdout)
    [culprit] = found["culprits"]
    assert (culprit["last_good"], culprit["untested"], culprit["first_bad"]) == ("1.0.0", ["1.1.0", "1.2.0"], "1.3.0")
    assert [trial["label"] for trial in found["trials"][-2:]] == ["lib 1.0.0 (repeated)", "lib 1.3.0 (repeated)"]
    assert "the good end, lib 1.1.0, skips or lacks it" in project.cli(*bisect, "1.1.0", exits=1).stderr


def test_a_dependency_that_changes_with_the_bad_release_is_named(project, memory, index):
    index.add("dep", "1.0.0", "2.0.0")
    index.add("lib", "1.0.0", requires=["dep<2"])
    index.add("lib", "1.1.0", requires=["dep>=2"])
    memory.tests = lambda job: [ScriptedTest("test_it", "passed" if job.locked.versions["dep"] < "2" else "failed")]
    write_matrix(project, "lib")
    printed = project.cli(*BISECT, "--package", "lib", "--good", "1.0.0").stdout
    assert "other packages changed with it: dep 1.0.0 -> 2.0.0" in printed


def test_the_good_release_must_pass_and_the_bad_one_must_fail(project, memory, index):
    index.add("lib", "1.0.0", "1.1.0", "1.9.0")
    write_matrix(project, "lib")
    bisect = (*BISECT, "--package", "lib", "--good", "1.0.0")
    assert "the bad end, lib 1.1.0, passes" in project.cli(*bisect, "--bad", "1.1", exits=1).stderr
    assert "the nearest are 1.9.0" in project.cli(*bisect, "--bad", "7.0.0", exits=2).stderr
    memory.tests = lambda job: [ScriptedTest("test_never", "failed")]
    assert "the good end, lib 1.0.0, does not pass (test_it.py::test_never" in project.cli(*bisect, exits=1).stderr


def test_no_release_is_blamed_for_a_failure_that_does_not_repeat(project, memory, index):
    index.add("lib", "1.0.0", "1.1.0")
    first_outcomes = {"1.1.0": "failed"}
    memory.tests = lambda job: [ScriptedTest("test_it", first_outcomes.pop(job.locked.versions["lib"], "passed"))]
    write_matrix(project, "lib")
    finished = project.cli(*BISECT, "--package", "lib", "--json", "--good", "1.0.0", exits=1)
    assert json.loads(finished.stdout)["culprits"] == []
    assert "lib 1.1.0 failed once and not when it was repeated" in finished.stderr


def test_from_a_date_it_finds_each_package_at_fault_and_its_release(project, memory, index):
    names = ["lib-a", "lib-b", "lib-c", "lib-d"]
    for name in names:
        index.add(name, "1.0.0", day="2024-01-01")
        index.add(name, "1.1.0", "1.2.0", "1.3.0", day="2024-06-01")

    def tests(job):
        versions = job.locked.versions
        works = versions["lib-b"] < "1.2" and versions["lib-d"] < "1.3"
        return [ScriptedTest("test_it", "passed" if works else "failed")]

    memory.tests = tests
    write_matrix(project, *names)
    finished = project.cli(*BISECT, "--good", "2024-01-15")
    assert "the lock as of 2024-01-15 passes" in finished.stderr
    assert 'packages = { lib-b = "<1.2.0", lib-d = "<1.3.0" }' in finished.stdout
    assert not (project.root / "matrix.lock").exists()
