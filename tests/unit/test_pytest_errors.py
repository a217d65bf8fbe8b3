"""An error in conftest.py or in pytest's configuration is shown in the first line of the reason."""

import pytest

from dlc_matrix.analysis.diagnosis import diagnose_reason
from dlc_matrix.analysis.rules import load_rules

REFUSED, MISSING = "pytest-refused", "ModuleNotFoundError: No module named 'absent'"
DIVISION = "ZeroDivisionError: division by zero (at conftest.py:1)"
ERRORS = {
    "import": ("conftest.py", "import os\nimport absent", REFUSED, f"{MISSING} (at conftest.py:2)"),
    "syntax": ("conftest.py", "def f(:", REFUSED, "SyntaxError: invalid syntax (at conftest.py:1)"),
    "two lines": ("conftest.py", "raise OSError('first\\nnext: line')", REFUSED, "OSError: first (at conftest.py:1)"),
    "blank line": ("conftest.py", "raise OSError('\\nno data')", REFUSED, "OSError: no data (at conftest.py:1)"),
    "in a library": ("conftest.py", "import json; json.loads('')", REFUSED, "(char 0) (at conftest.py:1)"),
    "sys.exit": ("conftest.py", "raise SystemExit('set BACKENDS')", REFUSED, "would not start: set BACKENDS"),
    "addoption": ("conftest.py", "def pytest_addoption(): 1 / 0", REFUSED, DIVISION),
    "configure": ("conftest.py", "def pytest_configure(): 1 / 0", "crashed", DIVISION),
    "sessionfinish": ("conftest.py", "def pytest_sessionfinish(): 1 / 0", "pytest-failed", DIVISION),
    "unconfigure": ("conftest.py", "def pytest_unconfigure(): 1 / 0", "pytest-failed", DIVISION),
    "addopts": ("pytest.ini", "[pytest]\naddopts = --nope", REFUSED, "--nope (the configuration file is pytest.ini)"),
    "required": ("pytest.ini", "[pytest]\nrequired_plugins = absent", REFUSED, "Missing required plugins: absent"),
    "-p": ("pytest.ini", "[pytest]\naddopts = -p absent", REFUSED, "No module named 'absent'"),
    "ini": ("pytest.ini", "[pytest", REFUSED, "start: pytest.ini:1: "),
    "TOML": ("pyproject.toml", "[tool.pytest", REFUSED, "start: pyproject.toml: Expected ']'"),
    "minversion": ("pytest.ini", "[pytest]\nminversion = 99", REFUSED, "'minversion' requires pytest-99"),
    "filter": ("pytest.ini", "[pytest]\nfilterwarnings = ignore::os.Gone", REFUSED, "'os' has no attribute 'Gone'"),
    "test module": ("test_b.py", "import absent", "tests-failed", f"collect test_b.py: {MISSING} (at test_b.py:1)"),
    "nested": ("a/conftest.py", "def f(:", "tests-failed", "SyntaxError: invalid syntax (at a/conftest.py:1)"),
}


@pytest.mark.parametrize(("file", "text", "code", "shown"), ERRORS.values(), ids=ERRORS)
def test_the_first_line_has_the_error(cell, project, file, text, code, shown):
    project.write(file, text)
    reason = cell("def test_a(): pass", "--color=yes").reason
    assert reason.code == code
    assert shown in reason.message.splitlines()[0]
    if "absent" in text:
        assert 'packages.NAME = "latest"' in diagnose_reason(code, reason.message, load_rules(None)).fix


def test_a_hook_that_fails_in_an_xdist_worker_is_shown(cell, project):
    project.write("conftest.py", "def pytest_collection_modifyitems(): 1 / 0")
    assert DIVISION in cell("def test_a(): pass", workers="1").reason.message.splitlines()[0]


def test_a_collection_error_is_reported_by_its_exception(cell):
    [case] = cell("raise ImportError('needs a newer torch\\nSee the manual.')").cases.values()
    assert case.message == "in collect: ImportError: needs a newer torch"


def test_what_a_test_printed_is_not_taken_for_the_cause_of_a_crash(cell):
    ran = cell("import traceback\ndef test_b(): traceback.print_stack(limit=1); print('Oops'); os._exit(1)", "-s")
    assert ran.reason.message == "pytest exited with 1 before its session finished, during test_it.py::test_b"
