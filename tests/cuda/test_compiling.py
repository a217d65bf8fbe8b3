"""Compiles real CUDA code in cells that hold no GPU, and asks cuobjdump which architectures the results have."""

import os
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from support.project import Project

CELL = """
[[matrix]]
python = "3.12"
torch = "2.16.0"
project = "."
packages.ninja = "latest"
"""
KEEP_LIBRARY = 'cp kernels*.so "$DLC_MATRIX_ARTIFACTS/kernels.so"'
# As in torchvision, the CUDA code is left out unless there is a GPU or FORCE_CUDA is set.
SETUP = """
import os, torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, CUDAExtension

if torch.cuda.is_available() or os.environ.get("FORCE_CUDA") == "1":
    extension = CUDAExtension("NAME", ["module.cpp", "double.cu"])
else:
    extension = CppExtension("NAME", ["module.cpp"])
setup(name="NAME", version="1.0", ext_modules=[extension], cmdclass={"build_ext": BuildExtension})
"""
MODULE = """
#include <Python.h>
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "NAME"};
PyMODINIT_FUNC PyInit_NAME() { return PyModule_Create(&definition); }
"""
METADATA = """
[build-system]
requires = ["setuptools", "torch"]
build-backend = "setuptools.build_meta"

[project]
name = "NAME"
version = "1.0"

[tool.uv]
no-build-isolation-package = ["NAME"]
"""
IMPORT = """
import os, shutil, torch

def test_import():
    import NAME
    shutil.copy(NAME.__file__, os.path.join(os.environ["DLC_MATRIX_ARTIFACTS"], "NAME.so"))
"""
# DeepSpeed's own loader compiles for the CPU alone if it sees no GPU, so its sources are given to torch directly.
FUSED_ADAM = """
import importlib.util, os, pathlib, shutil
from torch.utils.cpp_extension import load

def test_fused_adam(tmp_path):
    code = pathlib.Path(importlib.util.find_spec("deepspeed").origin).parent / "ops/csrc"
    flags = ["-DVERSION_GE_1_1", "-DVERSION_GE_1_3", "-DVERSION_GE_1_5"]
    module = load(
        "fused_adam",
        [str(code / "adam/fused_adam_frontend.cpp"), str(code / "adam/multi_tensor_adam.cu")],
        extra_include_paths=[str(code / "includes"), str(code / "adam")],
        extra_cflags=flags,
        extra_cuda_cflags=flags,
        build_directory=str(tmp_path),
    )
    assert callable(module.multi_tensor_adam)
    shutil.copy(module.__file__, os.path.join(os.environ["DLC_MATRIX_ARTIFACTS"], "fused_adam.so"))
"""


@pytest.fixture(autouse=True)
def toolkit(monkeypatch):
    """Use the toolkit from NVIDIA's wheels, which lack only the link that the linker looks for."""
    home = Path(sysconfig.get_path("purelib"), "nvidia/cu13")
    if not (home / "lib/libcudart.so").exists():
        (home / "lib/libcudart.so").symlink_to("libcudart.so.13")
    monkeypatch.setenv("CUDA_HOME", str(home))
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")


def write_extension(project, name):
    files = {"setup.py": SETUP, "module.cpp": MODULE, "pyproject.toml": METADATA, "test_import.py": IMPORT}
    for path, text in files.items():
        project.write(path, text.replace("NAME", name))
    project.write("double.cu", "__global__ void twice(float *values) { values[threadIdx.x] *= 2; }")


def list_architectures(project, name):
    [library] = project.root.glob(f"reports/cells/*/artifacts/{name}.so")
    return set(re.findall(r"sm_\d+", subprocess.check_output(["cuobjdump", "--list-elf", library], text=True)))


def test_deepspeeds_fused_adam(project):
    project.write("test_fused_adam.py", FUSED_ADAM)
    settings = 'deepspeed = "0.20.3"\ngpus = 0\ntimeout = "1h"\nenv.TORCH_CUDA_ARCH_LIST = "9.0"'
    project.matrix(CELL.replace('project = "."', settings))
    project.cli("run", "--runtime", "venv")
    assert list_architectures(project, "fused_adam") == {"sm_90"}


def test_a_project_is_compiled_for_the_gpus_that_its_cell_will_get(project, gpus):
    gpus(1)
    write_extension(project, "kernels")
    project.matrix(f"{CELL}\nbefore = '{KEEP_LIBRARY}'")
    project.cli("run", "--runtime", "venv", exits=3)
    assert [*project.verdicts.values()] == [("not-run", "gpu-unusable")]  # The H100 is only simulated.
    assert list_architectures(project, "kernels") == {"sm_90"}


def test_a_package_from_source_is_compiled_for_every_gpu_that_torch_supports(project, tmp_path):
    package = Project(tmp_path / "package")
    write_extension(package, "dependency")
    source = f"git+file://{package.root}@{package.commit()}"
    project.write("test_import.py", IMPORT.replace("NAME", "dependency"))
    settings = f'gpus = 0\npackages.dependency = {{ version = "{source}", build-isolation = false }}'
    project.matrix(CELL.replace('project = "."', settings))
    project.cli("run", "--runtime", "venv")
    assert list_architectures(project, "dependency") >= {"sm_75", "sm_90", "sm_120"}
