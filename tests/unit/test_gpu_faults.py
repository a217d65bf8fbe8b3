"""Hosts whose GPUs are broken, lost, in exclusive-process mode or behind WSL2."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from dlc_matrix.errors import HostError
from dlc_matrix.incell import gpu_setup
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.scheduling import gpus as discovery
from dlc_matrix.workflows.gpu_retries import MAX_TRIES
from support.gpus import fake_driver, fake_nvidia_smi
from support.memory_runtime import PYTHON, MemorySession, ScriptedTest

LOST = {"index": "1", "exit_code": 15, "lists_others": True}
needs_compiler = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


@pytest.fixture(autouse=True)
def bus(tmp_path, monkeypatch):
    monkeypatch.setattr(discovery, "PCI_DEVICES", tmp_path / "pci")
    return tmp_path / "pci"


@pytest.fixture
def run(project, memory, monkeypatch):
    """A function that runs one cell for each table of settings."""
    monkeypatch.setenv("DOCKER_HOST", f"unix://{project.root}/none.sock")
    monkeypatch.setenv("CONTAINER_HOST", f"unix://{project.root}/none.sock")

    def run(*tables, jobs=1, exits=0):
        text = "".join(f'[[matrix]]\nname = "c{n}"\nenv.N = {n}\n{table}\n' for n, table in enumerate(tables))
        project.matrix(f'[defaults]\npython = "{PYTHON}"\n{text}')
        finished = project.cli("run", "--runtime", "memory", "--jobs", str(jobs), exits=exits)
        return list(project.results.values()), finished.stdout + finished.stderr

    return run


def break_gpus(memory, *uuids):
    """Make these GPUs fail their check, and return a list that collects each failure."""
    failures = []

    def check(job):
        failing = [gpu.uuid for gpu in job.gpus if gpu.uuid in uuids]
        failures.extend(failing)
        return failing

    memory.failing_gpus = check
    return failures


@pytest.mark.parametrize("jobs", [1, 4])
def test_with_one_bad_gpu_among_four_every_cell_gets_its_true_verdict(project, gpus, memory, run, jobs):
    bad = gpus(4)[0]
    failures = break_gpus(memory, bad)
    memory.tests = lambda job: [ScriptedTest("test_it", "failed" if job.cell.env["N"] in "14" else "passed")]
    results, printed = run(*["gpus = 1"] * 6, jobs=jobs, exits=1)
    assert [result["status"] for result in results] == ["passed", "failed", "passed", "passed", "failed", "passed"]
    assert bad not in str([result["gpus"] for result in results])
    assert f"GPU 0 (NVIDIA H100 80GB HBM3, {bad}) is set aside" in printed
    for report in ("summary.md", "junit.xml", "results.json"):
        assert bad in (project.root / "reports" / report).read_text()
    assert jobs > 1 or failures == [bad]


def test_a_cell_that_fails_on_every_gpu_sets_none_aside(gpus, memory, run):
    uuids = gpus(8)
    memory.failing_gpus = lambda job: [gpu.uuid for gpu in job.gpus if job.cell.env["N"] == "0"]
    (broken, sound), printed = run("gpus = 1", "gpus = 8", exits=3)
    assert (broken["reason"]["code"], len(broken["notes"])) == ("gpu-unusable", MAX_TRIES)
    assert (sound["status"], len(sound["gpus"])) == ("passed", len(uuids))
    assert "set aside" not in printed


def test_cells_of_several_gpus_lose_only_the_bad_one(gpus, memory, run):
    uuids = gpus(3)
    break_gpus(memory, uuids[1])
    results, _ = run("gpus = 2", 'gpus = "all"', "gpus = 3", exits=3)
    assert [(result["status"], len(result["gpus"])) for result in results] == [
        ("passed", 2),
        ("passed", 2),
        ("not-run", 3),
    ]
    named = [[uuid for uuid in uuids if uuid in str(result["notes"])] for result in results]
    assert named[0] in ([], [uuids[1]])  # It may start after the GPU was set aside.
    assert named[1:] == [[uuids[1]]] * 2


def test_a_gpu_on_which_the_container_does_not_start_is_set_aside(gpus, run, monkeypatch):
    bad, good = gpus(2)
    test = MemorySession.test

    def start(session, job):
        if job.gpus[0].uuid == bad:
            raise HostError(ReasonCode.GPU_UNUSABLE, "the engine could not give the cell its GPU")
        return test(session, job)

    monkeypatch.setattr(MemorySession, "test", start)
    results, _ = run("gpus = 1", "gpus = 1")
    assert all(good in result["gpus"][0] for result in results)
    assert sorted(len(result["notes"]) for result in results) == [0, 1]


@pytest.mark.parametrize("changes", [{}, {"exit_code": 0}, {"exit_code": 255, "lists_others": False}])
def test_a_lost_gpu_does_not_hide_the_others(gpus, changes):
    uuids, warnings = gpus(3, lost=LOST | changes), []
    assert [gpu.uuid for gpu in discovery.discover_gpus(warn=warnings.append)] == [uuids[0], uuids[2]]
    [warning] = warnings
    assert "GPU0000:17:00.0" in warning


def test_cuda_visible_devices_may_name_a_lost_gpu(gpus, monkeypatch):
    gpus(3, lost=LOST)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,2")
    assert [gpu.index for gpu in discovery.discover_gpus()] == ["2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    with pytest.raises(HostError, match='does not list "1"'):
        discovery.discover_gpus()


def test_a_lost_gpu_is_reported_and_is_no_reason_to_skip(gpus, run):
    gpus(2, lost=LOST)
    results, _ = run("gpus = 1", 'gpus = 2\nwithout-gpu = "skip"', exits=3)
    assert [result["reason"]["code"] for result in results] == ["passed", "gpu-unusable"]
    assert "GPU0000:17:00.0" in results[0]["notes"][0]


@pytest.mark.parametrize("exit_code", [9, 12, 255])
def test_a_missing_driver_is_a_fault_only_if_there_is_a_gpu(gpus, bus, exit_code):
    gpus(failure=(exit_code, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver."))
    assert discovery.discover_gpus() == ()
    (bus / "0000:01:00.0").mkdir(parents=True)
    (bus / "0000:01:00.0/vendor").write_text("0x10de\n")
    (bus / "0000:01:00.0/class").write_text("0x030200\n")
    with pytest.raises(HostError, match="repair or reload the driver"):
        discovery.discover_gpus()


@pytest.mark.parametrize(
    "recording", sorted(Path(__file__).with_name("nvidia_smi").iterdir()), ids=lambda path: path.stem
)
def test_discovery_agrees_with_a_recording_of_the_real_nvidia_smi(recording, monkeypatch):
    """`scripts/gpu-check` writes these files."""
    calls = {tuple(call["arguments"]): call for call in json.loads(recording.read_text())["calls"]}

    def replay(command):
        call = calls[tuple(command[1:])]
        return subprocess.CompletedProcess(command, call["exit_code"], call["stdout"], call["stderr"])

    monkeypatch.setattr(discovery, "_run_locally", replay)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    listed = re.findall(r"GPU (\d+): (.*) \(UUID: (.*)\)", calls["-L",]["stdout"])
    assert [(gpu.index, gpu.name, gpu.uuid) for gpu in discovery.discover_gpus()] == listed


def test_a_gpu_that_prohibits_computing_is_unusable(gpus):
    gpus(1, compute_mode="Prohibited")
    with pytest.raises(HostError, match="nvidia-smi -i 0 -c DEFAULT"):
        discovery.discover_gpus()


@pytest.mark.parametrize(
    ("fault", "words"), [({"compute_mode": "Exclusive_Process"}, "exclusive-process mode"), ({"lost": LOST}, "17:00.0")]
)
def test_doctor_and_the_report_warn(project, gpus, run, fault, words):
    gpus(2, **fault)
    [result], _ = run("gpus = 1")
    assert words in result["notes"][0]
    checks = json.loads(project.cli("doctor", "--json", "--runtime", "host").stdout)["checks"]
    [found] = [check for check in checks if check["check"] == "gpus"]
    assert (found["level"], words in found["message"]) == ("warning", True)


def test_nvidia_smi_is_found_in_the_drivers_own_directory(tmp_path, monkeypatch):
    uuids = fake_nvidia_smi(tmp_path / "wsl", 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(gpu_setup.DRIVER_DIRECTORIES, "PATH", (str(tmp_path / "wsl"),))
    assert [gpu.uuid for gpu in discovery.discover_gpus()] == uuids


@pytest.fixture
def driver(tmp_path, monkeypatch):
    """A function that sets up three GPUs and gives a cell the last two, as a runtime without containers does."""
    uuids = fake_nvidia_smi(tmp_path / "bin", 3)

    def install(known=(0, 1, 2), bad=()):
        library = fake_driver(tmp_path, [uuids[n] for n in known], [uuids[n] for n in bad])
        monkeypatch.setenv("LD_LIBRARY_PATH", library)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(uuids[1:]))
        return {"gpus": uuids[1:], "gpu_indexes": ["1", "2"]}

    return install


@needs_compiler
@pytest.mark.parametrize("known", [(0, 1, 2), (1, 2), (2, 1, 0)])
def test_a_cell_gets_indexes_only_if_they_select_its_own_gpus(cell, project, driver, known):
    job = driver(known)
    ran = cell("def test_it(): open('seen', 'w').write(os.environ['CUDA_VISIBLE_DEVICES'])", **job)
    assert ran.verdict == ("passed", "passed")
    assert (project.root / "seen").read_text() == ("1,2" if known == (0, 1, 2) else ",".join(job["gpus"]))


@needs_compiler
def test_the_check_finds_which_of_a_cells_gpus_is_bad(cell, driver):
    job = driver(bad=[2])
    ran = cell("def test_it(): pass", **job)
    assert (ran.verdict, ran.record.failed_gpus) == (("not-run", "gpu-unusable"), (job["gpus"][1],))


@needs_compiler
def test_in_exclusive_process_mode_the_check_ends_before_pytest_starts(cell, driver, tmp_path):
    ran = cell("def test_it(): pass", **driver(), exclusive_gpus=True)
    events = [json.loads(line)["event"] for line in (tmp_path / "out/events.jsonl").read_text().splitlines()]
    assert ran.verdict == ("passed", "passed")
    assert events.index("GpuCheckPassed") < events.index("ProcessStarted")


def test_the_drivers_directories_come_last_and_only_once(tmp_path, monkeypatch):
    monkeypatch.setitem(gpu_setup.DRIVER_DIRECTORIES, "LD_LIBRARY_PATH", (str(tmp_path), str(tmp_path / "missing")))
    assert gpu_setup.add_driver_paths({})["LD_LIBRARY_PATH"] == str(tmp_path)
    extended = gpu_setup.add_driver_paths(gpu_setup.add_driver_paths({"LD_LIBRARY_PATH": "/own"}))
    assert extended["LD_LIBRARY_PATH"] == f"/own{os.pathsep}{tmp_path}"
