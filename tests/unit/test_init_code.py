"""How `init` finds a repository's tests and what they import."""

import pytest

from dlc_matrix.starting.code import read_code
from dlc_matrix.starting.imports import ImportKind


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["tests/test_a.py", "examples/test_b.py", "pkg/test_utils/test_script.py"], ("tests",)),
        (["pkg/tests/test_a.py", "pkg/tests/deep/b_test.py"], ("pkg/tests",)),
        (["pkg/a_test.py", "pkg/sub/b_test.py", "docs/test_c.py"], ("pkg",)),
        (["test_a.py"], ()),
        ([".venv/lib/tests/test_a.py", "test/test_b.py"], ("test",)),
    ],
)
def test_the_test_directories_are_found(project, files, expected):
    for name in files:
        project.write(name, "")
    assert read_code(project.root).tests == expected


@pytest.mark.parametrize(
    ("name", "text", "collector"),
    [
        ("pytest.ini", "[pytest]\naddopts = --doctest-modules", "--doctest-modules"),
        ("pyproject.toml", '[tool.pytest]\naddopts = ["--doctest-glob=*.rst"]', "--doctest-glob"),
        ("conftest.py", "pytest_collect_file = Sybil().pytest()", "conftest.py"),
    ],
)
def test_doctests_outside_the_test_directory_are_kept_or_reported(project, name, text, collector):
    project.write(name, text)
    project.write("tests/test_a.py", "")
    code = read_code(project.root)
    assert (code.tests, code.left_out) == ((), ())

    project.write("examples/test_b.py", "")
    code = read_code(project.root)
    assert (code.tests, code.left_out) == (("tests",), (f"what {collector} collects elsewhere", "examples/test_b.py"))


def test_the_pytest_configuration_decides_which_files_are_tests(project):
    project.write(
        "pytest.ini", "[pytest]\ntestpaths = checks\npython_files = check_*.py\naddopts = --ignore checks/gpu"
    )
    for name, module in {"checks/check_a": "a", "checks/gpu/check_b": "b", "tests/test_c": "c"}.items():
        project.write(f"{name}.py", f"import {module}")
    code = read_code(project.root)
    assert (code.tests, code.test_needs) == ((), {"a": ImportKind.REQUIRED})


@pytest.mark.parametrize(
    ("source", "need"),
    [
        ("import os, scipy.linalg", ImportKind.REQUIRED),
        ("from pkg import core", ImportKind.REQUIRED),
        ("from helpers import make", ImportKind.REQUIRED),
        ("def test_it():\n    import scipy", ImportKind.DEFERRED),
        ("@require_scipy\ndef test_it():\n    import scipy", ImportKind.OPTIONAL),
        ("try:\n    import scipy\nexcept ImportError:\n    pass", ImportKind.OPTIONAL),
        ("pytest.importorskip('scipy')\nimport scipy", ImportKind.OPTIONAL),
        ("if missing:\n    pytest.skip(allow_module_level=True)\nimport scipy", ImportKind.OPTIONAL),
        ("import pkg", None),
        ('"""\nimport scipy\n"""', None),
        ("import scipy\nprint 'Python 2'", None),
    ],
)
def test_imports_are_classified_by_how_much_the_tests_need_them(project, source, need):
    project.write("pkg/__init__.py", "def later():\n    import scipy")
    project.write("pkg/core.py", "from . import scipy")
    project.write("pkg/scipy.py", "import scipy")
    project.write("tests/helpers.py", "import scipy")
    project.write("tests/test_it.py", source)
    assert read_code(project.root).test_needs == ({} if need is None else {"scipy": need})


def test_plugins_come_from_options_settings_marks_and_fixtures(project):
    project.write(
        "pyproject.toml",
        '[tool.pytest.ini_options]\naddopts = "--cov-report=xml"\nasyncio_mode = "auto"\nmarkers = ["order: ours"]',
    )
    project.write("tests/conftest.py", "def benchmark(): ...")
    project.write(
        "tests/test_it.py", "@pytest.mark.order\n@pytest.mark.timeout(5)\ndef test_it(mocker, benchmark): ..."
    )
    assert read_code(project.root).plugins == {"pytest-cov", "pytest-asyncio", "pytest-timeout", "pytest-mock"}
