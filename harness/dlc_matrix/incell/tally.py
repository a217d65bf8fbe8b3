"""Reads the events of a cell's pytest processes, to tell which tests still have to run."""

import json
import os
from typing import Any, Dict, List, Optional, Set

from .job import Job, events_path


class Attempt:
    """The latest run of one test."""

    def __init__(self, after_failure: bool) -> None:
        self.after_failure = after_failure
        self.finished = False
        self.failed = False
        self.passed = False
        # It crashed, or failed in teardown. A wider fixture's teardown is charged to whichever test came last,
        # and that test alone would not repeat it.
        self.final = False
        self.skip_reasons: List[str] = []
        self.skipped_in_setup = False


class Process:
    """One pytest process, with its xdist workers."""

    def __init__(self) -> None:
        self.finished = False
        self.at_failure_limit = False
        self.failure_limit = 0
        self.has_session_checks = False
        self.had_timeout = False


class Tally:
    """What the events say, from the moment that this is made."""

    def __init__(self, job: Job) -> None:
        self._path = events_path(job)
        self._offset = os.path.getsize(self._path)
        self.collected: Set[str] = set()
        self.always_skipped: Set[str] = set()
        self.attempts: Dict[str, Attempt] = {}
        self.process = Process()
        self.coverage = False
        # By something that no retry makes up for, other than a test.
        self.red = False
        self._any_failure = False

    @property
    def running(self) -> Set[str]:
        return {test for test, attempt in self.attempts.items() if not attempt.finished}

    @property
    def failed(self) -> Set[str]:
        return {test for test, attempt in self.attempts.items() if attempt.failed}

    @property
    def unreached(self) -> Set[str]:
        return self.collected - set(self.attempts)

    def forget(self, tests: Set[str]) -> None:
        """These tests are about to run again."""
        self.attempts = {test: attempt for test, attempt in self.attempts.items() if test not in tests}
        self._any_failure = False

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
        if kind == "start":
            earlier = self.attempts.get(event["test"])
            if earlier is None or event.get("rerun"):
                self.attempts[event["test"]] = Attempt(self._any_failure)
            else:
                earlier.finished = False
        elif kind == "report":
            self._report(event, self.attempts.get(event["test"]))
        elif kind == "died":
            attempt = self.attempts.setdefault(event["test"], Attempt(self._any_failure))
            attempt.finished = attempt.failed = self._any_failure = True
            attempt.final = attempt.final or not event["timed_out"]
            self.process.had_timeout = self.process.had_timeout or bool(event["timed_out"])
        elif kind == "collected" and not event.get("later"):
            self.collected.update(event["tests"])
        elif kind == "always-skipped":
            self.always_skipped.update(event["tests"])
        else:
            self._process(kind, event)

    def _process(self, kind: str, event: Dict[str, Any]) -> None:
        if kind == "launch":
            self.process = Process()
        elif kind == "session":
            self.coverage = event["coverage"]
            self.process.failure_limit = event["failure_limit"]
        elif kind == "session-checks":
            self.process.has_session_checks = True
        elif kind == "finish":
            self.process.finished = True
            self.process.at_failure_limit = event["at_failure_limit"]
        elif kind == "worker-died":
            self.red = True

    def _report(self, event: Dict[str, Any], attempt: Optional[Attempt]) -> None:
        phase, outcome = event["phase"], event["outcome"]
        if attempt is None or phase == "collect":
            self.red = self.red or outcome == "failed"
            return
        if outcome == "failed":
            attempt.failed = self._any_failure = True
            attempt.final = attempt.final or phase == "teardown"
        elif outcome == "passed":
            attempt.passed = attempt.passed or phase == "call"
        elif outcome == "skipped":
            attempt.skip_reasons.append(event["message"])
            attempt.skipped_in_setup = attempt.skipped_in_setup or phase == "setup"
        attempt.finished = attempt.finished or phase == "teardown"
