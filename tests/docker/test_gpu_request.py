"""Docker accepts a GPU request when it creates a container, even without a GPU, so these tests run anywhere."""

import shlex
import subprocess

import pytest

from dlc_matrix.runtimes.container import CellContainer
from dlc_matrix.runtimes.docker import created
from dlc_matrix.runtimes.payload import Variables

UUIDS = ("GPU-0000aaaa-bbbb-cccc-dddd-eeeeeeeeeeee", "GPU-1111aaaa-bbbb-cccc-dddd-eeeeeeeeeeee")


def host_config_by_cli(engine, *words):
    name = subprocess.run(["docker", "create", *words], capture_output=True, text=True, check=True).stdout.strip()
    try:
        return engine.api.inspect_container(name)["HostConfig"]
    finally:
        engine.api.remove_container(name)


def host_config_by_harness(engine, image, uuids):
    container = CellContainer(image, "python", uuids, Variables({}, ()), (), 2**30, None)
    with created(engine, container, "request") as name:
        return engine.api.inspect_container(name)["HostConfig"]


@pytest.mark.parametrize("uuids", [UUIDS[:1], UUIDS])
def test_the_request_equals_the_one_that_docker_create_makes(engine, base, uuids):
    expected = host_config_by_cli(engine, "--gpus", f'"device={",".join(uuids)}"', base)["DeviceRequests"]
    assert expected[0]["DeviceIDs"] == list(uuids)
    assert host_config_by_harness(engine, base, uuids)["DeviceRequests"] == expected


def test_a_cell_without_gpus_sends_no_request(engine, base):
    assert not host_config_by_harness(engine, base, ())["DeviceRequests"]


def test_the_printed_command_requests_the_same_gpus(engine, base, repo, gpus):
    uuids = gpus(3)
    repo.tables("[[matrix]]\ngpus = 2")
    words = shlex.split(repo.cli("command", "gpus2", CUDA_VISIBLE_DEVICES="2,0").stdout)
    expected = host_config_by_harness(engine, base, (uuids[2], uuids[0]))["DeviceRequests"]
    assert host_config_by_cli(engine, *words[2:])["DeviceRequests"] == expected


def test_a_cell_is_not_run_if_the_engine_cannot_provide_its_gpu_whatever_the_fallback(repo, gpus, containers):
    gpus(1)
    repo.tables('[[matrix]]\nname = "refused"\ngpus = 1\nwithout-gpu = "cpu"\nsubstitutes = true')
    assert "NVIDIA Container Toolkit" in repo.cli("run", exits=3).stdout
    assert repo.verdicts == {"refused-gpus1": ("not-run", "gpu-unusable")}
    assert containers("refused-gpus1") == []


def test_a_driver_that_the_base_image_rejects_stops_the_cell_before_it_is_built(project, gpus):
    gpus(1, name="NVIDIA GeForce RTX 4090", compute_cap="8.9", driver_version="550.54.15")
    project.matrix('[[matrix]]\ntorch = "2.8.0"\ncuda = "12.8"')
    assert "needs NVIDIA driver 570 or later" in project.cli("run", exits=3).stdout
    assert list(project.verdicts.values()) == [("not-run", "driver-too-old")]
    assert not (project.root / "matrix.lock").exists()
