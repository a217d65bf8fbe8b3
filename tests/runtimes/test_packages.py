"""Installs and imports a package in each of the ways that a matrix can name one."""

import pytest

from support.cluster import KUBERNETES
from support.engine import CONTAINER, needs_loopback
from support.project import Project
from support.slurm import SLURM

# Slurm runs the same images as the apptainer runtime, and each one takes time to convert.
pytestmark = pytest.mark.parametrize("runtime", [CONTAINER, "venv", *KUBERNETES, *SLURM[-1:]])

FLIT = '[build-system]\nrequires = ["flit-core>=3"]\nbuild-backend = "flit_core.buildapi"\n'
# As flash-attn does with torch, its setup.py imports a package that it does not declare.
UNISOLATED = """
import pathlib, heavy, setuptools
pathlib.Path("fused.py").write_text("BUILT_FOR = %r" % heavy.__version__)
setuptools.setup(name="fused", version="1.0", py_modules=["fused"])
"""
CHECKS = """
import importlib.util
import addon, capped, floor, fused, heavy, tip, unbounded

def test_git():
    assert tip.COMMIT == "locked"

def test_nightly_with_extras_from_its_index():
    assert heavy.__version__ == "2.1.0.dev20260101"

def test_built_against_the_cell():
    assert fused.BUILT_FOR == heavy.__version__

def test_oldest_dependencies():
    assert (floor.__version__, unbounded.__version__) == ("1.1.0", "2.0.0")

def test_the_axis_is_over_the_cap():
    assert capped.__version__ == "2.0.0"
"""


@pytest.mark.slow
@needs_loopback
def test_git_nightly_extras_index_isolation_bounds_and_oldest_in_one_cell(repo, index, tmp_path):
    upstream = Project(tmp_path / "upstream")
    upstream.write("lib/pyproject.toml", FLIT + '[project]\nname = "tip"\nversion = "5.0.dev0"\ndescription = "tip"')
    upstream.write("lib/tip.py", "COMMIT = 'locked'")
    commit = upstream.commit()
    index.add("heavy", "2.0.0", "2.1.0.dev20260101", requires=["addon; extra == 'more'"], at="mine")
    index.add_source("fused", "1.0", {"setup.py": UNISOLATED}, at="mine")
    for name in ("addon", "capped", "floor", "unbounded"):
        index.add(name, "1.0.0", "1.1.0", "2.0.0")
    repo.write("requirements.txt", "-r more.txt\ncapped<2  # untested beyond")
    repo.write("more.txt", "floor>=1.1\nunbounded")
    repo.write("test_it.py", CHECKS)
    tables = f"""
        [[matrix]]
        requirements = "requirements.txt"
        ignore-bounds = "capped"
        resolution = "lowest-direct"
        indexes = {{ mine = "{index.root}/mine" }}
        [matrix.packages]
        tip = "git+file://{upstream.root}@main#subdirectory=lib"
        heavy = {{ version = "nightly", extras = "more", index = "mine" }}
        fused = {{ index = "mine", build-isolation = false }}
        capped = "latest"
    """
    repo.tables(tables)
    repo.cli("lock", UV_INDEX=index.url)
    assert commit in repo.lock_text
    upstream.write("lib/tip.py", "COMMIT = 'later'")
    upstream.commit()
    finished = repo.run(tables, "--locked", UV_INDEX=index.url)
    [result] = repo.results.values()
    assert (result["status"], result["tests"]["passed"]) == ("passed", 5)
    assert result["ignored_bounds"] == ["capped<2 (requirements.txt:2)"]
    assert "capped<2" in finished.stdout


# Its output is long, so the line in which uv names the package is far from the end.
NEEDS_A_PROGRAM = """
import subprocess, sys, setuptools
if "bdist_wheel" in sys.argv:
    print("compiling\\n" * 500)
    subprocess.run(["/opt/absent/swig"])
setuptools.setup(name="native-codec", version="1.0", py_modules=[])
"""


@needs_loopback
def test_a_package_that_does_not_build_is_named_with_its_error_and_the_fix(repo, index):
    index.add_source("native-codec", "1.0", {"setup.py": NEEDS_A_PROGRAM})
    tables = '[[matrix]]\nname = "a"\npackages = { attrs = "23.2.0", native-codec = "1.0" }'
    finished = repo.run(tables, exits=1, UV_INDEX=index.url, COLUMNS="60")
    summary = repo.results["a"]["reason"]["message"].splitlines()[0]
    assert summary.startswith("native-codec 1.0 did not build: FileNotFoundError")
    assert 'apt = ["swig"]' in summary
    assert summary in finished.stdout
    steps = [line for line in finished.stderr.splitlines() if line.startswith(("building ", "installing "))]
    assert steps
    assert all(line.endswith(" for a") for line in steps)


@pytest.mark.slow
def test_an_application_that_is_installed_as_a_package_gets_advice_that_works(repo):
    repo.write("pyproject.toml", '[project]\nname = "app"\nversion = "1"\ndependencies = ["six==1.16.0"]')
    for name in ("train.py", "models/net.py", "configs/base.py"):
        repo.write(name, "")
    repo.write("test_it.py", "def test_ok(): import six, train")
    repo.run('[[matrix]]\nproject = "."', exits=1)
    summary = repo.results["default"]["reason"]["message"].splitlines()[0]
    assert "Multiple top-level packages" in summary
    assert "set install = []" in summary
    repo.run('[[matrix]]\nproject = "."\ninstall = []')
