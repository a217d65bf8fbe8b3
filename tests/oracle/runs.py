"""Runs a suite through plain pytest and through the harness."""

import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import tomli_w

from dlc_matrix.reports.loader import load_runs
from oracle.environments import ENVIRONMENT
from support.incell import run_cell, run_process

# This is `python -m pytest`, and a copy of the tally that pytest prints at its end. The copy is made before each test
# too, so that a crash leaves the outcomes so far.
OBSERVED_PYTEST = """
import json, os, sys
from json import dumps
sys.path[0] = os.getcwd()
import pytest

class Observer:
    path, collected, running, finished, dead_workers = sys.argv.pop(1), [], [], False, 0
    def pytest_sessionstart(self, session):
        self.terminal = session.config.pluginmanager.get_plugin("terminalreporter")
    def pytest_collection_finish(self, session):
        self.collected = [item.nodeid for item in session.items]
    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids):
        self.collected = list(ids)
    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, error):
        self.dead_workers += bool(error)
    def pytest_runtest_logstart(self, nodeid):
        self.running.append(nodeid)
        self.save()
    def pytest_runtest_logfinish(self, nodeid):
        self.running[:] = [test for test in self.running if test != nodeid]
    def save(self):
        stats = self.terminal.stats if hasattr(self, "terminal") else {}
        words = [
            (report.nodeid, word)
            for word in ("skipped", "xfailed", "passed", "xpassed", "error", "failed")
            for report in stats.get(word, ())
            if word == "failed" or not hasattr(report, "context")
        ]
        fields = {name: getattr(self, name) for name in ("collected", "running", "finished", "dead_workers")}
        with open(self.path, "w") as file:
            file.write(dumps(dict(fields, words=words)))

observer = Observer()
try:
    sys.exit(pytest.main(plugins=[observer]))
finally:
    observer.finished = True
    observer.save()
"""
OUTCOMES = {"xfailed": "skipped", "xpassed": "passed"}


@dataclass
class Plain:
    exit_code: int
    outcomes: dict[str, str]  # the worst of each test that finished
    collected: list[str]
    unfinished: list[str]
    died: bool
    dead_workers: int
    log: str


@dataclass
class Cell:
    green: bool
    reason: str
    outcomes: dict[str, str]  # of the tests that were reached
    flaky: list[str]
    log: str


def run_plain(suite, python, folder, run=run_process):
    """With retries, the standard is the same suite without its flakiness."""
    root, tally = folder / "code", folder / "tally.json"
    suite.write(root)
    for marker in suite.flaky if suite.retries else ():
        (root / marker).touch()
    workers = ["-n", str(suite.workers)] if suite.workers else []
    finished = run([python, "-c", OBSERVED_PYTEST, tally, *workers, *suite.arguments], root, _environment(folder))
    log = (finished.stdout + finished.stderr).decode(errors="replace")
    if not tally.exists():
        return Plain(finished.returncode, {}, [], [], True, 0, log)
    seen = json.loads(tally.read_text())
    outcomes = {test: OUTCOMES.get(word, word) for test, word in seen["words"] if test not in seen["running"]}
    died = not seen["finished"]
    return Plain(finished.returncode, outcomes, seen["collected"], seen["running"], died, seen["dead_workers"], log)


def run_entry_script(suite, python, folder, run=run_process):
    suite.write(folder / "code")
    settings = {"workers": str(suite.workers), "retries": suite.retries}
    ran = run_cell(python, folder / "code", folder, _environment(folder), suite.arguments, run, **settings)
    green = ran.verdict[0].passing
    # This is the exit code of the line that `dlc-matrix command` prints.
    assert ran.exit_code == 0 or not green, f"the cell is green, but its script exited with {ran.exit_code}"
    return _cell(green, ran.reason, ran.record.cases("stopped"), ran.log)


def run_command_line(suite, python, folder):
    root = folder / "code"
    suite.write(root)
    table = {"pytest-args": suite.arguments, "workers": suite.workers, "retries": suite.retries}
    (root / "matrix.toml").write_text(tomli_w.dumps({"matrix": [table]}))
    env = _environment(folder) | {"DLC_MATRIX_CACHE": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    env["PATH"] = f"{Path(python).parent}:{env['PATH']}"
    command = [sys.executable, "-m", "dlc_matrix", "run", "--runtime", "host"]
    finished = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True, check=False)
    assert finished.returncode in (0, 1), finished.stdout + finished.stderr
    [[(result, reports)]] = (run.cells for run in load_runs(root / "reports"))
    return _cell(
        finished.returncode == 0, result.reason, result.cases, (reports / "log.txt").read_text(errors="replace")
    )


def _cell(green, reason, cases, log):
    outcomes = {case.id: str(case.outcome) for case in cases if not case.not_reached}
    return Cell(green, f"{reason.code}: {reason.message}", outcomes, [case.id for case in cases if case.flaky], log)


def _environment(folder):
    (folder / "temporary").mkdir()
    return {**ENVIRONMENT, "TMPDIR": str(folder / "temporary")}
