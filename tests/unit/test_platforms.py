"""The `platform` and `toolkit-cuda` axes."""

import json
import os
import platform
import tomllib

import pytest

from dlc_matrix.errors import HostError, MatrixError
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import LockedCell, Pin, Target
from dlc_matrix.locking.request import detect_cuda
from dlc_matrix.matrix.cell import choose_os
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.venv import VenvRuntime
from dlc_matrix.scheduling.gpus import discover_gpus
from dlc_matrix.scheduling.suitability import find_suitable_gpus
from dlc_matrix.util.concurrency import Cancellation
from support.matrices import cells, expanded, only_cell

BOTH = '[[matrix]]\nplatform = ["x86_64", "arm64"]\n'


def test_a_list_of_platforms_is_an_axis_and_one_value_is_not():
    assert [(cell.id, cell.settings.platform, cell.axes) for cell in cells(BOTH)] == [
        ("x86_64", "x86_64", {"platform": "x86_64"}),
        ("aarch64", "aarch64", {"platform": "aarch64"}),
    ]
    [cell] = cells('[defaults]\nplatform = ["x86_64", "aarch64"]\n[[matrix]]\nplatform = "aarch64"')
    assert (cell.id, cell.settings.platform, cell.axes) == ("default", "aarch64", {})


def test_entries_and_overrides_may_set_one_platform():
    found = cells('[[matrix]]\nplatform = "x86_64"\none-of = [{}, { platform = "aarch64" }]')
    assert [cell.id for cell in found] == ["x86_64", "aarch64"]
    [cell] = cells('[[matrix]]\nname = "a"\n[[override]]\nwhen = { name = "a" }\nplatform = "aarch64"')
    assert (cell.id, cell.settings.platform, cell.axes) == ("a", "aarch64", {})


def test_conditions_see_the_platform():
    text = BOTH + 'python = ["3.11", "3.12"]\nexclude = [{ platform = "arm64", python = "3.11" }]'
    assert [cell.id for cell in cells(text)] == ["py3.11-x86_64", "py3.12-x86_64", "py3.12-aarch64"]
    [cell] = cells(f'[[matrix]]\n[[override]]\nwhen = {{ platform = "{platform.machine()}" }}\nretries = 1')
    assert cell.settings.retries == 1


@pytest.mark.parametrize(
    ("axes", "reason"),
    [
        ('torch = "1.13.1"\npython = "3.11"', "torch 1.13.1 for aarch64 has no wheel for Python 3.11"),
        ('torch = "1.7.1"', "torch 1.7.1 has no wheel for aarch64; the nearest is torch 1.8.1"),
        ('torch = "2.1.2"\ncuda = "12.1"', "torch 2.1.2 for aarch64 has no build for CUDA;"),
        ('torch = "2.7.1"\ncuda = "11.8"', "has no build for CUDA 11.8 (it has 12.8)"),
        ('torch = "2.8.0"\ngpus = 1', "PyPI's aarch64 wheel of torch 2.8.0 is a CPU build"),
        ('torch = "2.6.0"\nos = "ubuntu18.04"\ncuda = "cpu"', "needs glibc 2.28"),
        ('tensorflow = "2.9.3"', "has no wheel for aarch64"),
        ('tensorflow = "latest"\ncuda = "12.5"', "tensorflow for aarch64 has no build for CUDA"),
        ('dlc = "pytorch-training:2.7.1-gpu-py312-cu128-ubuntu22.04-ec2"', "is an image for x86_64"),
    ],
)
def test_what_was_published_only_for_x86_is_dropped_on_arm(axes, reason):
    expansion = expanded(BOTH + axes)
    assert [cell.settings.platform for cell in expansion.cells] == ["x86_64"]
    assert reason in expansion.dropped[0].reason


@pytest.mark.parametrize(
    ("axis", "pythons", "gpus"),
    [
        ('torch = "1.13.1"', ["3.11", "3.10"], ["1", "0"]),
        ('torch = "1.10.2"', ["3.9", "3.9"], ["1", "0"]),
        ('torch = "2.10"', ["3.12", "3.12"], ["1", "0"]),
        ('torch = "2.11"', ["3.12", "3.12"], ["1", "1"]),
        ('tensorflow = "latest"', ["3.12", "3.12"], ["1", "0"]),
    ],
)
def test_defaults_follow_the_platform(axis, pythons, gpus):
    found = cells(BOTH + axis)
    assert [cell.python for cell in found] == pythons
    assert [cell.gpus for cell in found] == gpus


def test_tensorflow_for_arm_is_a_cpu_build():
    _, arm = cells(BOTH + 'tensorflow = "2.19.0"')
    assert detect_cuda(arm, (Pin("tensorflow", "2.19.0"),), "aarch64") == "cpu"


