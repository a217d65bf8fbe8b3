"""Builds the state of a cell's test run from its events, as they arrive."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import msgspec
from msgspec.structs import replace

from dlc_matrix.incell import protocol
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import (
    DID_NOT_FINISH,
    NOT_REACHED,
    OUTCOME_RANKS,
    Case,
    CaseKind,
    FixtureSetup,
    Outcome,
    Reason,
)
from dlc_matrix.results.recordings import ModelRecording
from dlc_matrix.util.text import first_line
from dlc_matrix.util.tracebacks import find_last_exception


@dataclass
class PytestProcess:
    """One pytest process."""

    session_started: bool = False
    session_status: int | None = None
    exit_code: int | None = None
    # The process was killed because a test timed out. That test is reported, so the exit code is ignored.
    killed_for_timeout: bool = False
    output: str = ""  # the end of its output


@dataclass
class TestRunState:
    __test__ = False  # The name makes pytest take this for a test class.

    installed: dict[str, str] = field(default_factory=dict)
    imported: dict[str, str] = field(default_factory=dict)
    problems: list[Reason] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    launches: list[PytestProcess] = field(default_factory=list)
    dead_workers: int = 0
    gpus_work: bool = False
    # The UUIDs of the GPUs that the GPU check blames, or None unless the check has failed.
    failed_gpus: tuple[str, ...] | None = None
    ended: bool = False
    # These dictionaries serve as ordered sets.
    collected: dict[str, None] = field(default_factory=dict)
    running: dict[str, None] = field(default_factory=dict)
    # The result of each test so far.
    reported: dict[str, Case] = field(default_factory=dict)
    # The tests that have just failed. A reader takes them out, to diagnose them while the other tests run.
    new_failures: deque[Case] = field(default_factory=deque)
    # The tests that were running when their process crashed.
    victims: list[str] = field(default_factory=list)
    # The stack traces of the tests that were running when the cell timed out.
    stack: str = ""
    # The first failure of each test that was tried again, and the tests whose next attempt has not begun.
    retried: dict[str, Case] = field(default_factory=dict)
    awaiting_retry: set[str] = field(default_factory=set)
    # The exception of each file or directory that pytest could not collect.
    collection_errors: dict[str, str] = field(default_factory=dict)
    # Each test's recordings by name. A worker writes them itself, so they may come before the test's other events.
    recordings: dict[str, dict[str, ModelRecording]] = field(default_factory=dict)
    # For a part of a split cell: each division of the tests that it made, and what a later division needs.
    divisions: list[Sequence[Sequence[str]]] = field(default_factory=list)
    setups: list[FixtureSetup] = field(default_factory=list)
    skipped_threshold: float = 0.0
    on_host: bool = False  # whether the cell runs outside a container
    mask: Callable[[str], str] = str
    # Called with the fields of each `Printed` event.
    printed: Callable[[str, str, bool], None] = lambda *_: None
    on_gpus_work: Callable[[], None] = lambda: None

    def read(self, line: bytes) -> bool:
        """Apply one line. Return False if it is not an event, such as a partial line from a killed process."""
        try:
            # Text is masked now, before anything can shorten a secret. Test ids are masked in the final result.
            self._apply(protocol.parse_event(line, self.mask))
        except (ValueError, KeyError, TypeError, IndexError, AttributeError):
            return False
        return True

    @property
    def unreached(self) -> list[str]:
        return [test for test in self.collected if test not in self.reported and test not in self.running]

    def cases(self, why_stopped: str) -> tuple[Case, ...]:
        """Return a case for every test that was collected or reported."""
        reported, message = self.reported, f"{NOT_REACHED}: {why_stopped}"
        unreached = partial(Case, outcome=Outcome.SKIPPED, message=message, kind=CaseKind.NOT_REACHED)
        cases = {test: reported.get(test) or unreached(test) for test in self.collected}
        cases |= reported
        for test in self.running:
            message = f"{DID_NOT_FINISH}: {why_stopped}"
            unfinished = Case(test, Outcome.ERROR, message=message, text=self.stack, kind=CaseKind.UNFINISHED)
            cases[test] = _merge_cases(self.reported.get(test), unfinished)
        for test in self.recordings.keys() & cases.keys():
            cases[test] = replace(cases[test], recordings=tuple(self.recordings[test].values()))
        return tuple(cases.values())

    def _apply(self, event: protocol.Event) -> None:
        match event:
            case protocol.Collected():
                self.collected |= dict.fromkeys(map(sys.intern, event.tests))
            case protocol.CaseStarted():
                self.running[event.test] = None
                if event.rerun or event.test in self.awaiting_retry:
                    self.reported.pop(event.test, None)
                    self.awaiting_retry.discard(event.test)
            case protocol.CasePassed():
                self._add(Case(sys.intern(event.test), Outcome.PASSED, event.seconds), finished=True)
            case protocol.Report():
                self._apply_report(event)
            case protocol.CaseDied():
                self._apply_death(event)
            case protocol.ModelRecorded():
                recording = msgspec.convert(event.recording, ModelRecording)
                self.recordings.setdefault(event.test, {})[recording.name] = recording
            case protocol.CommandReplaced():
                del self.running[event.test], self.collected[event.test]
            case protocol.Retry():
                self._apply_retry(event.failed, event.repeated)
            case _:
                self._apply_process_event(event)

    def _apply_process_event(self, event: protocol.Event) -> None:
        match event:
            case protocol.ProcessStarted():
                self.launches.append(PytestProcess())
            case protocol.SessionStarted():
                self.launches[-1].session_started = True
            case protocol.WorkerDied():
                self.dead_workers += 1
            case protocol.SessionFinished():
                self.launches[-1].session_status = event.status
            case protocol.ProcessExited():
                self.launches[-1].exit_code = event.code
                self.launches[-1].output = event.output
            case protocol.GpuCheckPassed():
                self.gpus_work = True
                self.on_gpus_work()
            case protocol.GpuCheckFailed():
                self.failed_gpus = tuple(event.gpus)
            case _:
                self._apply_cell_event(event)

    def _apply_cell_event(self, event: protocol.Event) -> None:
        """AlwaysSkipped and SessionChecks are ignored here, because only the cell's own retries need them."""
        match event:
            case protocol.Installed():
                self.installed.update(event.versions)
            case protocol.Imported():
                self.imported.update(event.versions)
            case protocol.Problem():
                self.problems.append(Reason(ReasonCode(event.code), event.message))
            case protocol.Note():
                self.notes.append(event.message)
            case protocol.TimeoutStack():
                self.stack = event.text
            case protocol.Printed():
                self.printed(event.part, event.lines, event.replaces)
            case protocol.Divided():
                self.divisions.append([list(map(str, part)) for part in event.parts])
            case protocol.SharedSetup():
                self.setups.append(FixtureSetup(event.test, event.scope, event.fixture, float(event.seconds)))
            case protocol.ThresholdSkipped():
                self.skipped_threshold = float(event.percent)
            case protocol.CellEnded():
                self.ended = True

    def _apply_retry(self, failed: Sequence[str], repeated: Sequence[str]) -> None:
        self.retried = {test: self.reported[test] for test in failed} | self.retried
        self.awaiting_retry.update(failed, repeated)
        for test in repeated:
            # A failure may have caused the skip, so the test counts as not reached until it has run again.
            if test in self.reported and self.reported[test].outcome is Outcome.SKIPPED:
                del self.reported[test]

    def _apply_death(self, event: protocol.CaseDied) -> None:
        test, limit = event.test, event.exceeded_timeout
        how = f"it ran past the test-timeout of {limit:g}s" if limit else "its process died"
        case = Case(test, Outcome.ERROR, float(limit), f"{DID_NOT_FINISH}: {how}", event.text, kind=CaseKind.UNFINISHED)
        self.reported[test] = _merge_cases(self.reported.get(test), case)
        self.running.pop(test, None)
        if not limit:
            self.victims.append(test)
        self.launches[-1].killed_for_timeout |= bool(limit and event.main_process)

    def _apply_report(self, event: protocol.Report) -> None:
        test, phase, pytest_outcome = event.test, event.phase, event.outcome
        if phase == "subtest" and pytest_outcome != "failed":
            return  # the test's own report says whether it passed or was skipped
        if pytest_outcome == "failed":
            outcome = Outcome.FAILED if phase in ("call", "subtest") else Outcome.ERROR
        else:
            # Only a passed call is a pass. A passed setup or teardown, or a plugin's "rerun", gets the lowest outcome.
            outcome = Outcome.PASSED if (pytest_outcome, phase) == ("passed", "call") else Outcome.SKIPPED
        message = event.message if pytest_outcome in ("failed", "skipped") else ""
        if pytest_outcome == "failed" and phase == "collect":
            raised = find_last_exception(event.text)
            self.collection_errors[test] = str(raised) if raised else first_line(message)
            message = raised.exception if raised else message
        if pytest_outcome == "failed" and phase in ("collect", "setup", "teardown"):
            message = f"in {phase}: {message}"
        metrics = tuple((name, float(value)) for name, value in event.metrics)
        case = Case(test, outcome, event.seconds, message, event.text, event.output, metrics, event.flaky)
        if phase == "collect":
            self.reported[test] = case  # each xdist worker reports the same collection error
        else:
            self._add(case, finished=phase == "teardown")

    def _add(self, case: Case, *, finished: bool) -> None:
        test = case.id
        self.reported[test] = case = _merge_cases(self.reported.get(test), case)
        if finished:
            self.running.pop(test, None)
            if case.outcome.failing:
                self.new_failures.append(case)
            if test in self.retried:
                self.reported[test] = _resolve_retry(self.retried[test], self.reported[test])


def _resolve_retry(first: Case, last: Case) -> Case:
    """Return the result of a retried test. A retry that is skipped leaves the first failure in place."""
    if last.outcome is Outcome.PASSED:
        return replace(last, flaky=first.message or "failed", text=first.text)
    return last if last.outcome.failing else first


def _merge_cases(earlier: Case | None, later: Case) -> Case:
    if earlier is None:
        return later
    worst = max(earlier, later, key=lambda case: (OUTCOME_RANKS[case.outcome], bool(case.message)))
    return replace(
        worst,
        seconds=earlier.seconds + later.seconds,
        text="\n\n".join(filter(None, [earlier.text, later.text])),
        # pytest repeats the output and the metrics so far in each report.
        output=later.output or earlier.output,
        metrics=later.metrics or earlier.metrics,
    )
