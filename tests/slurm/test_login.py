"""What happens to the jobs when dlc-matrix is stopped."""

import signal

import pytest

from support.cluster import until
from support.slurm import ask, list_jobs, start_controller, stop_controller

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

TWO = '[[matrix]]\nname = "running"\n[[matrix]]\nname = "pending"\nslurm.options = "--hold"\n'


def start_and_stop(waiting, number):
    """Return the ids of the running and the pending job of a run that the signal has ended."""
    process = waiting.launch()
    jobs = waiting.job("running", process), until(lambda: list_jobs("pending"), process)[0]
    process.send_signal(number)
    process.communicate(timeout=30)
    assert set(list_jobs()) == set(jobs)
    return jobs


def test_ctrl_c_cancels_forty_jobs_in_time_and_no_other(repo):
    other = ask("sbatch", "--parsable", "--hold", "--job-name=dlc-matrix-of-another-run", "--wrap=true")
    repo.tables(f'[[matrix]]\nname = "many"\nslurm.cpus = 4\ncommand = "sleep 600"\nenv.N = {list(range(40))}')
    process = repo.launch()
    until(lambda: len(list_jobs("many")) == 40, process)
    process.send_signal(signal.SIGINT)
    process.communicate(timeout=7.5)
    assert (process.returncode, set(repo.verdicts.values())) == (130, {("not-run", "cancelled")})
    assert list_jobs() == [other]
    ask("scancel", other)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGHUP])
def test_resume_attaches_to_the_jobs_of_a_run_that_lost_its_session(waiting, number):
    waiting.tables(TWO)
    running, pending = start_and_stop(waiting, number)
    if number == signal.SIGHUP:  # this job ends while nobody follows it
        waiting.go()
        until(lambda: not list_jobs("running"))
    process = waiting.launch("--resume")
    until(lambda: f"attached to Slurm job {pending}" in waiting.printed("pending"), process)
    ask("scontrol", "release", pending)
    waiting.go()
    waiting.finish(process, 0)
    assert f"attached to Slurm job {running}" in waiting.log("running")
    assert list_jobs("", "all")[-1] == max(running, pending, key=int)
    assert waiting.results["running"]["tests"]["passed"] == 2
    assert (waiting.root / "reports/cells/running/artifacts/left.txt").read_text() == "kept"


def test_resume_takes_no_job_for_other_code_and_clean_cancels_only_abandoned_jobs(waiting, no_engine):
    waiting.tables(TWO)
    abandoned = start_and_stop(waiting, signal.SIGKILL)
    waiting.write("more.py", "")
    process = waiting.launch("--resume", "running")
    until(lambda: len(list_jobs("running")) == 2, process)
    removed = waiting.cli("clean", "--leftovers", **no_engine).stdout
    assert all(f"removed job {job} " in removed for job in abandoned)
    [live] = list_jobs()
    assert live not in abandoned
    waiting.go()
    waiting.finish(process, 0)


def test_resume_collects_the_jobs_that_slurm_has_forgotten(waiting):
    waiting.tables('[[matrix]]\nname = "passing"\n[[matrix]]\nname = "failing"\nenv.FAIL = 1')
    process = waiting.launch()
    for cell in ("passing", "failing"):
        waiting.job(cell, process)
    process.kill()
    waiting.go()
    until(lambda: not list_jobs(states="running,completing"))
    stop_controller()
    start_controller("-c")  # with no memory of any job
    waiting.finish(waiting.launch("--resume"), 1)
    assert waiting.verdicts == {"passing": ("passed", "passed"), "failing": ("failed", "tests-failed")}
    assert not list_jobs(states="all")
