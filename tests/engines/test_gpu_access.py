"""The engines have two stand-in GPUs. docker-overlay2 has a stand-in for NVIDIA's hook, and the others only CDI."""

import json
import subprocess

import pytest

from dlc_matrix.engines.model import ContainerRequest
from dlc_matrix.runtimes.container import CONTAINER_PATHS
from dlc_matrix.runtimes.gpu_probe import run_nvidia_smi
from dlc_matrix.runtimes.payload import CODE
from dlc_matrix.util.concurrency import Cancellation
from support.engine import TEST_ENGINE

UUIDS = ("GPU-0000aaaa-bbbb-cccc-dddd-eeeeeeeeeeee", "GPU-1111aaaa-bbbb-cccc-dddd-eeeeeeeeeeee")
USES_CDI = TEST_ENGINE != "docker-overlay2"
# A driver that finds the GPUs that either stand-in has announced.
DRIVER = """
#include <stdlib.h>
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) {
    const char *listed = getenv("NVIDIA_VISIBLE_DEVICES");
    *count = !!getenv("CDI_GPU_0") + !!getenv("CDI_GPU_1") + (listed && strstr(listed, "GPU-"));
    return 0;
}
"""


def list_gpus(variables):
    environment = dict(line.partition("=")[::2] for line in variables.splitlines())
    if USES_CDI:
        return tuple(uuid for number, uuid in enumerate(UUIDS) if f"CDI_GPU_{number}" in environment)
    listed = environment.get("NVIDIA_VISIBLE_DEVICES", "")
    return tuple(uuid for uuid in UUIDS if listed == "all" or uuid in listed)


def test_a_cell_gets_the_leased_gpu_and_no_other(repo, gpus):
    gpus(1, uuid=UUIDS[1])
    compile_driver = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", repo.root / "libcuda.so.1"]
    subprocess.run(compile_driver, input=DRIVER, text=True, check=True)
    variables = f'env = {{ LD_LIBRARY_PATH = "{CONTAINER_PATHS.top}/{CODE}" }}'
    repo.tables(f'[[matrix]]\nname = "a"\ngpus = 1\ncommand = "env"\ncopy = "*.so.1"\n{variables}')
    repo.cli("run")
    assert list_gpus(repo.log("a-gpus1")) == UUIDS[1:]


@pytest.mark.parametrize("uuids", [(), UUIDS[1:], UUIDS])
def test_the_printed_command_gets_the_requested_gpus(engine, base, uuids):
    command = engine.format_run_command(ContainerRequest(base, "env", gpus=uuids))
    assert list_gpus(subprocess.check_output(command, text=True)) == uuids


def test_the_probe_of_a_remote_engine_sees_every_gpu(engine, base):
    assert list_gpus(run_nvidia_smi(engine, Cancellation(), ["env"]).stdout) == UUIDS


@pytest.mark.skipif(not USES_CDI, reason="the stand-in for the hook accepts any GPU")
def test_a_gpu_that_the_cdi_specification_lacks_is_refused_with_the_fix(repo, gpus):
    gpus(1)
    repo.tables('[[matrix]]\nname = "a"\ngpus = 1\nwithout-gpu = "cpu"')
    assert "nvidia-ctk cdi generate" in repo.cli("run", exits=3).stdout
    assert repo.verdicts == {"a-gpus1": ("not-run", "gpu-unusable")}


def test_doctor_recognises_the_engine(repo, gpus):
    gpus(1, uuid=UUIDS[0])
    repo.tables("[[matrix]]\ngpus = 1")
    checks = {check["check"]: check for check in json.loads(repo.start("doctor", "--json").communicate()[0])["checks"]}
    name, store = {
        "docker-overlay2": ("Docker", "with overlay2"),
        "docker-containerd": ("Docker", "with the containerd image store"),
        "docker-rootless": ("Docker", "rootless, with overlay2"),
        "podman-rootless": ("Podman", "rootless, with overlay"),
    }.get(TEST_ENGINE, ("Podman", "with overlay"))
    assert checks["engine"]["message"].startswith(name)
    assert checks["engine"]["message"].partition(", ")[2] == store
    assert [checks[check]["level"] for check in ("engine", "builder", "toolkit")] == ["ok"] * 3
    assert ("CDI" if USES_CDI else "hook") in checks["toolkit"]["message"]
