"""Starts pytest, and again after a crash or for a retry, until every test has an outcome."""

import json
import os
from typing import Any, Dict, List, Set

from . import extensions, stacks
from .job import SETTLED, Events, Job, events_path, relative_to_code, scratch_path
from .processes import PACKAGE, Supervisor

FAILED, INTERRUPTED, NO_TESTS = 1, 2, 5
# A broken fixture may crash every test, and each start-up takes seconds.
MOST_CRASHES = 10


class _Tally:
    """What the events say, from the moment that this is made."""

    def __init__(self, job: Job) -> None:
        self._path = events_path(job)
        self._offset = os.path.getsize(self._path)
        self.collected: Set[str] = set()
        self.running: Set[str] = set()
        self.done: Set[str] = set()
        self.failed: Set[str] = set()
        # A wider fixture's teardown is charged to whichever test came last, and that test alone would not repeat it.
        self.unrepeatable: Set[str] = set()
        self.coverage = False
        self.crashed = False
        self.complaint = False
        self.finished = False

    def read(self) -> None:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                try:
                    self._apply(json.loads(line.decode()))
                except (ValueError, KeyError, TypeError):
                    continue
            self._offset = file.tell()

    def _apply(self, event: Dict[str, Any]) -> None:
        kind = event["event"]
        if kind in ("launch", "finish"):
            self.finished = kind == "finish"
            self.complaint = self.complaint or event.get("complaint", False)
        elif kind == "session":
            self.coverage = event.get("coverage", False)
        elif kind == "collected":
            self.collected.update(event["tests"])
        elif kind == "start":
            self.running.add(event["test"])
        elif kind == "died" or (kind == "report" and event["phase"] != "collect"):
            if event.get("outcome") == "failed" or event.get("timed_out"):
                (self.unrepeatable if event.get("phase") == "teardown" else self.failed).add(event["test"])
                self.failed -= self.unrepeatable
            if kind == "died" or event["phase"] == "teardown":
                self.running.discard(event["test"])
                self.done.add(event["test"])
            self.crashed = self.crashed or (kind == "died" and not event["timed_out"])


def run_pytest(job: Job, events: Events, supervisor: Supervisor, options: List[str], workdir: str, report: str) -> int:
    tally, retries, launches, deaths = _Tally(job), job["retries"], 0, 0
    while True:
        with open(scratch_path(job, SETTLED), "w", encoding="utf-8") as file:
            json.dump(sorted(tally.done), file)
        launches += 1
        name = "{}{}.xml".format(report, "-{}".format(launches) * (launches > 1))
        code = _launch(job, events, supervisor, options + ["--cov-append"] * tally.coverage, workdir, name)
        tally.read()
        died = not tally.finished and bool(tally.running)
        if died:
            deaths += 1
            _tell_of_the_dead(job, events, tally)
        stops_at_first = {"-x", "--exitfirst"} & set(job["pytest"])
        if died and tally.collected - tally.done and deaths <= MOST_CRASHES and not stops_at_first:
            print("\ndlc-matrix: the remaining tests go on in a new process", flush=True)
        elif tally.failed and retries and not tally.running and (died or code in (0, FAILED, INTERRUPTED, NO_TESTS)):
            retries -= 1
            print("\ndlc-matrix: trying the failed tests again, in a new process", flush=True)
            events.add("retry", tests=sorted(tally.failed))
            tally.done -= tally.failed
            tally.failed.clear()
        else:
            red = tally.failed or tally.unrepeatable or tally.crashed or tally.complaint
            return FAILED if red and code in (0, NO_TESTS) else code


def _tell_of_the_dead(job: Job, events: Events, tally: _Tally) -> None:
    timed_out, stack = stacks.of_the_dead(job, "main")
    print("\n" + stack, flush=True)
    for test in sorted(tally.running):
        events.add("died", test=test, timed_out=timed_out and job["test_timeout"], text=stack, alone=True)
    tally.read()


def _launch(job: Job, events: Events, supervisor: Supervisor, options: List[str], workdir: str, junit: str) -> int:
    # The first plugin is this same code, where the cell has dlc-matrix installed.
    command = ["-m", "pytest", "-p", "no:dlc_matrix", "-p", PACKAGE + ".marks", "-p", PACKAGE + ".recorder"]
    if job["selection"]["tests"] and job["selection"]["command_line"]:
        command += ["-p", PACKAGE + ".selection"]
    if job.get("metrics"):
        command += ["-p", PACKAGE + ".printing"]
    if job["by_hand"]:
        command.append("--junitxml=" + os.path.join(job["results"], junit))
    stacks.forget(job)
    extensions.break_locks(job)
    events.add("launch")
    code, printed = supervisor.python(command + options + job["pytest"], workdir)
    events.add("exit", code=code, output=relative_to_code(job, printed))
    return code if code >= 0 else 128 - code
