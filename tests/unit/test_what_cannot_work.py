"""Combinations that were never published, and hosts that cannot run a cell."""

import itertools
import json

import pytest

from dlc_matrix.catalog.hardware import explain_unsupported_gpu, find_compute_capability
from support.matrices import expanded

TORCH_1_7 = "huggingface-pytorch-training:1.7.1-transformers4.6.1-gpu-py36-cu110-ubuntu18.04"
RECENT = ["2.6.0", "2.7.1", "2.8.0", "2.9.1", "2.10.0"]
PYTHONS = ["3.10", "3.11", "3.12", "3.13"]


def product(**axes):
    return expanded("[[matrix]]\n" + "".join(f"{axis} = {json.dumps(values)}\n" for axis, values in axes.items()))


def dropped(plan, *axes):
    return {tuple(entry.cell.axes[axis] for axis in axes) for entry in plan.dropped}


def test_the_combinations_that_mmcv_excludes_are_dropped():
    plan = product(python="3.7", torch=["1.8.1", "1.9.1", "1.10.1", "1.11.0", "1.12.0", "1.13.0", "2.0.0", "2.1.0"])
    assert dropped(plan, "torch") == {("2.0.0",), ("2.1.0",)}
    assert 'matrix.toml:3: torch: "2.0.0" is in no cell' in plan.warnings[0]
    assert len(plan.warnings) == 2


def test_the_combinations_that_mamba_and_flash_attention_exclude_are_dropped():
    plan = product(python=PYTHONS, torch=RECENT, cuda=["11.8.0", "12.9.1", "13.0.1"])
    by_hand = {*itertools.product(RECENT[2:], ["11.8.0"]), *itertools.product(RECENT[:3], ["13.0.1"])}
    # They compile with nvcc 12.9 against a wheel for an older CUDA, which here is `base`.
    assert dropped(plan, "torch", "cuda") == by_hand | {("2.6.0", "12.9.1"), ("2.7.1", "12.9.1")}


def test_the_combinations_that_pytorch_scatter_excludes_are_dropped():
    plan = product(python=["3.9", *PYTHONS], torch="2.8.0", cuda=["cpu", "cu118", "cu124", "cu126", "cu128", "cu129"])
    assert dropped(plan, "cuda") == {("11.8",), ("12.4",)}
    stale = product(torch=["2.6.0", "2.7.0"], cuda=["cu124", "cu128"])
    assert dropped(stale, "torch", "cuda") == {("2.6.0", "12.8"), ("2.7.0", "12.4")}


@pytest.mark.parametrize(
    ("axes", "reason"),
    [
        ({"torch": "2.1.0", "python": ["3.11", "3.12"]}, "the nearest is Python 3.11"),
        ({"tensorflow": "2.4.1", "python": ["3.8", "3.9"]}, "the nearest is Python 3.8"),
        ({"torch": "2.8.0", "cuda": ["12.8", "13.0"]}, "the nearest is CUDA 12.9"),
        ({"python": "3.6", "transformers": ["4.6.1", "4.36"]}, "the nearest is transformers 4.18.0"),
        ({"torch": "1.13.1", "transformers": ["4.36.0", "5.0"]}, "needs torch>="),
        ({"tensorflow": "2.19.0", "transformers": ["4.57.6", "5.0.0"]}, "no support for tensorflow"),
        ({"torch": "2.8.0", "os": ["ubuntu18.04", "ubuntu22.04"]}, "needs glibc 2.28"),
    ],
)
def test_a_dropped_combination_suggests_the_nearest_valid_one(axes, reason):
    plan = product(**axes)
    assert len(plan.cells) == 1
    assert reason in plan.dropped[0].reason


def test_versions_newer_than_the_catalogue_are_never_dropped():
    plan = product(torch=["9.0.0", "2.8.9", "latest"], python="3.19", cuda="19.0", transformers=["99.0.0", "latest"])
    assert (len(plan.cells), plan.dropped) == (6, ())


def verdict(project, table, **env):
    project.matrix(f"[[matrix]]\n{table}")
    project.cli("run", exits=3, **env)
    [cell] = project.results.values()
    assert cell["status"] == "not-run"
    return cell["reason"]


def test_a_wheel_without_kernels_for_the_gpu_is_rejected_before_building(project, gpus):
    gpus(1)
    reason = verdict(project, f'dlc = "{TORCH_1_7}"\nsubstitutes = true\nwithout-gpu = "cpu"')
    assert reason["code"] == "gpu-unsupported"
    assert "torch 1.7.1 wheel for CUDA 11.0 has no code for the NVIDIA H100" in reason["message"]
    assert not (project.root / "matrix.lock").exists()


def test_an_old_driver_stops_the_cell_unless_the_check_is_disabled(project, gpus):
    gpus(1, driver_version="545.23.08")
    table = 'torch = "2.13.0"\ncuda = "13.0"'
    assert "needs NVIDIA driver 580" in verdict(project, table)["message"]
    # The next check is the engine's, and there is none here.
    assert verdict(project, table, NVIDIA_DISABLE_REQUIRE="1")["code"] == "no-engine"
    assert verdict(project, 'torch = "2.8.0"\ncuda = "12.8"')["code"] == "no-engine"


def test_the_gpu_name_gives_the_capability_if_the_driver_does_not(project, gpus):
    gpus(1, old=True, name="Tesla V100-SXM2-16GB")
    assert "compute capability 7.0" in verdict(project, 'torch = "2.9.0"\ncuda = "13.0"')["message"]
    assert (find_compute_capability("NVIDIA A10G"), find_compute_capability("NVIDIA A100-SXM4-40GB")) == ("8.6", "8.0")


@pytest.mark.parametrize(
    ("torch", "cuda", "capability", "runs"),
    [("1.7.1", "11.0", "8.6", True), ("1.7.1", "10.2", "8.0", False), ("9.0.0", "19.0", "3.7", True)],
)
def test_kernels_run_on_later_minor_capabilities_and_unknown_builds_are_accepted(torch, cuda, capability, runs):
    assert (explain_unsupported_gpu(torch, cuda, "card", capability) is None) == runs
