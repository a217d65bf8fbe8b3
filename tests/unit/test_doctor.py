"""The `doctor` command."""

import json

import pytest

from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.host_needs import list_base_images
from dlc_matrix.workflows.project import Project
from support.index import closed_port


def doctor(project, *flags, exits=0):
    checks = json.loads(project.cli("doctor", "--json", *flags, exits=exits).stdout)["checks"]
    return {found["check"]: found for found in checks}


def complaints(checks):
    """Leaves out the disk, whose free space the tests do not control."""
    return {name for name, found in checks.items() if found["level"] in ("warning", "fault")} - {"disk"}


@pytest.mark.usefixtures("only_this_index")
def test_doctor_gives_a_fix_for_each_error(project, gpus, index):
    gpus(2, driver_version="535.104.05")
    dead = f"http://127.0.0.1:{closed_port()}"
    project.matrix(f'[defaults]\nindexes = {{ pytorch = "{dead}", conda-forge = "{index.root}/conda" }}\n[[matrix]]')
    checks = doctor(project, "--strict", exits=3)
    levels = {name: found["level"] for name, found in checks.items() if name not in ("disk", "builder")}
    assert levels == {
        "engine": "fault",
        "toolkit": "unchecked",
        "driver": "warning",
        "gpus": "ok",
        "index": "ok",
        "pytorch-index": "warning",
        "conda-forge": "fault",
        "registry": "unchecked",
    }
    assert all("; " in found["message"] for found in checks.values() if found["level"] in ("fault", "warning"))
    assert "cannot run CUDA 13" in checks["driver"]["message"]


@pytest.mark.usefixtures("only_this_index")
def test_a_missing_optional_requirement_is_an_error_only_with_strict(project, index):
    indexes = f'indexes = {{ pytorch = "{index.root}/whl", conda-forge = "{index.root}/conda" }}'
    project.matrix(f'[defaults]\n{indexes}\n[[matrix]]\ngpus = 1\nwithout-gpu = "cpu"\nsubstitutes = true')
    for flags, level in (([], "warning"), (["--strict"], "fault")):
        checks = json.loads(project.cli("doctor", "--json", *flags, exits=3).stdout)["checks"]
        assert [found["level"] for found in checks if found["check"] in ("engine", "gpus")] == [level, level]


@pytest.mark.usefixtures("only_this_index")
@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("", set()),
        ('torch = "2.8.0"\ncuda = "12.8"\ngpus = 1', set()),
        ('torch = "2.8.0"\ncuda = "cpu"', {"pytorch-index"}),
        ('torch = "2.9.0"\ncuda = "13.0"\ngpus = 1', {"pytorch-index", "driver"}),
        ('torch = "2.9.0"\ncuda = "13.0"\ngpus = 0', {"pytorch-index"}),
    ],
)
def test_doctor_complains_only_about_what_the_cells_need(project, gpus, index, table, expected):
    gpus(1, driver_version="535.104.05")
    indexes = f'indexes = {{ pytorch = "http://127.0.0.1:{closed_port()}", conda-forge = "{index.root}/conda" }}'
    project.matrix(f"[defaults]\n{indexes}\n[[matrix]]\n{table}")
    assert complaints(doctor(project, "--runtime", "venv", exits=3)) == {"conda-forge", *expected}


@pytest.mark.usefixtures("only_this_index")
@pytest.mark.parametrize(
    ("model", "runtime", "complaint"),
    [
        ("NVIDIA GeForce RTX 4090", "docker", "driver 570 or later"),
        ("NVIDIA GeForce RTX 4090", "venv", None),
        ("NVIDIA H100 80GB HBM3", "docker", None),
    ],
)
def test_doctor_applies_the_driver_rule_of_the_base_image(project, gpus, index, model, runtime, complaint):
    gpus(1, name=model, driver_version="550.54.15")
    indexes = f'indexes = {{ pytorch = "{index.root}/whl", conda-forge = "{index.root}/conda" }}'
    project.matrix(f'[defaults]\n{indexes}\n[[matrix]]\ntorch = "2.8.0"\ngpus = 1')
    found = doctor(project, "--runtime", runtime, exits=3)["driver"]
    assert found["level"] == ("warning" if complaint else "ok")
    assert (complaint or "550.54.15") in found["message"]


@pytest.mark.usefixtures("only_this_index")
def test_a_matrix_without_gpus_needs_no_gpu_and_the_host_runtime_needs_no_index(project, index):
    project.matrix(f'[defaults]\nindexes = {{ conda-forge = "{index.root}/conda" }}\n[[matrix]]')
    checks = doctor(project, exits=3)
    assert complaints(checks) == {"engine", "conda-forge"}
    assert checks["gpus"]["message"] == "not needed, as no cell asks for a GPU"
    index.requests.clear()
    assert complaints(doctor(project, "--runtime", "host")) == set()
    assert not index.requests


@pytest.mark.parametrize(
    ("table", "images"),
    [
        ('transformers = ["4.44.2", "latest"]', ["ubuntu:22.04"]),
        ('os = "debian12"', ["debian:12-slim"]),
        ('torch = "2.8.0"', ["nvidia/cuda:12.8.1-base-ubuntu22.04"]),
        ('base = "mine:1"\n[[matrix]]\nname = "b"\nimage = "theirs:2"', ["mine:1", "theirs:2"]),
        ('name = "a"\ndefault = false\nbase = "mine:1"', []),
        ('torch = { range = ">=2.7", pick = "minors" }', ["nvidia/cuda:12.8.1-base-ubuntu22.04"]),
    ],
)
def test_doctor_finds_the_base_images_of_unlocked_cells(project, table, images):
    project.matrix(f"[[matrix]]\n{table}")
    assert list_base_images(Project(project.root / "matrix.toml", Cancellation())) == images
