"""These tests run as an ordinary user of a real single-node cluster, which `tox -e slurm` starts."""

import os
import shutil
from pathlib import Path

import pytest

from support.cluster import until
from support.slurm import ADMIN, ask, list_jobs

# It waits until the test has called `repo.go()`.
WAITING = """
import os, time

def test_first():
    assert not os.environ.get("FAIL")
    open(os.environ["DLC_MATRIX_ARTIFACTS"] + "/left.txt", "w").write("kept")

def test_waiting():
    print("I wait", flush=True)
    while not os.path.exists(os.environ["SIGNALS"] + "/go"):
        time.sleep(0.2)
"""


@pytest.fixture(autouse=True)
def cluster(unavailable):
    if not ADMIN:
        unavailable("needs the cluster of scripts/slurm")
    assert os.geteuid()


@pytest.fixture
def shared(unique):
    """A directory that the node has too. It does not have the project's."""
    directory = Path.home() / unique
    directory.mkdir()
    return directory


@pytest.fixture
def repo(project, built, base):
    """A project with one passing test. `repo.tables(...)` writes its matrix, and `repo.run(...)` runs that too."""
    shutil.copy(built.root / "matrix.lock", project.root)
    project.write("test_it.py", "def test_ok(): pass")
    project.defaults = f'base = "{base}"'
    project.tables = lambda text: project.matrix(f"[defaults]\n{project.defaults}\n{text}")
    started = []

    def launch(*arguments, **env):
        started.append(project.start("run", "--runtime", "slurm", *arguments, **env))
        return started[-1]

    def finish(process, exits):
        printed = process.communicate(timeout=120)
        assert process.returncode == exits, printed

    def run(tables, *arguments, runtime="slurm", **options):
        project.tables(tables)
        return project.cli("run", "--runtime", runtime, *arguments, **options)

    def printed(cell):
        return project.log(cell) if (project.root / "reports/cells" / cell / "log.txt").exists() else ""

    project.launch, project.finish, project.run, project.printed = launch, finish, run, printed
    yield project
    for process in started:
        process.terminate()
        process.communicate()


@pytest.fixture
def waiting(repo, shared):
    """A project whose second test waits. `waiting.job(cell, process)` returns the id of the job once it does."""
    repo.write("test_it.py", WAITING)
    repo.defaults += f'\npytest-args = "-s"\nmounts = "{shared}:/signals"\nenv.SIGNALS = "/signals"'

    def job(cell, process, start=1):
        until(lambda: repo.printed(cell).count("I wait\n") == start, process)
        return list_jobs(cell)[-1]

    repo.job, repo.go = job, (shared / "go").touch
    return repo


@pytest.fixture
def no_engine(tmp_path):
    return dict.fromkeys(("DOCKER_HOST", "CONTAINER_HOST"), f"unix://{tmp_path}/none.sock")


@pytest.fixture
def nothing_left_behind():
    """For the tests that have the cluster to themselves."""
    yield
    jobs, directories = list_jobs(), list(Path.home().glob(".cache/dlc-matrix/apptainer/*/jobs/*"))
    ask("scancel", "--me")
    for directory in directories:
        shutil.rmtree(directory, ignore_errors=True)
    assert (jobs, directories) == ([], [])
