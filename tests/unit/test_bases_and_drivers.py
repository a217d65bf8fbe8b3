"""Which base image a cell gets, and which drivers and GPUs can run it."""

import contextlib
import itertools

import pytest

from dlc_matrix.catalog.frameworks import GLIBC, load_releases
from dlc_matrix.catalog.tables import read_table
from dlc_matrix.errors import BuildError, HostError
from dlc_matrix.images.image import describe_built_image
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import LockedCell, Pin, Target
from dlc_matrix.matrix.cell import choose_os
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.suitability import filter_by_image_requirement, find_suitable_gpus
from support.matrices import expanded, only_cell

H100, V100, K80 = ("NVIDIA H100 80GB HBM3", "9.0"), ("Tesla V100-SXM2-16GB", "7.0"), ("Tesla K80", "3.7")
A100, RTX_4090 = ("NVIDIA A100-SXM4-40GB", "8.0"), ("NVIDIA GeForce RTX 4090", "8.9")


def lock(cell):
    spec = cell.packages[cell.framework]
    version = spec.exact or f"{spec.minor}.0"
    cuda = cell.cuda or load_releases(cell.framework)[spec.minor].default_cuda
    pins = (Pin(cell.framework, version, files={"py3-none-any": "0" * 64}),)
    return LockedCell(cell, Target("x86_64", "2.35", "3.11.9"), choose_os(cell, version), cuda, pins)


def gpu(model, driver="580.65.06"):
    return Gpu("0", f"GPU-{model[0]}", model[0], driver, model[1])


@pytest.mark.parametrize(
    ("axes", "base"),
    [
        ('tensorflow = "2.10"', "11.2.2-cudnn8-runtime-ubuntu20.04"),
        ('tensorflow = "2.11"', "11.2.2-cudnn8-devel-ubuntu20.04"),
        ('tensorflow = "2.15"', "12.2.2-cudnn8-devel-ubuntu22.04"),
        ('tensorflow = "2.16"', "12.2.2-cudnn8-devel-ubuntu22.04"),
        ('tensorflow = "2.17"\ntoolkit = "runtime"', "12.2.2-cudnn8-runtime-ubuntu22.04"),
        ('tensorflow = "2.18"', "12.6.3-cudnn-devel-ubuntu22.04"),
        ('tensorflow = "2.19"\nos = "ubuntu24.04"', "12.6.3-cudnn-devel-ubuntu24.04"),
        ('tensorflow = "2.22"', "12.9.1-cudnn-devel-ubuntu22.04"),
        ('dlc = "pytorch:2.11.0-cu130-amzn2023"', "13.0.3-devel-amzn2023"),
    ],
)
def test_the_base_has_the_cudnn_and_the_tools_that_the_framework_needs(axes, base):
    assert choose_base(lock(only_cell(axes))) == f"nvidia/cuda:{base}"


def test_a_base_of_another_cuda_version_is_noted():
    locked = lock(only_cell('tensorflow = "2.16"'))
    [note] = describe_built_image(locked, choose_base(locked), "", ()).locked.notes
    assert "images of CUDA 12.3 lack the cuDNN 8.9 that tensorflow needs" in note


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
@pytest.mark.parametrize("toolkit", ["", 'toolkit = "devel"'])
def test_every_planned_cell_gets_a_published_base(framework, toolkit):
    published = set()
    for row in read_table("cuda_images"):
        for flavor, os in itertools.product(("base", "runtime", "devel"), GLIBC):
            if os in row["os"].split() or (os == "amzn2023" and row["source"] == "cog"):
                published.add(f"nvidia/cuda:{row['cuda']}-{flavor}-{os}")
            if flavor != "base" and os in row["cudnn_os"].split():
                published.add(f"nvidia/cuda:{row['cuda']}-{row['cudnn_token']}-{flavor}-{os}")
    plan = expanded(f"[[matrix]]\n{framework} = {list(load_releases(framework))}\nos = {list(GLIBC)}\n{toolkit}")
    bases = set()
    for cell in plan.cells:
        with contextlib.suppress(BuildError):  # NVIDIA has no image for it
            bases.add(choose_base(lock(cell)))
    assert len(bases & published) > 5
    assert {base for base in bases - published if framework == "tensorflow" or toolkit or "nvidia" in base} == set()


@pytest.mark.parametrize(
    ("axes", "reason"),
    [
        ('tensorflow = ["2.3", "2.4"]', "NVIDIA has no image of CUDA 10.1"),
        ('tensorflow = "2.19"\nos = ["ubuntu22.04", "debian12"]', "no CUDA 12.5 image for debian12"),
        ('torch = ["1.12.1", "1.13.1"]\ntoolkit = "devel"', "NVIDIA has no image of CUDA 10.2"),
    ],
)
def test_a_cell_whose_base_does_not_exist_is_planned_for_other_runtimes_but_not_built(axes, reason):
    plan = expanded(f"[[matrix]]\n{axes}")
    refusals = []
    for cell in plan.cells:
        try:
            choose_base(lock(cell))
        except BuildError as error:
            refusals.append(str(error))
    assert (len(plan.cells), len(refusals)) == (2, 1)
    assert reason in refusals[0]


def test_a_cell_whose_toolkit_has_no_image_is_dropped():
    plan = expanded('[[matrix]]\ntensorflow = "2.16"\ntoolkit-cuda = ["12.2", "12.4"]')
    assert (len(plan.cells), len(plan.dropped)) == (1, 1)
    assert "with cuDNN 8.9 or a later 8.x" in plan.dropped[0].reason


