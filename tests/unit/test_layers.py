from dataclasses import replace

import pytest

from dlc_matrix.images.layers import plan_layers
from dlc_matrix.images.venvs import group_layers
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import SOURCE, LockedCell, Pin, Target
from support.matrices import only_cell

TORCH = {"torch": "2.8.0", "triton": "3.4.0", "nvidia-cublas-cu12": "12.8.4", "transformers": "4.57.6", "pytest": "9"}


def locked(text, versions=TORCH, cuda="12.8", os="ubuntu22.04", label="py3-none-any"):
    pins = tuple(Pin(name, version, None, {label: "0" * 64}) for name, version in versions.items())
    return LockedCell(only_cell(text), Target("x86_64", "2.35", "3.12.4"), os, cuda, pins)


def tags(cell):
    found, parent = {}, "base"
    for layer in plan_layers(cell):
        parent = found[layer.kind] = layer.compute_tag(parent)
    return found


@pytest.mark.parametrize(
    ("text", "versions", "rebuilt"),
    [
        ('tests = "x"\nenv = { A = "1" }\ngpus = 2\nname = "other"', {}, []),
        ("", {"transformers": "5.0.0"}, ["packages"]),
        ("", {"torch": "2.8.1"}, ["framework", "common", "packages"]),
        ("", {"pytest": "10"}, ["common", "packages"]),
        ("", {"nvidia-ml-py": "13"}, ["packages"]),
        ('apt = "git"', {}, ["apt", "packages"]),
        ('setup = "true"', {}, ["setup"]),
    ],
)
def test_a_change_rebuilds_only_its_own_layer_and_those_above(text, versions, rebuilt):
    before = tags(locked('torch = "2.8"'))
    after = tags(locked(f'torch = "2.8"\n{text}', TORCH | versions))
    assert list(before) == ["tools", "python", "nvidia", "framework", "common", "packages"]
    assert [kind for kind, tag in after.items() if before.get(kind) != tag] == rebuilt


def test_a_plain_cell_gets_a_compiler_only_for_a_package_without_a_wheel():
    assert list(tags(locked("", {"six": "1"}))) == ["python", "packages"]
    assert list(tags(locked("", {"six": "1"}, label=SOURCE))) == ["tools", "python", "packages"]


@pytest.mark.parametrize(
    ("changed", "change", "groups"),
    [
        ("torch", {}, [["nvidia", "framework", "common", "packages"]]),
        ("transformers", {"files": {SOURCE: "0" * 64}}, [["nvidia"], ["framework"], ["common"], ["packages"]]),
        ("torch", {"index": "cu126"}, [["nvidia", "packages"], ["framework"], ["common", "packages"]]),
    ],
)
def test_a_virtual_environment_installs_the_wheels_of_one_index_together(changed, change, groups):
    cell = locked('torch = "2.8"')
    cell = replace(cell, pins=tuple(replace(pin, **change) if pin.name == changed else pin for pin in cell.pins))
    layers = [layer for layer in plan_layers(cell) if layer.dockerfile == "packages"]
    assert [[layer.kind for layer in group] for group in group_layers(layers, cell)] == groups


@pytest.mark.parametrize(
    ("cell", "base"),
    [
        (locked('torch = "2.8"'), "nvidia/cuda:12.8.1-base-ubuntu22.04"),
        (locked('torch = "2.8"\ncuda = "12.8.0"'), "nvidia/cuda:12.8.0-base-ubuntu22.04"),
        (locked('torch = "2.8"', TORCH | {"deepspeed": "0.18"}), "nvidia/cuda:12.8.1-devel-ubuntu22.04"),
        (locked('torch = "2.8"\ncuda = "cpu"'), "ubuntu:22.04"),
        (locked('torch = "1.7"', cuda="10.2"), "ubuntu:22.04"),
        (locked('tensorflow = "2.4"', {}, "11.0", "ubuntu20.04"), "nvidia/cuda:11.0.3-cudnn8-runtime-ubuntu20.04"),
        (locked('cuda = "14.1"\ntoolkit = "devel"', {}), "nvidia/cuda:14.1.0-devel-ubuntu22.04"),
        (locked('torch = "2.8"\nbase = "mine:1"'), "mine:1"),
    ],
)
def test_the_base_follows_from_cuda_and_os(cell, base):
    assert choose_base(cell) == base
