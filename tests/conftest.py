import os
import signal

import pytest
from hypothesis import settings

from dlc_matrix.runtimes.registry import RUNTIMES
from support import memory_runtime
from support.gpus import fake_nvidia_smi
from support.index import Index
from support.project import Project

pytest_plugins = ["support.engine", "support.incell"]

INTEGRATION_FIXTURES = {"engine", "pythons", "browser"}

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests start Python hundreds of times, and without cached bytecode each start would compile every import.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--require-docker", action="store_true", help="fail, rather than skip, without a Docker engine")
    parser.addoption("--update-golden", action="store_true", help="record the golden outputs instead of comparing")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the tests that use a real runtime, build images or environments, or need a browser."""
    for item in items:
        runtime = item.callspec.params.get("runtime") if hasattr(item, "callspec") else None
        if runtime not in (None, "memory") or INTEGRATION_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.integration)
        if runtime in ("docker", "podman") or "engine" in item.fixturenames:
            item.add_marker(pytest.mark.engine)


@pytest.fixture(autouse=True)
def no_real_gpus(monkeypatch):
    """Hide real GPUs, so that the tests behave the same on every host."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def own_leases(tmp_path, monkeypatch):
    """Give each test its own GPU leases, so that parallel tests do not wait for each other."""
    monkeypatch.setenv("DLC_MATRIX_LEASES", str(tmp_path / "leases"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """A function that puts a fake nvidia-smi on PATH and returns the UUIDs of its GPUs."""

    def install(*args, **kwargs):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        return fake_nvidia_smi(tmp_path / "bin", *args, **kwargs)

    return install


@pytest.fixture
def index():
    with Index() as served:
        yield served


@pytest.fixture
def only_this_index(index, monkeypatch, tmp_path):
    """Make `index` the only package index, and give it the packages that every cell needs."""
    for name in [name for name in os.environ if name.startswith(("UV_", "PIP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("UV_DEFAULT_INDEX", index.url)
    monkeypatch.setenv("UV_CACHE_DIR", str(tmp_path / "uv"))
    monkeypatch.setenv("UV_HTTP_RETRIES", "0")
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    for tool in ("pip", "pytest", "pytest-xdist", "setuptools"):
        index.add(tool, "1.0.0")


@pytest.fixture
def memory(only_this_index, monkeypatch):
    """Register `--runtime memory` for commands that run in process, and return the script that it follows."""
    script = memory_runtime.Script()
    monkeypatch.setitem(RUNTIMES, "memory", memory_runtime.INFO)
    monkeypatch.setattr(memory_runtime.MemoryRuntime, "script", script)
    return script
