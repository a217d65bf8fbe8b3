"""The steps of the check. Each returns a line about what it saw, or raises Skipped or StepFailed."""

import json
import os
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from bundle import CHECKOUT
from machine import Machine, Skipped, StepFailed

# On the host runtime, the installed version takes the place of "latest".
_TORCH = 'torch = "latest"\ngpus = 1\n'
_DISCOVER = """
import dataclasses, json
from dlc_matrix.scheduling.gpus import discover_gpus
warnings = []
gpus = [dataclasses.asdict(gpu) for gpu in discover_gpus(warn=warnings.append)]
print(json.dumps({"gpus": gpus, "warnings": warnings}))
"""
_FIELDS = "index,uuid,name,driver_version,compute_mode"
_NVIDIA_SMI_CALLS = (
    [],
    ["-L"],
    [f"--query-gpu={_FIELDS},compute_cap", "--format=csv,noheader"],
    [f"--query-gpu={_FIELDS}", "--format=csv,noheader"],
)
# Each test waits until both runs have reached the queue, so a lease that does not work makes them overlap.
_HOLD_GPU = """
import os, pathlib, time

def test_hold(record_metric):
    record_metric("start", time.monotonic())
    logs, deadline = pathlib.Path(os.environ["PROJECTS"]).glob, time.monotonic() + 30
    while time.monotonic() < deadline:
        if any("waiting for 1 GPU" in log.read_text() for log in logs("sharing-*/reports/cells/*/log.txt")):
            break
        time.sleep(0.1)
    record_metric("end", time.monotonic())
"""
_KERNEL = """
import os, torch

def test_the_cell_has_one_gpu_by_its_index():
    assert os.environ["CUDA_VISIBLE_DEVICES"].isdigit()
    assert torch.cuda.device_count() == 1
    assert torch.arange(10, device="cuda").sum().item() == 45
"""
# The assert comes last, because it leaves the process unable to use CUDA.
_FAULTS = """
import torch

def test_out_of_memory():
    torch.empty(2 * torch.cuda.get_device_properties(0).total_memory, dtype=torch.uint8, device="cuda")

def test_device_side_assert():
    torch.nn.functional.embedding(torch.tensor([9], device="cuda"), torch.ones(2, 2, device="cuda"))
    torch.cuda.synchronize()
"""


def check_doctor(machine: Machine) -> str:
    root = machine.write_project("doctor", 'gpus = 1\nwithout-gpu = "cpu"')
    checks = json.loads(machine.run_harness(root, "doctor", "--runtime", "host", "--json").stdout)["checks"]
    found = {check["check"]: check for check in checks}
    if faults := [f"{name}: {check['message']}" for name, check in found.items() if check["level"] == "fault"]:
        raise StepFailed("; ".join(faults))
    if machine.gpus and found["driver"]["level"] == "unchecked":
        raise StepFailed(f"nvidia-smi lists a GPU, but doctor says: {found['gpus']['message']}")
    return f"{found['gpus']['message']}; driver: {found['driver']['message']}"


def check_discovery(machine: Machine) -> str:
    calls = []
    for arguments in _NVIDIA_SMI_CALLS:
        done = machine.run_nvidia_smi(arguments)
        calls.append(
            {"arguments": arguments, "exit_code": done.returncode, "stdout": done.stdout, "stderr": done.stderr}
        )
    recording = json.dumps({"format": 1, "calls": calls}, indent=2)
    (machine.out / "nvidia-smi.json").write_text(recording + "\n", encoding="utf-8")
    found = json.loads(machine.check([machine.harness_python, "-c", _DISCOVER]))
    uuids = [gpu["uuid"] for gpu in found["gpus"]]
    narrowed = "CUDA_VISIBLE_DEVICES" in os.environ and uuids and set(uuids) <= set(machine.gpus)
    if uuids != machine.gpus and not narrowed:
        raise StepFailed(f"dlc-matrix finds {uuids}, but `nvidia-smi -L` lists {machine.gpus}")
    names = [f"{gpu['name']} (capability {gpu['capability']}, mode {gpu['compute_mode']})" for gpu in found["gpus"]]
    return "; ".join([*names, *found["warnings"]]) or "dlc-matrix and nvidia-smi both find none"


