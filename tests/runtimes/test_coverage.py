"""`coverage = true` in real cells."""

import json
import shutil
from xml.etree import ElementTree

import coverage
import pytest

from support.engine import CONTAINER
from support.slurm import SLURM

pytestmark = pytest.mark.integration

PYPROJECT = """
[build-system]
requires = ["flit_core"]
build-backend = "flit_core.buildapi"

[project]
name = "shim"
version = "1"
description = ""
"""
SHIM = """
import six

def describe():
    if six.__version__ < "1.17":
        return "old"
    return "new"
"""
SIX = '[[matrix]]\nproject = "."\npackages.six = ["1.16.0", "1.17.0"]\ncoverage = true\n'


def read_rates(repo):
    report = ElementTree.parse(repo.root / "reports/coverage/coverage.xml")
    return {file.get("filename"): float(file.get("line-rate")) for file in report.iter("class")}


def read_summary(repo):
    return json.loads((repo.root / "reports/results.json").read_text())["coverage"]


@pytest.fixture
def shim(repo):
    repo.write("pyproject.toml", PYPROJECT)
    repo.write("src/shim/__init__.py", SHIM)
    repo.write("test_it.py", "import shim\ndef test_it(): assert shim.describe()")
    return repo


@pytest.mark.parametrize("runtime", ["venv", CONTAINER, *SLURM])
@pytest.mark.slow
def test_a_branch_on_a_version_is_covered_only_by_the_cells_together(shim):
    assert "Coverage: 100% of statements, from 2 cells" in shim.run(SIX).stdout
    assert read_rates(shim) == {"src/shim/__init__.py": 1}
    data = coverage.CoverageData(shim.root / "reports/coverage/.coverage")
    data.read()
    old, new = shim.results
    contexts = data.contexts_by_lineno(str(shim.root / "src/shim/__init__.py"))
    assert (contexts[5], contexts[6]) == ([old], [new])
    shim.run(SIX, "--resume", old)
    assert (shim.results[old]["reused"], read_summary(shim)["percent"]) == (True, 80)


@pytest.mark.parametrize("runtime", ["venv"])
def test_report_merges_the_installed_copies_that_shards_measured(shim):
    shim.write(".gitignore", "shards/")
    shim.write(".coveragerc", "[run]\nbranch = true\nsource = shim")
    for number in "12":
        shim.run(SIX + 'install = "pip install --no-deps ."', "--shard", f"{number}/2", "--out", f"shards/{number}")
    assert "Coverage: 100% of statements and branches" in shim.cli("report", "shards").stdout
    assert read_rates(shim) == {"src/shim/__init__.py": 1}
    shutil.rmtree(shim.root / "shards/2")
    assert "the data of 1 cell is missing" in shim.cli("report", "shards", exits=3).stdout


@pytest.mark.parametrize("runtime", ["host"])
@pytest.mark.parametrize("settings", ["split = 2", "workers = 1", 'command = "python -m pytest"'])
def test_subprocesses_and_forked_children_are_measured(repo, settings):
    repo.write("library.py", "def spawned():\n    return 1\ndef forked():\n    return 2")
    repo.write(
        "test_it.py",
        """
        import multiprocessing, subprocess, sys, library

        def test_spawn():
            assert not subprocess.check_output(
                [sys.executable, "-c", "import library; library.spawned()"], stderr=subprocess.STDOUT
            )

        def test_fork():
            child = multiprocessing.get_context("fork").Process(target=library.forked)
            child.start()
            child.join()
        """,
    )
    repo.run(f"[[matrix]]\ncoverage = true\n{settings}")
    assert read_rates(repo) == {"library.py": 1}


@pytest.mark.parametrize("runtime", ["venv"])
def test_pytest_cov_keeps_its_own_result(repo):
    repo.write("library.py", "def used():\n    return 1\ndef unused():\n    return 2")
    repo.write("test_it.py", "import library\ndef test_it(): library.used()")
    tables = '[[matrix]]\ncoverage = true\npackages.pytest-cov = "latest"\npytest-args = "--cov library"\n'
    repo.run(tables + "workers = 1", "--", "--cov-fail-under", "80", exits=1)
    [cell] = repo.results
    assert "Total coverage: 75.00%" in repo.log(cell)
    assert read_rates(repo) == {"library.py": 0.75}
    repo.run(tables + "split = 2", "--", "--cov-fail-under", "70")
    assert [deviation["kind"] for deviation in repo.results[cell]["deviations"]] == ["cov-fail-under"]
    assert read_rates(repo) == {"library.py": 0.75}
