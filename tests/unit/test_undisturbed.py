"""A suite's own marks, fixtures, options and environment work as they do under plain pytest."""

import pytest

from dlc_matrix.reports.text import list_notes
from support import results

CRASH_THEN_PASS = "def test_a(): os.abort()\ndef test_b(): pass"


def notes(ran):
    return list_notes(results.cell({}, *ran.cases.values()))


@pytest.mark.parametrize(("mark", "argument"), [("requires", "'database'"), ("gpus", "1")])
def test_the_report_says_when_a_mark_was_taken_over_and_how_to_stop_that(cell, project, mark, argument):
    project.write("pytest.ini", f"[pytest]\nmarkers = {mark}(service): needs a service")
    tests = f"def test_a(): pass\n@pytest.mark.{mark}({argument})\ndef test_b(): assert 0"
    assert (
        f"dlc-matrix took over the project's own {mark} mark, and skipped 1 test; "
        f'to leave the mark to the project, set env.DLC_MATRIX_DISABLE_MARKS = "{mark}"'
    ) in notes(cell(tests))


@pytest.mark.parametrize(("mark", "argument"), [("requires", "'database'"), ("gpus", "1")])
def test_a_mark_can_be_left_to_the_project(cell, monkeypatch, mark, argument):
    monkeypatch.setenv("DLC_MATRIX_DISABLE_MARKS", mark)
    assert cell(f"@pytest.mark.{mark}({argument})\ndef test_b(): assert 0").outcomes == {"test_b": "failed"}


@pytest.mark.parametrize("markers", ["", "requires(name): see dlc-matrix"])
def test_every_skip_by_the_requires_mark_is_reported(cell, project, markers):
    project.write("pytest.ini", f"[pytest]\nmarkers = {markers}")
    tests = (
        "@pytest.mark.requires('absent>=2')\ndef test_a(): pass\ndef test_b(): pytest.skip('needs RAM, has too little')"
    )
    assert notes(cell(tests)) == ["1 test skipped by dlc-matrix's requires mark"]


def test_a_projects_own_mark_may_take_other_arguments(cell, project):
    project.write("pytest.ini", "[pytest]\nmarkers =\n  requires: a service\n  gpus: a kind of card")
    ran = cell("@pytest.mark.requires('a live database')\n@pytest.mark.gpus('A100')\ndef test_a(): assert 0")
    assert ran.outcomes == {"test_a": "failed"}


@pytest.mark.parametrize("file", ["conftest.py", "own_plugin.py"])
def test_a_projects_own_fixture_wins(cell, project, file):
    project.write(file, "import pytest\n@pytest.fixture\ndef record_metric(): return 'own'")
    project.write("pytest.ini", "[pytest]\naddopts = -p own_plugin" if file == "own_plugin.py" else "[pytest]\n")
    assert cell("def test_a(record_metric): assert record_metric == 'own'").verdict == ("passed", "passed")


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_conftest_may_clear_the_environment(cell, project, gpus, workers):
    gpus(1)
    project.write("conftest.py", "import os\nos.environ.clear()")
    ran = cell("def test_a(): pass\n@pytest.mark.gpus(1)\ndef test_b(): pass", workers=workers)
    assert (ran.verdict, ran.outcomes["test_b"]) == (("passed", "passed"), "skipped")


@pytest.mark.parametrize(("arguments", "addopts"), [(["-xv"], ""), (["--stepwise"], ""), ([], "--exitfirst")])
def test_pytest_is_not_started_again_at_its_limit_of_failures(cell, project, arguments, addopts):
    project.write("pytest.ini", f"[pytest]\naddopts = {addopts}")
    assert cell(CRASH_THEN_PASS, *arguments).cases["test_b"].message == "not reached: stopped"


def test_a_crash_counts_towards_maxfail(cell):
    ran = cell(CRASH_THEN_PASS + "\ndef test_c(): assert 0\ndef test_d(): pass", "-x", "--maxfail=2")
    assert ran.outcomes == {"test_a": "error", "test_b": "passed", "test_c": "failed", "test_d": "skipped"}


def test_a_test_that_skips_itself_after_a_subtest_is_skipped(cell):
    ran = cell("def test_a(subtests):\n  with subtests.test(): pass\n  pytest.skip('later')")
    assert ran.outcomes == {"test_a": "skipped"}


def test_an_unknown_mark_cannot_be_disabled(cell, monkeypatch):
    monkeypatch.setenv("DLC_MATRIX_DISABLE_MARKS", "require")
    assert "takes gpus, requires or both, not 'require'" in cell("def test_a(): pass").reason.message
