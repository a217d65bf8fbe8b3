"""The parts of scripts/gpu-check that a machine without a GPU would otherwise never run."""

import importlib
import io
import json
import sys
import time

import pytest

from support.memory_runtime import PYTHON, ScriptedTest
from support.project import CHECKOUT

OUT_OF_MEMORY = ScriptedTest("test_memory", "failed", "CUDA out of memory. Tried to allocate 158.36 GiB.")
ASSERT = ScriptedTest("test_assert", "failed", "CUDA error: device-side assert triggered")


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "scripts/gpu_check")
    return importlib.import_module("steps")


@pytest.fixture
def machine(steps, tmp_path):
    return steps.Machine(tmp_path, tmp_path, io.StringIO(), time.monotonic() + 0.5)


def test_the_diagnosis_step_needs_both_errors_to_be_recognised(steps, machine, project, memory):
    def run_matrix(root):
        project.cli("run", "--runtime", "memory", exits=1)
        return json.loads((project.root / "reports/results.json").read_text())

    project.matrix(f'[[matrix]]\npython = "{PYTHON}"')
    machine.require, machine.write_project, machine.run_matrix = lambda *_, **__: None, lambda *_: None, run_matrix
    memory.tests = lambda job: [OUT_OF_MEMORY, ASSERT]
    assert "both recognised" in steps.check_diagnosis(machine)
    memory.tests = lambda job: [OUT_OF_MEMORY]
    with pytest.raises(steps.StepFailed, match=r"got \['cuda-oom'\]"):
        steps.check_diagnosis(machine)


def test_a_command_is_stopped_at_the_deadline_and_its_step_is_skipped(steps, machine):
    for _ in range(2):  # The second time, the deadline has already passed.
        with pytest.raises(steps.Skipped, match="the time ran out"):
            machine.run([sys.executable, "-c", "import time; time.sleep(600)"])
