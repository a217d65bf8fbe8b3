"""Locks and installs from a loopback index that behaves like PyTorch's, with the real uv."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from support.index import PyTorchIndex, closed_port
from support.project import Project

PYTHON = platform.python_version()  # An exact version, so that conda-forge is not contacted.
CELL = f"torch2.8.0-cuda12.6-py{PYTHON}"
REAL = "2.8.0+cu126 from pytorch/cu126"
SUBSTITUTED = "cuda: wanted 12.6, got 12.8"

pytestmark = pytest.mark.usefixtures("memory")


def origin(package, name):
    return {f"{package}/__init__.py": f"ORIGIN = {name!r}"}


@pytest.fixture
def pytorch(index):
    """Both indexes have wheels of triton and of helper, under the same names but with different contents."""
    index.add("torch", "2.8.0", requires=["triton==3.4.0", "nvidia-cuda-runtime-cu12"], files=origin("torch", "pypi"))
    index.add("nvidia-cuda-runtime-cu12", "12.8.90")
    index.add("torchvision", "0.23.0", requires=["torch", "helper"])
    for name, version in (("triton", "3.4.0"), ("helper", "1.0.0")):
        index.add(name, version, files=origin(name, "pypi"))
    with PyTorchIndex() as served:
        at = "whl/cu126"
        served.add("torch", "2.8.0+cu126", requires=["triton==3.4.0"], at=at, files=origin("torch", "pytorch"))
        served.add("torchvision", "0.23.0+cu126", requires=["torch", "helper"], at=at)
        for name, version in (("triton", "3.4.0"), ("helper", "1.0.0")):
            served.add(name, version, at=at, files=origin(name, "pytorch"))
        yield served


@pytest.fixture
def dead():
    return f"http://127.0.0.1:{closed_port()}/whl"


def write_matrix(project, url, rest="substitutes = true", torch='torch = "2.8.0"\ncuda = "12.6"'):
    project.matrix(
        f'[[matrix]]\npython = "{PYTHON}"\nplatform = "x86_64"\nwithout-gpu = "cpu"\n{torch}\n'
        f'indexes = {{ pytorch = "{url}" }}\n{rest}'
    )


def build(project, tmp_path, *options, **env):
    """Build the cell's environment, and return its warnings and the index that each package really came from."""
    venvs = tmp_path / "cache/venvs"
    shutil.rmtree(venvs, ignore_errors=True)
    finished = project.cli("build", "--runtime", "venv", *options, **env)
    [python] = [path for path in venvs.glob("*/bin/python") if list(path.parents[1].glob("lib/*/*/pytest"))]
    script = "import torch, triton; print(torch.ORIGIN, triton.ORIGIN)"
    return finished.stdout + finished.stderr, subprocess.check_output([python, "-B", "-c", script], text=True).split()


@pytest.mark.integration
def test_each_package_is_installed_from_the_index_that_locked_it(project, pytorch, tmp_path):
    pytorch.unhashed.add("torch")
    write_matrix(project, pytorch.url, 'packages = { torchvision = "latest" }')
    assert build(project, tmp_path)[1] == ["pytorch", "pypi"]
    assert project.pins(CELL).items() >= {("torch", REAL), ("triton", "3.4.0"), ("helper", "1.0.0")}


@pytest.mark.integration
def test_a_lock_works_whether_or_not_the_user_has_pytorchs_index_as_an_extra_one(project, pytorch, tmp_path):
    extra = {"PIP_EXTRA_INDEX_URL": f"{pytorch.url}/cu126"}
    write_matrix(project, pytorch.url, "")
    project.cli("lock")
    assert build(project, tmp_path, "--locked", **extra)[1] == ["pytorch", "pypi"]
    pytorch.missing_status = 404  # uv ignores 403 only from the real host.
    project.cli("lock", "--upgrade", **extra)
    assert project.pins(CELL)["triton"] == "3.4.0 from pytorch/cu126"
    assert build(project, tmp_path, "--locked")[1] == ["pytorch", "pytorch"]


@pytest.mark.integration
def test_a_file_that_changed_on_the_index_is_named(project, pytorch, index):
    write_matrix(project, pytorch.url, "")
    project.cli("lock")
    name = "triton-3.4.0-py3-none-any.whl"
    index.files[f"/simple/{name}"] = pytorch.files[f"/whl/cu126/{name}"]
    shutil.rmtree(project.root.parent / "uv")
    finished = project.cli("build", "--runtime", "venv", exits=1)
    assert "file for triton 3.4.0 does not have the hash in the lock" in finished.stdout + finished.stderr


def test_a_package_that_only_the_nightly_index_has_is_locked_from_there(project, pytorch):
    at = "whl/nightly/cu126"
    pytorch.add("torch", "2.99.0.dev20260101+cu126", requires=["triton==3.9.0", "helper"], at=at)
    pytorch.add("triton", "3.9.0", at=at)
    write_matrix(project, pytorch.url, "", torch='torch = "nightly"\ncuda = "12.6"')
    project.cli("lock")
    pins = project.pins(f"torch-nightly-cuda12.6-py{PYTHON}")
    assert (pins["triton"], pins["helper"]) == ("3.9.0 from pytorch/nightly/cu126", "1.0.0")


