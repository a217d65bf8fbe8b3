"""These tests use the real engine, real packages and the real command line."""

import shutil
import subprocess

import pytest


@pytest.fixture(autouse=True)
def with_engine(engine):
    """Every test in this directory needs the engine."""


@pytest.fixture
def repo(project, built, base):
    """A project with one passing test. `repo.tables(...)` writes its matrix."""
    shutil.copy(built.root / "matrix.lock", project.root)
    project.write("test_it.py", "def test_ok(): pass")
    project.tables = lambda text: project.matrix(f'[defaults]\nbase = "{base}"\n{text}')
    return project


@pytest.fixture
def containers(engine):
    """A function that lists the containers of a cell."""
    return lambda cell: engine.api.containers(all=True, filters={"label": f"dlc-matrix.cell={cell}"})


@pytest.fixture
def discard():
    """A function that registers an image for removal after the test."""
    tags = []
    yield tags.append
    if tags:
        subprocess.run(["docker", "rmi", *tags], capture_output=True, check=False)
