"""Runs pytest, and restarts it after a crash or for a retry, until every test has an outcome."""

import os
from typing import List, Optional, Set

from . import stacks
from .plugins import PACKAGE
from .protocol import (
    CaseDied,
    EventWriter,
    JobSpec,
    LaunchSpec,
    ProcessExited,
    ProcessStarted,
    Retry,
    relative_to_code,
    save_launch,
)
from .retries import Retries
from .supervisor import Supervisor, remove_stale_extension_locks
from .tally import Tally

FAILED, INTERRUPTED, INTERNAL_ERROR, USAGE_ERROR, NO_TESTS = 1, 2, 3, 4, 5
# A broken fixture may crash every test, and each start-up takes seconds.
MAX_CRASHES = 10


class PytestRun:
    """One pass over the tests. In a manual run, `report` is the base name of its JUnit files."""

    def __init__(self, job: JobSpec, events: EventWriter, supervisor: Supervisor, workdir: str, report: str) -> None:
        self._job = job
        self._events = events
        self._supervisor = supervisor
        self._workdir = workdir
        self._report = report
        self._tally = Tally(job)
        self._retries = Retries(job.retries, self._tally)
        self._launches = 0
        self._deaths = 0
        # The tests that failed and have not passed since.
        self._failing: Set[str] = set()

    @property
    def measured_coverage(self) -> bool:
        return self._tally.coverage

    def run(self, options: List[str], gpu_pass: Optional[str] = None) -> int:
        tally = self._tally
        tests: Optional[Set[str]] = None
        error = 0
        while tests is None or tests:
            code = self._launch([*options, "--cov-append"] if tally.coverage else options, tests, gpu_pass)
            tally.read()
            died = not tally.process.finished and bool(tally.running)
            if died:
                self._record_death()
            self._retries.record_process()
            self._update_failing()
            tests = self._choose_next_tests(code, died)
            if not (died and tests) and (self._launches == 1 or code != NO_TESTS):
                error = error or code
        failed = self._failing or tally.failed_outside_tests or (self._launches > 1 and tally.unreached)
        return FAILED if failed and error in (0, NO_TESTS) else error

    def _update_failing(self) -> None:
        attempts = self._tally.attempts
        passed = {test for test, attempt in attempts.items() if attempt.passed}
        self._failing = (self._failing - passed) | self._tally.failed

    def _choose_next_tests(self, code: int, died: bool) -> Set[str]:
        tally, process = self._tally, self._tally.process
        limit = process.failure_limit
        if self._deaths > MAX_CRASHES or (tally.running and not process.at_failure_limit):
            return set()
        if died and tally.unreached and not (limit and len(tally.failed) >= limit):
            print("\ndlc-matrix: running the remaining tests in a new process", flush=True)
            return tally.unreached
        stopped_early = died or process.at_failure_limit
        if not stopped_early and (not process.finished or code in (INTERRUPTED, INTERNAL_ERROR, USAGE_ERROR)):
            return set()
        failed = self._retries.pending
        if limit and len(tally.failed - failed) >= limit:
            return set()
        to_repeat = self._retries.start_retry()
        if not to_repeat:
            return set()
        unreached = tally.unreached if stopped_early else set()
        if failed:
            print("\ndlc-matrix: retrying the failed tests in a new process", flush=True)
        else:
            print(
                "\ndlc-matrix: a skipped test may need tests that the retry left out, so all of them run again",
                flush=True,
            )
        self._events.add(Retry(failed=sorted(failed), repeated=sorted(to_repeat - failed)))
        tally.forget(to_repeat)
        return to_repeat | unreached

    def _record_death(self) -> None:
        self._deaths += 1
        timed_out, stack = stacks.read_after_death(self._job, "main")
        print("\n" + stack, flush=True)
        limit = self._job.test_timeout if timed_out else 0
        for test in sorted(self._tally.running):
            self._events.add(CaseDied(test=test, exceeded_timeout=limit, text=stack, main_process=True))
        self._tally.read()

    def _launch(self, options: List[str], tests: Optional[Set[str]], gpu_pass: Optional[str]) -> int:
        job = self._job
        self._launches += 1
        launch = LaunchSpec(
            tests=None if tests is None else sorted(tests),
            gpu_pass=gpu_pass,
            earlier_failures=len(self._tally.failed),
            retry_pending=bool(self._retries.pending),
            no_retries_left=sorted(self._retries.exhausted),
        )
        save_launch(job, launch)
        # If dlc-matrix is installed in the cell, its own copy of the marks plugin must not load as well.
        command = ["-m", "pytest", "-p", "no:dlc_matrix", "-p", PACKAGE + ".marks", "-p", PACKAGE + ".recorder"]
        if job.tests and job.command_line_args:
            command += ["-p", PACKAGE + ".selection"]
        if job.last_failed:
            command += ["-p", PACKAGE + ".last_failed"]
        if job.parts > 1:
            command += ["-p", PACKAGE + ".split"]
        if job.coverage:
            command += ["-p", PACKAGE + ".measure_plugin"]
        if job.reads_metrics:
            command += ["-p", PACKAGE + ".printing"]
        if job.manual:
            suffix = "-{}".format(self._launches) if self._launches > 1 else ""
            junit = "{}{}.xml".format(self._report, suffix)
            command.append("--junitxml=" + os.path.join(job.results, junit))
        stacks.delete_files(job)
        remove_stale_extension_locks(job)
        self._events.add(ProcessStarted())
        code, output = self._supervisor.run_python([*command, *options, *job.pytest_args], self._workdir)
        self._events.add(ProcessExited(code=code, output=relative_to_code(job, output)))
        return code if code >= 0 else 128 - code
