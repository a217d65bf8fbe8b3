"""The real entry script and plugins on this Python, and the verdict that their events lead to."""

import json
import os
import subprocess
import sys

import pytest

from dlc_matrix.results.model import Ending
from dlc_matrix.results.record import Record
from dlc_matrix.results.verdict import verdict_of_run

ENTRY = "from dlc_matrix.incell.entry import main; raise SystemExit(main())"


class Ran:
    def __init__(self, finished, orders):
        self.record = Record()
        assert all(map(self.record.read, finished.stderr.splitlines())), finished.stderr
        ending = Ending(finished.returncode)
        status, self.reason = verdict_of_run(self.record, ending, had_gpus=bool(orders["gpus"]), deviated=False)
        self.verdict = (status, self.reason.code)
        self.cases = {case.id.rpartition("::")[2]: case for case in self.record.cases("stopped")}
        self.outcomes = {name: case.outcome for name, case in self.cases.items()}


@pytest.fixture
def cell(project, tmp_path):
    def run(tests, *arguments, **changes):
        project.write("test_it.py", f"import os, signal, time, pytest\n{tests}")
        orders = {
            "workspace": str(project.root),
            "results": str(tmp_path / "out"),
            "scratch": str(tmp_path / "tmp"),
            "stage": "all",
            "by_hand": False,
            "install": [],
            "before": [],
            "commands": [],
            "workdir": ".",
            "pytest": list(arguments),
            "selection": {"tests": [], "command_line": []},
            "workers": "0",
            "timeout": 120,
            "test_timeout": 0,
            "retries": 0,
            "own_extensions": False,
            "framework": None,
            "packages": [],
            "expected": {},
            "gpus": [],
            **changes,
        }
        job = project.write("job.json", json.dumps(orders))
        env = {
            **os.environ,
            "DLC_MATRIX_JOB": str(job),
            "DLC_MATRIX_GPUS": str(len(orders["gpus"])),
            "PYTHONPATH": str(project.root / "site"),
            "PYTEST_XDIST_WORKER": "gw9",
            "PYTEST_ADDOPTS": "-p no:hypothesispytest",
        }
        return Ran(subprocess.run([sys.executable, "-c", ENTRY], env=env, capture_output=True, check=False), orders)

    return run