def test_a_403_for_an_optional_package_does_not_cause_a_substitute(project, pytorch, index):
    index.add("xformers", "0.0.32", requires=["torch"])
    write_matrix(project, pytorch.url, 'substitutes = true\npackages = { xformers = "0.0.32" }')
    assert "xformers 0.0.32 is the default index's build" in project.cli("lock").stderr
    assert project.pins(CELL)["torch"] == REAL


def test_a_substitute_stays_out_of_the_lock_and_works_on_its_own_machine(project, pytorch, index, dead, tmp_path):
    write_matrix(project, dead)
    errors = project.cli("lock").stderr
    assert SUBSTITUTED in errors
    assert "run `dlc-matrix lock` where that index is reachable" in errors
    assert "torch==" not in project.lock_text
    index.requests.clear()
    assert SUBSTITUTED in project.cli("lock").stderr
    assert index.requests == []
    project.cli("run", "--runtime", "memory", "--locked")
    elsewhere = project.cli("build", "--locked", exits=2, DLC_MATRIX_CACHE=str(tmp_path / "other"))
    assert "is stale for 1 cell" in elsewhere.stderr


@pytest.mark.parametrize("command", [["lock"], ["run", "--runtime", "memory"]])
def test_a_substitute_is_replaced_once_the_index_answers(project, pytorch, index, dead, command):
    write_matrix(project, dead)
    project.cli("lock")
    index.add("pytest", "2.0.0")
    write_matrix(project, pytorch.url)
    assert SUBSTITUTED not in project.cli(*command).stderr
    assert project.pins(CELL).items() >= {("torch", REAL), ("pytest", "1.0.0")}


def test_an_upgrade_without_the_index_keeps_the_right_build_in_the_lock(project, pytorch, dead):
    write_matrix(project, pytorch.url)
    project.cli("lock")
    before = project.lock_text
    write_matrix(project, dead)
    assert SUBSTITUTED in project.cli("lock", "--upgrade").stderr
    assert project.lock_text == before


@pytest.mark.integration
def test_a_locked_build_that_cannot_be_downloaded_gets_a_substitute_with_the_same_versions(
    project, pytorch, index, dead, tmp_path
):
    write_matrix(project, pytorch.url)
    project.cli("lock")
    before = project.lock_text
    index.add("pytest", "2.0.0")
    write_matrix(project, dead)
    shutil.rmtree(tmp_path / "uv")
    output, origins = build(project, tmp_path, "--locked")
    assert SUBSTITUTED in output
    assert origins == ["pypi", "pypi"]
    assert not list(tmp_path.glob("cache/venvs/*/lib/*/*/pytest-2.0.0.dist-info"))
    assert project.lock_text == before
    project.cli("build", "--runtime", "venv", "--strict", exits=3)


def test_the_same_build_from_the_default_index_is_not_a_substitute(project, index, dead):
    index.add("torch", "2.8.0")
    project.matrix(
        f'[[matrix]]\npython = "3.12.4"\nplatform = "aarch64"\ntorch = "2.8.0"\ncuda = "cpu"\n'
        f'indexes = {{ pytorch = "{dead}" }}'
    )
    project.cli("lock", "--strict")
    assert project.pins("torch2.8.0-cpu-py3.12.4")["torch"] == "2.8.0"
    assert "fallback" not in project.lock_text


class TestLocksOfTheFirstRelease:
    @pytest.fixture
    def old(self, project, pytorch, dead, tmp_path):
        """A project whose lock has a substitute, in the form that release 0.1.0 wrote."""
        other = Project(tmp_path / "other")
        write_matrix(other, dead)
        other.cli("lock")
        [stored] = Path(tmp_path, "cache/substitutes").iterdir()
        lines = stored.read_text().splitlines(keepends=True)
        project.write("matrix.lock", "".join(line for line in lines if not line.startswith(("rules", "checksum"))))
        assert "fallback = true" in project.lock_text
        return project

    def test_its_substitute_is_used_while_the_index_is_unreachable(self, old, dead):
        before = old.lock_text
        write_matrix(old, dead)
        assert SUBSTITUTED in old.cli("lock").stderr
        old.cli("run", "--runtime", "memory", "--locked")
        assert "only a substitute" in old.cli("build", "--strict", "--locked", exits=2).stderr
        assert old.lock_text == before

    def test_its_substitute_is_replaced_where_the_index_answers(self, old, pytorch):
        write_matrix(old, pytorch.url)
        old.cli("lock")
        assert old.pins(CELL)["torch"] == REAL
        assert "fallback" not in old.lock_text
        old.cli("build", "--strict", "--locked", exits=3)

    def test_an_upgrade_moves_its_substitute_out_of_the_lock(self, old, dead):
        write_matrix(old, dead)
        assert SUBSTITUTED in old.cli("lock", "--upgrade").stderr
        assert "fallback" not in old.lock_text
