"""Fixtures for the tests that use a real container engine."""

import os
import shutil
import uuid

import pytest
from filelock import FileLock

from dlc_matrix.engines.base import find_image_id
from dlc_matrix.engines.connection import connect_engine
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import bootstrap_base, bootstrap_tag, pull_image
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory
from support.project import Project
from support.registry import Registry

# The engine that `scripts/engines` started for these tests, if any, and the runtime that uses it.
TEST_ENGINE = os.environ.get("TEST_ENGINE", "")
CONTAINER = "podman" if TEST_ENGINE.startswith("podman") else "docker"
needs_loopback = pytest.mark.skipif(
    TEST_ENGINE == "docker-rootless", reason="a rootless daemon cannot reach this machine's loopback address"
)


@pytest.fixture(scope="session")
def unavailable(pytestconfig):
    def stop(reason):
        (pytest.fail if pytestconfig.getoption("--require-docker") else pytest.skip)(reason)

    return stop


@pytest.fixture(scope="session")
def engine(unavailable):
    try:
        found = connect_engine(CONTAINER)
        found.check_builder()
    except HostError as problem:
        unavailable(f"needs Docker: {problem.message.splitlines()[0]}")
    return found


@pytest.fixture(scope="session")
def base(engine):
    """A small local base image, so that cells can pass without substitutes."""
    with FileLock(cache_directory("locks") / "tests"):  # only one xdist worker creates it
        if not find_image_id(engine, bootstrap_tag(engine)):
            try:
                pull_image(engine, "debian:12-slim", Cancellation(), print)
            except HostError:
                bootstrap_base(engine, Cancellation(), print)
            else:
                return "debian:12-slim"
    return bootstrap_tag(engine)


@pytest.fixture(scope="session")
def built(base, tmp_path_factory):
    """A project with one default cell, locked and built. Most tests copy its lock, and so reuse its image."""
    first = Project(tmp_path_factory.mktemp("first") / "project")
    first.matrix(f'[[matrix]]\nbase = "{base}"')
    first.image = first.cli("build").stdout.split()[1]
    return first


@pytest.fixture
def registry(tmp_path, unavailable):
    if not shutil.which("docker-registry"):
        unavailable("needs the docker-registry program")
    with Registry(tmp_path / "registry", CONTAINER) as served:
        yield served


@pytest.fixture
def unique():
    return uuid.uuid4().hex[:12]
