"""These tests use the real engine, real packages and the real command line."""

import shutil
import subprocess
import uuid

import pytest
from filelock import FileLock

from dlc_matrix.errors import HostProblem
from dlc_matrix.host.engine import Engine
from dlc_matrix.images.bases import pull
from dlc_matrix.images.bootstrap import bootstrap, bootstrap_tag
from dlc_matrix.images.buildkit import buildkit_client
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.files import cache_folder
from support.project import Project
from support.registry import Registry


@pytest.fixture(scope="session")
def unavailable(pytestconfig):
    def stop(reason):
        (pytest.fail if pytestconfig.getoption("--require-docker") else pytest.skip)(reason)

    return stop


@pytest.fixture(scope="session", autouse=True)
def engine(unavailable):
    try:
        found = Engine()
        buildkit_client()
    except HostProblem as problem:
        unavailable(f"needs Docker: {problem.message.splitlines()[0]}")
    return found


@pytest.fixture(scope="session")
def base(engine):
    """A small image that the engine has, so that cells pass without substitutes."""
    with FileLock(cache_folder("locks") / "tests"):  # against the other xdist workers
        if not engine.image_id(bootstrap_tag(engine)):
            try:
                pull(engine, "debian:12-slim", Cancellation(), print)
            except HostProblem:
                bootstrap(engine, Cancellation(), print)
            else:
                return "debian:12-slim"
    return bootstrap_tag(engine)


@pytest.fixture(scope="session")
def built(base, tmp_path_factory):
    """A project whose plain cell is locked and built. Most tests start from its lock, and so from its image."""
    first = Project(tmp_path_factory.mktemp("first") / "project")
    first.matrix(f'[[matrix]]\nbase = "{base}"')
    first.image = first.cli("build").stdout.split()[1]
    return first


@pytest.fixture
def repo(project, built, base):
    """A project with one passing test. `repo.tables(...)` writes its matrix."""
    shutil.copy(built.root / "matrix.lock", project.root)
    project.write("test_it.py", "def test_ok(): pass")
    project.tables = lambda text: project.matrix(f'[defaults]\nbase = "{base}"\n{text}')
    return project


@pytest.fixture
def registry(tmp_path, unavailable):
    if not shutil.which("docker-registry"):
        unavailable("needs the docker-registry program")
    with Registry(tmp_path / "registry") as served:
        yield served


@pytest.fixture
def unique():
    return uuid.uuid4().hex[:12]


@pytest.fixture
def containers(engine):
    """The containers that a cell has on the engine."""
    return lambda cell: engine.api.containers(all=True, filters={"label": f"dlc-matrix.cell={cell}"})


@pytest.fixture
def discard():
    """Call it with images that only this test has a use for."""
    tags = []
    yield tags.append
    if tags:
        subprocess.run(["docker", "rmi", *tags], capture_output=True, check=False)
