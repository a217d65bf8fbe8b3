"""Tracks the events of a cell's pytest processes, to determine which tests still have to run."""

import contextlib
import os
from typing import Dict, List, Optional, Set

from .protocol import (
    AlwaysSkipped,
    CaseDied,
    CasePassed,
    CaseStarted,
    Collected,
    Event,
    JobSpec,
    ProcessStarted,
    Report,
    SessionChecks,
    SessionFinished,
    SessionStarted,
    WorkerDied,
    events_path,
    parse_event,
)


class Attempt:
    """The latest run of one test."""

    def __init__(self, after_failure: bool) -> None:
        self.after_failure = after_failure
        self.finished = False
        self.failed = False
        self.passed = False
        # The test is not retried, because it crashed or failed in teardown. The teardown of a shared fixture is
        # attributed to the last test that used it, and running only that test might not reproduce the failure.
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
    """The state of the tests, according to the events that were written after this object was created."""

    def __init__(self, job: JobSpec) -> None:
        self._path = events_path(job)
        self._offset = os.path.getsize(self._path)
        self.collected: Set[str] = set()
        self.always_skipped: Set[str] = set()
        self.attempts: Dict[str, Attempt] = {}
        self.process = Process()
        self.coverage = False
        # A failure that no retry can fix, such as a collection error or a crashed worker.
        self.failed_outside_tests = False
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
        """Discard the results of tests that are about to run again."""
        self.attempts = {test: attempt for test, attempt in self.attempts.items() if test not in tests}
        self._any_failure = False

    def read(self) -> None:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            for line in file:
                with contextlib.suppress(ValueError, TypeError):
                    self._apply(parse_event(line))
            self._offset = file.tell()

    def _apply(self, event: Event) -> None:
        if isinstance(event, CaseStarted):
            earlier = self.attempts.get(event.test)
            if earlier is None or event.rerun:
                self.attempts[event.test] = Attempt(self._any_failure)
            else:
                earlier.finished = False
        elif isinstance(event, CasePassed):
            if event.test in self.attempts:
                self.attempts[event.test].passed = self.attempts[event.test].finished = True
        elif isinstance(event, Report):
            self._apply_report(event, self.attempts.get(event.test))
        elif isinstance(event, CaseDied):
            attempt = self.attempts.setdefault(event.test, Attempt(self._any_failure))
            attempt.finished = attempt.failed = self._any_failure = True
            if event.exceeded_timeout:
                self.process.had_timeout = True
            else:
                attempt.final = True
        elif isinstance(event, Collected) and not event.deferred:
            self.collected.update(event.tests)
        elif isinstance(event, AlwaysSkipped):
            self.always_skipped.update(event.tests)
        else:
            self._apply_process_event(event)

    def _apply_process_event(self, event: Event) -> None:
        if isinstance(event, ProcessStarted):
            self.process = Process()
        elif isinstance(event, SessionStarted):
            self.coverage = event.coverage
            self.process.failure_limit = event.failure_limit
        elif isinstance(event, SessionChecks):
            self.process.has_session_checks = True
        elif isinstance(event, SessionFinished):
            self.process.finished = True
            self.process.at_failure_limit = event.at_failure_limit
        elif isinstance(event, WorkerDied):
            self.failed_outside_tests = True

    def _apply_report(self, event: Report, attempt: Optional[Attempt]) -> None:
        phase, outcome = event.phase, event.outcome
        if attempt is None or phase == "collect":
            self.failed_outside_tests = self.failed_outside_tests or outcome == "failed"
            return
        if outcome == "failed":
            attempt.failed = self._any_failure = True
            attempt.final = attempt.final or phase == "teardown"
        elif outcome == "passed":
            attempt.passed = attempt.passed or phase == "call"
        elif outcome == "skipped":
            attempt.skip_reasons.append(event.message)
            attempt.skipped_in_setup = attempt.skipped_in_setup or phase == "setup"
        attempt.finished = attempt.finished or phase == "teardown"
