"""Fixtures for the runtime contract: the behaviour that every runtime must have."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from support import memory_runtime
from support.cluster import KUBERNETES, REGISTRY
from support.engine import CONTAINER
from support.project import Project
from support.slurm import SLURM


@pytest.fixture(params=[CONTAINER, "venv", "host", *KUBERNETES, *SLURM])
def runtime(request):
    return request.param


@pytest.fixture(scope="session")
def own_cache(tmp_path_factory, worker_id):
    """A cache directory that keeps the environments of these tests out of the user's cache."""
    base = tmp_path_factory.getbasetemp()
    # The xdist workers of one session share it, so that each environment is built once.
    return (base if worker_id == "master" else base.parent) / "cache"


@pytest.fixture(scope="session")
def default_lock(tmp_path_factory):
    """The lock of a default cell. A test that starts from it need not ask conda-forge for the newest Python."""
    project = Project(tmp_path_factory.mktemp("locked") / "project")
    project.matrix("[[matrix]]")
    project.cli("lock")
    return project.root / "matrix.lock"


@pytest.fixture
def repo(project, runtime, request, monkeypatch, own_cache):
    """`repo.run(tables)` writes a matrix and runs it in the runtime. `repo.cell(name)` is the id of a table's cell."""
    if runtime in (CONTAINER, *KUBERNETES, *SLURM):
        defaults = f'base = "{request.getfixturevalue("base")}"'
        if runtime == "kubernetes":
            defaults += f'\nregistry = "{REGISTRY}"'
        shutil.copy(request.getfixturevalue("built").root / "matrix.lock", project.root)
    else:
        defaults = ""
        monkeypatch.setenv("DLC_MATRIX_CACHE", str(own_cache))
        monkeypatch.setenv("DOCKER_HOST", f"unix://{project.root}/none.sock")
        monkeypatch.setenv("CONTAINER_HOST", f"unix://{project.root}/none.sock")
        # The host runtime takes the `python` on PATH.
        monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    if runtime == "venv":
        shutil.copy(request.getfixturevalue("default_lock"), project.root)
    if runtime == "memory":
        request.getfixturevalue("memory")
        defaults = f'python = "{memory_runtime.PYTHON}"'
    suffix = {"host": "-host", "memory": f"-py{memory_runtime.PYTHON}"}.get(runtime, "")

    def run(tables, *arguments, **options):
        project.matrix(f"[defaults]\n{defaults}\n{tables}")
        return project.cli("run", "--runtime", runtime, "--jobs", "2", *arguments, **options)

    project.tables = lambda tables: project.matrix(f"[defaults]\n{defaults}\n{tables}")
    project.run = run
    project.cell = lambda name: name + suffix
    project.write("test_it.py", "def test_ok(): pass")
    return project


@pytest.fixture
def compiler():
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