def test_arm_cells_get_arm_runners(project):
    project.matrix(BOTH + "gpus = [0, 1]")
    jobs = json.loads(project.cli("plan", "--github").stdout)["include"]
    assert {job["name"]: job["runs-on"] for job in jobs} == {
        "x86_64-gpus0": ["ubuntu-latest"],
        "x86_64-gpus1": ["self-hosted", "linux", "gpu"],
        "aarch64-gpus0": ["ubuntu-24.04-arm"],
        "aarch64-gpus1": ["self-hosted", "linux", "ARM64", "gpu"],
    }


@pytest.mark.usefixtures("only_this_index")
def test_the_lock_keeps_both_platforms(project, index):
    index.add("native", "1.0", tag="py3-none-manylinux2014_aarch64")
    index.add("native", "1.0", "2.0", tag="py3-none-manylinux2014_x86_64")
    project.matrix(BOTH + 'python = "3.12.1"\npackages = { native = "latest" }')
    project.cli("lock")
    first = project.lock_text
    assert [one["platform"] for one in tomllib.loads(first)["resolutions"]] == ["aarch64", "x86_64"]
    assert project.pins("py3.12.1-x86_64")["native"] == "2.0"
    assert project.pins("py3.12.1-aarch64")["native"] == "1.0"
    project.cli("lock", "*x86_64")
    assert project.lock_text == first


@pytest.mark.parametrize(
    ("axes", "base"),
    [
        ('torch = "2.0.1"\ntoolkit-cuda = "12.1.1"', "nvidia/cuda:12.1.1-devel-ubuntu22.04"),
        ('torch = "2.0.1"\ntoolkit-cuda = "11.3"', "nvidia/cuda:11.3.1-devel-ubuntu20.04"),
        ('torch = "2.0.1"\ntoolkit-cuda = "cu118"\ntoolkit = "runtime"', "nvidia/cuda:11.8.0-runtime-ubuntu22.04"),
        ('toolkit-cuda = "12.6"', "nvidia/cuda:12.6.3-devel-ubuntu22.04"),
    ],
)
def test_toolkit_cuda_chooses_the_base(axes, base):
    cell = only_cell(axes)
    locked = LockedCell(cell, Target("x86_64", "2.35", "3.11.9"), choose_os(cell, "2.0.1"), "11.7", ())
    assert choose_base(locked) == base


def test_toolkit_cuda_in_ids_conditions_and_dropped_cells():
    expansion = expanded("""
        [[matrix]]
        torch = "2.8.0"
        cuda = "12.6"
        os = "ubuntu24.04"
        toolkit-cuda = ["10.2", "11.8", "12.7", "12.8.1", "13.0"]
        exclude = [{ toolkit-cuda = ">=13" }]
    """)
    assert [cell.id for cell in expansion.cells] == ["torch2.8.0-cuda12.6-toolkit-cuda12.8.1-ubuntu24.04"]
    assert [entry.reason.partition(";")[0] for entry in expansion.dropped] == [
        "NVIDIA has no image of CUDA 10.2",
        "NVIDIA has no CUDA 11.8 image for ubuntu24.04",
        "NVIDIA has no image of CUDA 12.7",
    ]


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ('toolkit-cuda = "cpu"', "expected a CUDA version"),
        ('toolkit-cuda = "12.6"\nbase = "ubuntu:22.04"', "toolkit-cuda and base both choose the base image"),
        ('toolkit-cuda = "12.6"\nimage = "ubuntu:22.04"', "image already sets this"),
    ],
)
def test_toolkit_cuda_errors(axes, message):
    with pytest.raises(MatrixError, match=message):
        only_cell(axes)


def test_the_driver_must_run_the_toolkit(gpus):
    gpus(1, driver_version="535.104.05")
    cell = only_cell('torch = "2.8.0"\ntoolkit-cuda = "13.0"')
    with pytest.raises(HostError, match=r"CUDA 13\.0 needs NVIDIA driver .* choose an older toolkit-cuda"):
        find_suitable_gpus(cell, None, discover_gpus(None), 1)


def test_a_venv_deviates_unless_this_machine_has_that_nvcc(tmp_path, monkeypatch):
    nvcc = tmp_path / "nvcc"
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.6, V12.6.85'\n")
    nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    runtime = VenvRuntime(RunContext(tmp_path, lambda: None, Cancellation()))
    assert runtime.find_deviations(only_cell('toolkit-cuda = "12.6.3"')) == ()
    assert list(map(str, runtime.find_deviations(only_cell('toolkit-cuda = "12.8"')))) == [
        "toolkit-cuda: wanted 12.8, got 12.6"
    ]