def check_sharing(machine: Machine) -> str:
    machine.require(gpu=True)
    first = os.environ.get("CUDA_VISIBLE_DEVICES", machine.gpus[0]).partition(",")[0]
    env = {"CUDA_VISIBLE_DEVICES": first, "PROJECTS": str(machine.scratch / "projects")}
    roots = [machine.write_project(f"sharing-{name}", "gpus = 1", _HOLD_GPU) for name in "ab"]
    with ThreadPoolExecutor() as pool:
        cells = [_require_pass(results) for results in pool.map(lambda root: machine.run_matrix(root, env), roots)]
    earlier, later = sorted((_get_metric(cell, "start"), _get_metric(cell, "end")) for cell in cells)
    if later[0] < earlier[1]:
        raise StepFailed(f"both runs used the GPU at once, for {min(earlier[1], later[1]) - later[0]:.1f}s")
    if not any(
        "waiting for 1 GPU" in log.read_text() for root in roots for log in root.glob("reports/cells/*/log.txt")
    ):
        raise StepFailed("neither run waited for the GPU, so they did not compete")
    return "one run waited until the other had released the GPU"


def check_kernel(machine: Machine) -> str:
    machine.require("torch", gpu=True)
    cell = _require_pass(machine.run_matrix(machine.write_project("kernel", _TORCH, _KERNEL)))
    return f"torch {cell['versions']['torch']} passed the GPU check on {cell['gpus'][0]}"


def check_diagnosis(machine: Machine) -> str:
    machine.require("torch", gpu=True)
    results = machine.run_matrix(machine.write_project("diagnosis", _TORCH, _FAULTS))
    [cell] = results["cells"]
    kinds = sorted(str(failure["diagnosis"]["kind"]) for failure in results["failures"])
    if kinds != ["cuda-oom", "device-side-assert"]:
        raise StepFailed(f"expected cuda-oom and device-side-assert, but got {kinds}; {_describe(cell)}")
    return "a real out-of-memory error and a real device-side assert were both recognised"


def check_suite(machine: Machine) -> str:
    return _run_suite(machine, "suite", "")


def check_deepspeed(machine: Machine) -> str:
    machine.require("torch", "transformers", "accelerate")
    try:
        machine.install_deepspeed()
    except StepFailed as error:
        raise Skipped(f"DeepSpeed cannot be installed from the bundle: {error}") from None
    settings = 'tests = "suite/test_gpu_basics.py"\npytest-args = "--slow -k fused_adam"'
    return "FusedAdam: " + _run_suite(machine, "deepspeed", settings)


def _run_suite(machine: Machine, name: str, settings: str) -> str:
    machine.require("torch", "transformers", "accelerate")
    table = f'{_TORCH}transformers = "latest"\nwithout-gpu = "cpu"\n' + (settings or 'tests = "suite"')
    root = machine.write_project(name, table)
    shutil.copytree(CHECKOUT / "tests/suite", root / "suite")
    cell = _require_pass(machine.run_matrix(root), "passed" if machine.gpus else "partial")
    counts = ", ".join(f"{count} {outcome}" for outcome, count in cell["tests"].items() if count)
    return f"{counts}, with torch {cell['versions']['torch']} and transformers {cell['versions']['transformers']}"


def _require_pass(results: dict[str, Any], status: str = "passed") -> dict[str, Any]:
    [cell] = results["cells"]
    if cell["status"] != status:
        raise StepFailed(_describe(cell))
    return cell


def _describe(cell: dict[str, Any]) -> str:
    return f"the cell is {cell['status']}: {cell['reason']['message'].splitlines()[0]}"


def _get_metric(cell: dict[str, Any], name: str) -> float:
    [value] = [metric["value"] for metric in cell["metrics"] if metric["name"] == name]
    return value


# The quick steps come first, so that a slow machine still answers most questions.
STEPS: dict[str, Callable[[Machine], str]] = {
    "doctor": check_doctor,
    "discovery": check_discovery,
    "sharing": check_sharing,
    "kernel": check_kernel,
    "diagnosis": check_diagnosis,
    "suite": check_suite,
    "deepspeed": check_deepspeed,
}
