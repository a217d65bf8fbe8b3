"""The comparison that `scripts/tox -e libraries` makes."""

import importlib
import subprocess
import sys

import pytest
from msgspec.structs import replace

from dlc_matrix.reports.junit import JunitRenderer
from dlc_matrix.results.model import CellResult, Outcome, Status
from support.project import CHECKOUT

SUITE = """
@pytest.fixture
def broken():
    yield
    raise OSError
def test_passes(): pass
def test_fails(): assert 0
def test_fails_twice(broken): assert 0
def test_errs(broken): pass
@pytest.mark.xfail
def test_expected(): assert 0
class TestGroup:
    @pytest.mark.parametrize("text", ["a::b", "c/d.py"])
    def test_skips(self, text): pytest.skip()
"""


@pytest.fixture
def comparison(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT)
    return importlib.import_module("scripts.libraries.comparison")


def test_a_cell_agrees_with_pytest_until_an_outcome_changes(comparison, cell, project, tmp_path):
    project.write("test_absent.py", "import absent")
    ran = cell(SUITE, "--continue-on-collection-errors")
    argv = [sys.executable, "-m", "pytest", "--continue-on-collection-errors", f"--junitxml={tmp_path}/plain.xml"]
    code = subprocess.run(argv, cwd=project.root, capture_output=True, check=False).returncode
    plain = comparison.read_outcomes(tmp_path / "plain.xml")
    assert sorted(plain.values()) == ["error", "error", "failed", "failed", "passed", "skipped", "skipped", "skipped"]

    def compare(cases):
        report = tmp_path / "cell.xml"
        result = CellResult("cell", {}, Status.FAILED, ran.reason, cases=tuple(cases.values()))
        report.write_bytes(JunitRenderer().render_cell(result))
        return comparison.differences(comparison.read_outcomes(report), plain, green=False, plain_exit=code)

    assert compare(ran.cases) == []
    changed = ran.cases | {"test_fails": replace(ran.cases["test_fails"], outcome=Outcome.PASSED)}
    del changed["test_passes"]
    assert compare(changed) == [
        "test_it::test_fails: passed in the cell, failed in plain pytest",
        "test_it::test_passes: absent in the cell, passed in plain pytest",
    ]


@pytest.mark.parametrize(("green", "code", "agrees"), [(True, 0, True), (True, 1, False), (False, 0, False)])
def test_the_verdict_must_match_the_exit_code(comparison, green, code, agrees):
    found = comparison.differences({"a": "passed"}, {"a": "passed"}, green=green, plain_exit=code)
    assert (not found) == agrees
