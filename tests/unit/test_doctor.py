"""The `doctor` command."""

import json

import pytest

from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.workflows.doctor import starting_images
from dlc_matrix.workflows.project import Project
from support.index import closed_port


@pytest.mark.usefixtures("only_this_index")
def test_doctor_gives_a_fix_for_each_fault(project, gpus, index):
    gpus(2, driver_version="535.104.05")
    dead = f"http://127.0.0.1:{closed_port()}"
    project.matrix(f'[defaults]\nindexes = {{ pytorch = "{dead}", conda-forge = "{index.root}/conda" }}\n[[matrix]]')
    checks = {found["check"]: found for found in json.loads(project.cli("doctor", "--json", exits=3).stdout)["checks"]}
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
def test_what_the_matrix_can_do_without_is_a_fault_only_when_strict(project, index):
    indexes = f'indexes = {{ pytorch = "{index.root}/whl", conda-forge = "{index.root}/conda" }}'
    project.matrix(f'[defaults]\n{indexes}\n[[matrix]]\ngpus = 1\nwithout-gpu = "cpu"\nsubstitutes = true')
    for flags, level in (([], "warning"), (["--strict"], "fault")):
        checks = json.loads(project.cli("doctor", "--json", *flags, exits=3).stdout)["checks"]
        assert [found["level"] for found in checks if found["check"] in ("engine", "gpus")] == [level, level]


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
def test_doctor_knows_what_cells_start_from_before_they_are_locked(project, table, images):
    project.matrix(f"[[matrix]]\n{table}")
    assert starting_images(Project(project.root / "matrix.toml", Cancellation())) == images
