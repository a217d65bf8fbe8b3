"""Runs the real entry script and pytest plugins on this Python, and derives the verdict from their events."""

import os
import subprocess
import sys

import pytest

from dlc_matrix.incell.protocol import JobSpec, encode_job
from dlc_matrix.results.events import TestRunState
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.results.verdict import judge_run
from dlc_matrix.runtimes.payload import read_entry_files


class CellRun:
    def __init__(self, finished, job):
        self.record = TestRunState()
        self.exit_code = finished.returncode
        self.log = finished.stdout.decode(errors="replace")
        assert all(map(self.record.read, finished.stderr.splitlines())), finished.stderr
        ending = ExitStatus(finished.returncode)
        status, self.reason = judge_run(self.record, ending, had_gpus=bool(job.gpus), deviated=False)
        self.verdict = (status, self.reason.code)
        self.cases = {case.id.rpartition("::")[2]: case for case in self.record.cases("stopped")}
        self.outcomes = {name: case.outcome for name, case in self.cases.items()}


def run_process(command, cwd, env):
    return subprocess.run(command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def run_cell(python, root, directory, env, arguments, run=run_process, **changes):
    """Run the tests in `root` as a runtime would, with the cell's own files in `directory`."""
    job = JobSpec(str(root), str(directory / "out"), str(directory / "tmp"), timeout=120, pytest_args=arguments)
    job = job._replace(**changes)
    for name, content in {**read_entry_files(), "job.json": encode_job(job)}.items():
        path = directory / "harness" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    env = {**env, "DLC_MATRIX_JOB": str(directory / "harness/job.json"), "DLC_MATRIX_GPUS": str(len(job.gpus))}
    return CellRun(run([python, directory / "harness"], directory, env), job)


@pytest.fixture
def cell(project, tmp_path):
    def run(source, /, *arguments, **changes):
        project.write("test_it.py", f"import os, signal, time, pytest\n{source}")
        env = {
            **os.environ,
            "PYTHONPATH": str(project.root / "site"),
            "PYTEST_XDIST_WORKER": "gw9",
            "PYTEST_ADDOPTS": "-p no:hypothesispytest",
        }
        return run_cell(sys.executable, project.root, tmp_path, env, arguments, **changes)

    return run
