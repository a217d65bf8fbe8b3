"""A JUnit file gets the same verdict from `report` as from a cell whose command wrote it."""

import subprocess
import sys

import pytest

from dlc_matrix.reports.external import read_file

OK = '<testcase classname="t" name="ok"/>'
COPY = "cp made.xml $DLC_MATRIX_JUNIT"


def suite(*cases, attributes=""):
    return f"<testsuite {attributes}>{''.join(cases)}</testsuite>"


@pytest.mark.parametrize(
    ("xml", "green"),
    [
        (suite(OK), True),
        (suite('<testcase name="a" status="notrun"/>'), False),
        (suite(OK, '<testcase name="a" status="notrun"/>'), True),
        (suite(OK, '<testcase name="a" status="failed"/>'), False),
        (suite(OK, '<testcase name="a" status="timeout"><skipped/></testcase>'), False),
        (suite(OK, '<testcase time="0.000" />', attributes='tests="1"'), False),
        (suite('<testcase time="0.000" />', attributes='name="pytest"'), False),
        (suite(OK, '<error message="setup"/>'), False),
        (f"<testsuites>{suite(OK)}<failure/></testsuites>", False),
        (suite(OK, attributes='failures="1"'), False),
        (suite(OK, '<testcase name="a"><failure/></testcase>', attributes='xmlns="urn:x"'), False),
        (suite('<testcase name="a" time="n/a"/>', attributes='xmlns="urn:x"'), True),
        (f"<html>{OK}</html>", False),
        (suite('<testcase name="a"><system-out>\x1b[32mok\x1b[0m\x07&#27;[1m&#x8;</system-out></testcase>'), True),
        (suite('<testcase name="a"><system-out>\x1b[32mcut short').removesuffix("</testsuite>"), False),
    ],
)
def test_report_and_a_command_cell_give_the_same_verdict(project, cell, xml, green):
    assert read_file("a", project.write("made.xml", xml)).status.passing is green
    assert cell("", commands=["true", COPY]).verdict[0].passing is green


@pytest.mark.parametrize("escape", ["\x1b", "&#27;", "&#x1b;", "#x1B"])
def test_colours_are_left_out_of_a_failure(project, cell, escape):
    red = f"{escape}[31mwrong{escape}[0m"
    file = project.write("made.xml", suite(f'<testcase name="a"><failure message="{red}">{red}</failure></testcase>'))
    for case in (*read_file("a", file).cases, cell("", commands=[COPY]).cases["a"]):
        assert (case.outcome, case.message, case.text) == ("failed", "wrong", "wrong")


def test_the_report_of_an_interrupted_pytest_does_not_pass(project):
    project.write("test_it.py", "def test_a(): pass\ndef test_b(): raise KeyboardInterrupt")
    pytest_command = [sys.executable, "-m", "pytest", "--junitxml=in/a/junit.xml"]
    assert subprocess.run(pytest_command, cwd=project.root, capture_output=True, check=False).returncode == 2
    project.cli("report", "in", exits=1)
    assert project.verdicts == {"a": ("crashed", "left-early")}
    assert project.results["a"]["tests"] == {"passed": 1, "failed": 0, "errors": 1, "skipped": 0}


def test_a_suite_that_fails_as_a_whole_does_not_count_its_time_twice(project):
    file = project.write("made.xml", suite('<error/><testcase name="a" time="2"/>', attributes='name="s" time="2"'))
    cases = read_file("a", file).cases
    assert [(case.id, case.outcome, case.seconds) for case in cases] == [("a", "passed", 2), ("s", "error", 0)]
