"""Executing tasks, and combining their outcomes into a cell's result."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from dlc_matrix.analysis.metrics import PrintedMetrics
from dlc_matrix.errors import HostError
from dlc_matrix.results import events as cell_events
from dlc_matrix.scheduling.gpus import Gpu, discover_gpus
from dlc_matrix.scheduling.leases import GpuPool
from dlc_matrix.scheduling.scheduler import Scheduler
from dlc_matrix.scheduling.tasks import Deadline, Part, Task
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.explain import Explainer
from dlc_matrix.workflows.outcomes import CellSetup, TaskOutcome, combine
from support.matrices import only_cell
from support.memory_runtime import PYTHON, MemorySession, Script, ScriptedTest

CELL = only_cell("")


def run_part(index, count, outcome, name=None):
    """Return the outcome of a part with one test."""
    events = cell_events.TestRunState()
    script = Script(lambda job: [ScriptedTest(name or f"test_{index}", outcome)])
    output = SimpleNamespace(event=events.read, log=lambda data: None)
    locked = SimpleNamespace(versions={}, target=SimpleNamespace(python=PYTHON))
    status = MemorySession(script, Cancellation(), output, None).test(
        SimpleNamespace(cell=CELL, locked=locked, gpus=(), part=Part())
    )
    events.divisions.append([[f"test_it.py::test_{number}"] for number in range(1, count + 1)])
    return TaskOutcome(Task(CELL, Part(index, count)), events, PrintedMetrics(()), status, seconds=1)


def combined(*outcomes):
    return combine(CellSetup(CELL, Path(), parts=(Part(1, 2), Part(2, 2))), outcomes)


@pytest.mark.parametrize(
    ("first", "second", "status"),
    [
        ("passed", "passed", "passed"),
        ("passed", "skipped", "passed"),
        ("skipped", "skipped", "failed"),
        ("passed", "failed", "failed"),
        ("passed", "crashed", "crashed"),
    ],
)
def test_the_status_is_decided_after_the_parts_are_combined(first, second, status):
    parts = [run_part(1, 2, first), run_part(2, 2, second)]
    for result in (combined(*parts), combined(*reversed(parts))):
        assert (result.status, len(result.cases), result.seconds) == (status, 2, 2)


@pytest.mark.parametrize("parts", [[], [(1, 2)], [(1, 2), (1, 2)], [(1, 3), (3, 3)], [(1, 2), (2, 3)]])
def test_a_missing_part_is_not_a_pass(parts):
    assert combined(*(run_part(*part, "passed") for part in parts)).status == "not-run"


def test_a_part_that_has_not_ended_is_not_a_pass():
    second = run_part(2, 2, "passed")
    assert (
        combined(run_part(1, 2, "passed"), TaskOutcome(second.task, second.events, second.metrics)).status == "not-run"
    )


def test_a_part_that_sent_no_events_is_not_a_pass():
    second = run_part(2, 2, "passed")
    silent = TaskOutcome(second.task, cell_events.TestRunState(), second.metrics, second.exit_status)
    assert combined(run_part(1, 2, "passed"), silent).status == "crashed"


def test_a_test_that_no_part_ran_is_not_a_pass():
    second = run_part(2, 2, "passed")
    second.events.collected["test_it.py::test_forgotten"] = None
    assert combined(run_part(1, 2, "passed"), second).reason.code == "left-early"


def test_a_pass_in_one_part_does_not_hide_a_failure_of_the_same_test_in_another():
    result = combined(run_part(1, 2, "failed", "test_same"), run_part(2, 2, "passed", "test_same"))
    assert [case.outcome for case in result.cases] == ["failed"]


def test_the_scheduler_runs_submitted_work_and_joins_its_threads():
    scheduler, done, before = Scheduler(Cancellation(), jobs=2, builders=2), [], set(threading.enumerate())
    for _ in range(50):
        scheduler.submit_build(lambda: scheduler.submit_task(Task(CELL), lambda task, deadline: done.append(task)))
    scheduler.wait(lambda: None)
    assert len(done) == 50
    assert set(threading.enumerate()) <= before


def test_an_error_while_recording_a_result_is_raised_after_the_other_cells_finish(project, memory, monkeypatch):
    judged = Explainer.judged

    def fail_for_one_cell(self, result, others):
        if result.id.startswith("bad"):
            raise RuntimeError("injected")
        return judged(self, result, others)

    monkeypatch.setattr(Explainer, "judged", fail_for_one_cell)
    project.matrix(f'[defaults]\npython = "{PYTHON}"\n[[matrix]]\nname = "bad"\n[[matrix]]\nname = "good"')
    with pytest.raises(RuntimeError, match="injected"):
        project.cli("run", "--runtime", "memory", "--jobs", "1")
    assert project.junit(f"good-py{PYTHON}").outcomes == {"test_it::test_ok": "passed"}
    assert project.verdicts[f"bad-py{PYTHON}"] == ("not-run", "unfinished")


def test_a_wait_for_a_gpu_is_reported(project, memory, gpus):
    gpus(1)
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\ngpus = 1')
    held, finished = threading.Event(), threading.Event()

    def hold_the_gpu_until_the_wait_is_logged():
        with GpuPool(Cancellation()).lease(1, discover_gpus()):
            held.set()
            give_up = Deadline(120)
            while not (finished.is_set() or give_up.expired):
                if any("waiting for 1 GPU" in log.read_text() for log in project.root.glob("reports/cells/*/log.txt")):
                    return
                time.sleep(0.05)

    with ThreadPoolExecutor() as threads:
        threads.submit(hold_the_gpu_until_the_wait_is_logged)
        held.wait()
        try:
            stderr = project.cli("run", "--runtime", "memory").stderr
        finally:
            finished.set()
    [cell] = project.results
    assert f"waiting for 1 GPU for {cell}" in stderr
    assert "waiting for 1 GPU" in project.log(cell)


def test_a_wait_for_a_gpu_ends_at_the_deadline():
    pool, only = GpuPool(Cancellation()), [Gpu("0", "GPU-0", "H100", "580")]
    with pool.lease(1, only), pytest.raises(HostError, match="still busy"), pool.lease(1, only, Deadline(0)):
        pass
