"""The variables that make a build without a GPU compile CUDA code. tests/cuda checks them with a real nvcc."""

import json
import os
import subprocess

import pytest

from dlc_matrix.host.network import Network
from dlc_matrix.images.layer_build import write_secrets
from dlc_matrix.images.layers import list_cuda_build_variables, plan_layers
from dlc_matrix.locking.model import SOURCE, LockedCell, Pin, Target
from support.matrices import only_cell

UNISOLATED = "packages.kernels = { version = '1.0.0', build-isolation = false }\n"
SHOW = 'echo "[$FORCE_CUDA,$TORCH_CUDA_ARCH_LIST]"'


def locked(settings="", torch="2.13.0", cuda="13.0"):
    pins = (Pin("torch", torch, None, {"py3-none-any": "0" * 64}), Pin("kernels", "1.0.0", None, {SOURCE: "0" * 64}))
    cell = only_cell(f'torch = "2.13.0"\n{settings}')
    return LockedCell(cell, Target("x86_64", "2.35", "3.12.4"), "ubuntu22.04", cuda, pins)


@pytest.fixture
def nvcc(tmp_path, monkeypatch):
    """A function that installs an nvcc where CUDA_HOME points."""
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    (tmp_path / "cuda/bin").mkdir(parents=True)
    return lambda: (tmp_path / "cuda/bin/nvcc").touch(0o755)


@pytest.mark.parametrize(
    ("cell", "architectures"),
    [
        (locked(), "7.5 8.0 8.6 9.0 10.0 12.0"),
        (locked(torch="2.99.0", cuda="13.4"), "7.5 8.0 8.6 9.0 10.0 12.0"),
        (locked('toolkit-cuda = "12.6"', "2.8.0", "12.8"), "7.0 7.5 8.0 8.6 9.0"),
        (locked('env.TORCH_CUDA_ARCH_LIST = "9.0a"'), "9.0a"),
        (locked(cuda="cpu"), None),
    ],
)
def test_the_architectures_are_those_of_torch_unless_the_matrix_names_them(cell, architectures):
    assert list_cuda_build_variables(cell).get("TORCH_CUDA_ARCH_LIST") == architectures


def test_only_the_layer_that_compiles_depends_on_the_architectures():
    before, after = (plan_layers(locked(UNISOLATED + more)) for more in ("", 'env.TORCH_CUDA_ARCH_LIST = "9.0"'))
    changed = [one.compute_tag("") != other.compute_tag("") for one, other in zip(before, after, strict=True)]
    assert changed == [False] * (len(before) - 1) + [True]


def test_a_layer_gets_the_variables_only_if_the_image_has_nvcc(tmp_path, nvcc):
    layer = plan_layers(locked(UNISOLATED + 'env.TORCH_CUDA_ARCH_LIST = "9.0; 8.0"'))[-1]
    command = [
        "sh",
        "-ec",
        f'. "$0"; {SHOW}',
        write_secrets(layer, Network.from_environment(tmp_path), tmp_path)["network"],
    ]
    assert subprocess.check_output(command, text=True) == "[,]\n"
    nvcc()
    assert subprocess.check_output(command, text=True) == "[1,9.0; 8.0]\n"


@pytest.mark.parametrize("has_nvcc", [True, False])
def test_install_compiles_cuda_code_or_says_that_it_cannot(cell, project, tmp_path, nvcc, has_nvcc):
    if has_nvcc:
        nvcc()
    project.write("src/double.cu", "")
    (tmp_path / "harness").mkdir()
    installer = {"env": list_cuda_build_variables(locked(), ["9.0"]), "netrc": None}
    (tmp_path / "harness/installer.json").write_text(json.dumps(installer))
    ran = cell("", stage="install", install=[SHOW])
    assert ("[1,9.0]" if has_nvcc else "[,9.0]") in ran.log
    assert ["src/double.cu" in note for note in ran.record.notes] == ([] if has_nvcc else [True])
