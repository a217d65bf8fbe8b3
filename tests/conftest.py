import os
import signal

import pytest
from hypothesis import settings

from support.gpus import stand_in_nvidia_smi
from support.index import Index
from support.project import Project

pytest_plugins = ["support.engine", "support.incell"]

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")


# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
# The tests start the command hundreds of times, and each would compile it anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


def pytest_addoption(parser):
    parser.addoption("--require-docker", action="store_true", help="fail, rather than skip, without a Docker engine")
    parser.addoption("--update-golden", action="store_true", help="record the golden outputs instead of comparing")


@pytest.fixture(autouse=True)
def no_real_gpus(monkeypatch):
    """So that the tests mean the same on a GPU host."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(autouse=True)
def own_leases(tmp_path, monkeypatch):
    """Tests that run side by side have stand-in cards of the same names."""
    monkeypatch.setenv("DLC_MATRIX_LEASES", str(tmp_path / "leases"))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "project")


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Call it to put a stand-in nvidia-smi on PATH."""

    def install(*args, **kwargs):
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
        return stand_in_nvidia_smi(tmp_path / "bin", *args, **kwargs)

    return install


@pytest.fixture
def index():
    with Index() as served:
        yield served