def test_a_cell_that_can_run_without_cuda_is_kept_but_never_gets_an_invented_base():
    with pytest.raises(BuildError, match=r"no image of CUDA 10\.1 .* set `base`"):
        choose_base(lock(only_cell('tensorflow = "2.3"\nwithout-gpu = "cpu"')))
    locked = lock(only_cell('tensorflow = "2.3"\nsubstitutes = true'))
    [deviation] = describe_built_image(locked, choose_base(locked), "", ()).deviations
    assert str(deviation) == "base: wanted CUDA 10.1 on ubuntu22.04, got ubuntu:22.04"


def starts_in_container(axes, card):
    cell = only_cell(axes)
    answers = []
    for locked in (None, lock(cell)):
        try:
            usable = find_suitable_gpus(cell, locked, [card], 1, in_container=True)
            answers.append(filter_by_image_requirement(cell, locked, usable, 1) == (card,))
        except HostError as error:
            assert error.code == "driver-too-old"  # noqa: PT017, as both outcomes are returned
            answers.append(False)
    assert answers[0] == answers[1], "the answer before locking must be the final one"
    return answers[1]


@pytest.mark.parametrize(
    ("axes", "model", "driver", "starts"),
    [
        ('torch = "2.8.0"', RTX_4090, "570.26", True),
        ('torch = "2.8.0"', RTX_4090, "550.54.15", False),
        ('torch = "2.8.0"', H100, "550.54.15", True),
        ('torch = "2.8.0"', H100, "555.42.02", False),
        ('torch = "2.6.0"', RTX_4090, "535.104.05", True),
        ('torch = "2.6.0"', H100, "545.23.08", False),
        # The image lists this branch, but its forward-compatibility libraries do not work on GeForce.
        ('torch = "2.6.0"', RTX_4090, "470.82.01", False),
        ('torch = "2.13.0"', H100, "535.104.05", True),
        ('torch = "2.13.0"', H100, "560.35.03", False),
        ('torch = "2.13.0"\nbase = "ubuntu:22.04"', H100, "535.104.05", False),
        ('torch = "2.8.0"\nbase = "ubuntu:22.04"', RTX_4090, "550.54.15", True),
        ('torch = "2.8.0"\nbase = "mirror.example/nvidia/cuda:12.8.1-devel-ubuntu22.04"', RTX_4090, "550.54.15", False),
        ('torch = "2.8.0"\nenv = { NVIDIA_DISABLE_REQUIRE = "1" }', RTX_4090, "550.54.15", True),
        ('tensorflow = "2.18.0"', RTX_4090, "555.42.02", False),
    ],
)
def test_the_driver_rule_is_that_of_the_base_image(axes, model, driver, starts):
    assert starts_in_container(axes, gpu(model, driver)) == starts


def test_outside_a_container_only_the_major_version_counts():
    assert find_suitable_gpus(only_cell('torch = "2.8.0"'), None, [gpu(RTX_4090, "550.54.15")], 1)
    with pytest.raises(HostError, match="needs NVIDIA driver 580"):
        find_suitable_gpus(only_cell('torch = "2.13.0"'), None, [gpu(H100, "535.104.05")], 1)


def test_a_cell_gets_only_the_gpus_that_its_image_accepts():
    cell, cards = only_cell('torch = "2.8.0"'), [gpu(RTX_4090, "550.54.15"), gpu(H100, "550.54.15")]
    assert filter_by_image_requirement(cell, None, cards, 1) == (cards[1],)
    with pytest.raises(HostError, match=r'driver 570 or later on the NVIDIA GeForce .* set base = "ubuntu:22\.04"'):
        filter_by_image_requirement(cell, None, cards, 2)


@pytest.mark.parametrize(
    ("axes", "model", "message"),
    [
        ('torch = "2.13.0"\ncuda = "13.0"', V100, "it has sm_75 to sm_120.*or torch 2.13 for CUDA 12.6"),
        ('torch = "2.13.0"\ncuda = "13.2"', V100, "it has sm_75 to sm_120"),
        ('torch = "2.7.1"\ncuda = "12.8"', V100, "it has sm_75 to sm_120"),
        ('torch = "2.99.0"\ncuda = "13.0"', V100, "CUDA 13.0 has no support for the Tesla V100"),
        ('tensorflow = "2.15.0"', K80, "it has sm_50 to sm_80.*or tensorflow 2.14"),
    ],
)
def test_a_gpu_that_is_older_than_the_wheel_is_refused(axes, model, message):
    with pytest.raises(HostError, match=message):
        find_suitable_gpus(only_cell(axes), None, [gpu(model)], 1)


def test_a_gpu_with_compiled_code_is_preferred_to_one_with_only_ptx():
    cell, cards = only_cell('tensorflow = "2.4.1"'), (gpu(H100), gpu(A100))
    assert find_suitable_gpus(cell, None, cards, 1) == cards[1:]
    assert find_suitable_gpus(cell, None, cards, 2) == cards


@pytest.mark.parametrize(("version", "warns"), [("2.15.0", True), ("2.16.1", False)])
@pytest.mark.usefixtures("memory")
def test_the_report_warns_if_tensorflow_has_only_ptx_for_the_gpu(project, gpus, index, version, warns):
    gpus(1)
    index.add("tensorflow", version)
    project.matrix(f'[[matrix]]\ntensorflow = "{version}"\npython = "3.11.9"')
    errors = project.cli("run", "--runtime", "memory").stderr
    [result] = project.results.values()
    warning = "has no compiled code for the NVIDIA H100"
    assert (warning in errors, warning in str(result.get("notes"))) == (warns, warns)
