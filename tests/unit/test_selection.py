"""Paths after `--` narrow the matrix's `tests`."""

import pytest

CASES = {
    "a file": ("tests", "", "tests/test_a.py", "a1 a2"),
    "a node id after an option": ("tests", "", "-q ./tests/test_a.py::test_a2 -x tests/test_b.py", "a2 b"),
    "one entry of two": ("tests more", "", "more/", "c"),
    "a case of an entry": ("tests/test_a.py::test_a1 more", "", "tests/test_a.py::test_a1", "a1"),
    "with xdist": ("tests more", "-n 1", "tests/test_b.py", "b"),
    "modules": ("tests", "--pyargs", "tests.test_b", "b"),
    "inside and outside": ("tests", "", "tests/test_b.py more", "b c"),
    "outside": ("tests", "", "more", "a1 a2 b c"),
    "a longer name": ("tests", "", "tests_extra", "a1 a2 b d"),
    "the matrix's other paths stay": ("tests", "more", "tests/test_b.py", "b c"),
    "a path in pytest-args": ("tests", "tests/test_b.py", "-q", "a1 a2 b"),
    "--ignore": ("tests", "", "--ignore tests/test_a.py", "b"),
    "--deselect": ("tests", "", "--deselect tests/test_a.py::test_a1", "a2 b"),
    "an option of conftest.py": ("tests", "", "--data tests/test_b.py", "a1 a2 b"),
    "a value for the matrix's last option": ("tests", "--data", "tests/test_b.py", "a1 a2 b"),
}


@pytest.mark.parametrize(("tests", "pytest_args", "command_line", "expected"), CASES.values(), ids=CASES)
def test_path_arguments_narrow_the_selection(cell, project, tests, pytest_args, command_line, expected):
    project.write("tests/__init__.py", "")
    project.write("tests/conftest.py", "def pytest_addoption(parser): parser.addoption('--data')")
    project.write("tests/test_a.py", "def test_a1(): pass\ndef test_a2(): pass")
    project.write("tests/test_b.py", "def test_b(): pass")
    project.write("more/test_c.py", "def test_c(): pass")
    project.write("tests_extra/test_d.py", "def test_d(): pass")
    selection = {"tests": tests.split(), "command_line_args": command_line.split()}
    ran = cell("", *f"{tests} {pytest_args} {command_line}".split(), **selection)
    assert ran.outcomes == {f"test_{name}": "passed" for name in expected.split()}
    assert ran.verdict == ("passed", "passed")
