from types import SimpleNamespace

import pytest
from docker.errors import NotFound

from dlc_matrix.engines.docker import DockerEngine
from dlc_matrix.errors import HostError
from dlc_matrix.runtimes.gpu_probe import _choose_probe_image
from dlc_matrix.scheduling import gpus as discovery
from dlc_matrix.scheduling.leases import decide_gpu_count
from dlc_matrix.util.concurrency import Cancellation
from support.matrices import only_cell


@pytest.fixture(autouse=True)
def bus(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "PCI_DEVICES", tmp_path / "pci")
    return tmp_path / "pci"


@pytest.mark.parametrize(
    ("visible", "indexes"), [(None, "012"), ("2, 0", "20"), ("GPU-1111", "1"), ("", ""), ("-1", "")]
)
def test_discovery_keeps_within_cuda_visible_devices(gpus, monkeypatch, visible, indexes):
    uuids = gpus(3)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.uuid for gpu in discovery.discover_gpus()] == [uuids[int(n)] for n in indexes]


def test_an_unknown_device_in_cuda_visible_devices_is_not_ignored(gpus, monkeypatch):
    gpus(1)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    with pytest.raises(HostError, match='"3" in CUDA_VISIBLE_DEVICES'):
        discovery.discover_gpus()


def test_an_old_driver_lists_gpus_without_their_capability(gpus):
    gpus(1, old=True)
    assert [(gpu.driver, gpu.capability) for gpu in discovery.discover_gpus()] == [("580.65.06", None)]


def test_a_gpu_that_the_driver_does_not_show_is_unusable_not_absent(gpus, bus):
    gpus(failure=(6, "No devices were found"))
    assert discovery.discover_gpus() == ()
    (bus / "0000:01:00.0").mkdir(parents=True)
    (bus / "0000:01:00.0/vendor").write_text("0x10de\n")
    (bus / "0000:01:00.0/class").write_text("0x030200\n")
    with pytest.raises(HostError, match="install NVIDIA's driver"):
        discovery.discover_gpus()


@pytest.mark.parametrize(
    ("wanted", "available", "got", "deviations"),
    [
        ("2", 4, 2, []),
        ("2", 1, 1, ["gpus: wanted 2, got 1"]),
        ("all", 4, 4, []),
        ("all", 0, 0, ["gpus: wanted all, got 0"]),
    ],
)
def test_a_cell_with_optional_gpus_takes_those_that_are_available(wanted, available, got, deviations):
    count, found = decide_gpu_count(only_cell(f'gpus = "{wanted}"\nwithout-gpu = "cpu"'), available)
    assert (count, list(map(str, found))) == (got, deviations)


@pytest.mark.parametrize("runtimes", [["runc"], ["runc", "nvidia"]])
def test_a_probe_without_an_image_is_an_error_only_if_the_engine_supports_gpus(runtimes):
    def pull(*_, **__):
        return [{"error": "no such host"}]

    def inspect_image(name):
        raise NotFound(name)

    api = SimpleNamespace(base_url="https://remote", images=lambda *_: [], inspect_image=inspect_image, pull=pull)
    system = {
        "ServerVersion": "28",
        "Architecture": "x86_64",
        "DockerRootDir": "/",
        "Runtimes": dict.fromkeys(runtimes),
    }
    engine = DockerEngine(api, system)
    with pytest.raises(HostError if "nvidia" in runtimes else FileNotFoundError):
        _choose_probe_image(engine, Cancellation())
