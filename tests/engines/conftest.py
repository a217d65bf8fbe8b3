"""These tests run on the engines that `scripts/engines` starts. They empty the engine, so they refuse any other."""

import shutil
import subprocess

import pytest

from support.engine import CONTAINER, TEST_ENGINE


@pytest.fixture(autouse=True)
def disposable_engine(engine):
    if not TEST_ENGINE:
        pytest.skip("run these with `scripts/tox -e engines`")


@pytest.fixture
def repo(project, built, base):
    """A project with one passing test. `repo.tables(...)` writes its matrix."""
    shutil.copy(built.root / "matrix.lock", project.root)
    project.write("test_it.py", "def test_ok(): pass")
    project.tables = lambda text: project.matrix(f'[defaults]\nbase = "{base}"\n{text}')
    return project


@pytest.fixture
def client():
    """A function that runs the engine's own command and returns its output."""

    def run(*arguments):
        finished = subprocess.run([CONTAINER, *arguments], capture_output=True, text=True, check=False)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout

    return run
