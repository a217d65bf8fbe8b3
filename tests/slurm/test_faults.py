"""Each way in which a job can end. What the tests caused is red, and what the cluster caused is not."""

import time

import pytest

from support.cluster import until
from support.slurm import ask, list_jobs, on_node, start_controller, stop_controller

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

ONE = '[[matrix]]\nname = "one"\n'


def preempt(job=None):
    ask("sbatch", "--wait", "--partition=urgent", "--cpus-per-task=8", "--output=/dev/null", "--wrap=true")


def fail_node(job=None):
    on_node("scontrol update nodename=node1 state=down reason=test; scontrol update nodename=node1 state=resume")


def requeue(job):
    on_node(f"scontrol update jobid={job} requeue=1; scontrol requeue {job}")


def test_a_preempted_cell_starts_again_unless_that_could_hide_a_failure(waiting):
    tables = """
        [[matrix]]
        name = "cancelled"
        [[matrix]]
        name = "requeued"
        slurm.partition = "scavenger"
        [[matrix]]
        name = "parallel"
        workers = 2
        [[matrix]]
        name = "failing"
        env.FAIL = 1
    """
    waiting.tables(tables)
    process = waiting.launch()
    for cell in ("cancelled", "requeued", "failing"):
        waiting.job(cell, process)
    until(lambda: "\n." in waiting.printed("parallel"), process)
    preempt()
    waiting.go()
    waiting.finish(process, 1)
    assert waiting.results["failing"]["reason"]["message"] == "1 test failed, and then its job was preempted"
    for cell in ("cancelled", "requeued", "parallel"):
        assert waiting.results[cell]["tests"] == {"passed": 2, "failed": 0, "errors": 0, "skipped": 0}
        assert "its job was preempted; starting again, in job 2 of at most 3" in waiting.log(cell)


def test_a_cell_that_loses_three_jobs_is_not_run(waiting):
    waiting.tables(ONE)
    process = waiting.launch()
    for start, fault in enumerate([fail_node, requeue, preempt], 1):
        fault(waiting.job("one", process, start))
    waiting.finish(process, 3)
    assert waiting.verdicts == {"one": ("not-run", "job-lost")}
    assert waiting.junit("one").red
    assert "its node failed" in waiting.log("one")
    assert "its job was put back in the queue" in waiting.log("one")


def test_time_limit_memory_limit_cancellation_and_suspension(waiting):
    """These share one run, because Slurm looks at time limits only twice a minute."""
    waiting.write("greedy.py", "import time\ndef test_greedy():\n    kept = b'x' * 2**29\n    time.sleep(60)")
    tables = """
        [[matrix]]
        name = "late"
        [[matrix]]
        name = "greedy"
        tests = ["test_it.py::test_first", "greedy.py"]
        memory = "300m"
        [[matrix]]
        name = "running"
        [[matrix]]
        name = "pending"
        slurm.options = "--hold"
        [[matrix]]
        name = "suspended"
        timeout = "15s"
    """
    waiting.tables(tables)
    process = waiting.launch()
    on_node(f"scontrol update jobid={waiting.job('late', process)} endtime=now+1")
    on_node(f"scontrol suspend {(suspended := waiting.job('suspended', process))}")
    suspended_at = time.monotonic()
    on_node(f"scancel {waiting.job('running', process)} {until(lambda: list_jobs('pending'), process)[0]}")
    until(lambda: "timed" in waiting.printed("late") and time.monotonic() > suspended_at + 15, process)
    on_node(f"scontrol resume {suspended}")
    waiting.job("suspended", process, 2)
    waiting.go()
    waiting.finish(process, 1)
    assert waiting.verdicts == {
        "late": ("timed-out", "timeout"),
        "greedy": ("crashed", "out-of-memory"),
        "running": ("not-run", "job-lost"),
        "pending": ("not-run", "job-lost"),
        "suspended": ("passed", "passed"),
    }
    assert "cancelled by someone else" in waiting.results["running"]["reason"]["message"]
    for cell in ("late", "greedy"):
        assert waiting.results[cell]["tests"]["passed"] == 1
        assert (waiting.root / "reports/cells" / cell / "artifacts/left.txt").read_text() == "kept"


def test_jobs_outlive_a_restart_of_the_controller(waiting):
    waiting.tables(ONE + 'env.FAIL = 1\n[[matrix]]\nname = "two"')
    process = waiting.launch()
    jobs = [waiting.job(cell, process) for cell in ("one", "two")]
    stop_controller()
    try:
        waiting.go()
        until(lambda: "passed: 2 tests passed" in waiting.printed("two"), process)
    finally:
        start_controller()
    waiting.finish(process, 1)
    assert waiting.verdicts == {"one": ("failed", "tests-failed"), "two": ("passed", "passed")}
    assert list_jobs("", "all")[-2:] == sorted(jobs, key=int)


@pytest.fixture
def make_room():
    yield lambda count: on_node(f"echo {count} >/run/room-for-jobs")
    on_node("rm /run/room-for-jobs")


def test_jobs_wait_for_room_under_a_submission_limit(waiting, make_room):
    make_room(2)
    waiting.tables('[[matrix]]\nname = "a"\n[[matrix]]\nname = "b"\n[[matrix]]\nname = "c"\n[[matrix]]\nname = "d"')
    process = waiting.launch()
    notice = "Slurm accepts no more jobs for now (QOSMaxSubmitJobPerUserLimit)"
    until(lambda: any(notice in waiting.printed(cell) for cell in "abcd"), process)
    make_room(2)
    waiting.go()
    waiting.finish(process, 0)
    # A refusal while the user has no job at all is final.
    waiting.run(ONE, exits=3)
    assert waiting.verdicts == {"one": ("not-run", "cluster-refused")}
