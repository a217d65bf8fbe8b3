"""Builds the state of a cell's test run from its events, as they arrive."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import DID_NOT_FINISH, NOT_REACHED, Case, CaseKind, Outcome, Reason
from dlc_matrix.util.text import first_line
from dlc_matrix.util.tracebacks import find_last_exception

_RANK = {outcome: rank for rank, outcome in enumerate(Outcome)}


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
    launches: list[PytestProcess] = field(default_factory=list)
    dead_workers: int = 0
    gpus_work: bool = False
    ended: bool = False
    # These dictionaries serve as ordered sets.
    collected: dict[str, None] = field(default_factory=dict)
    running: dict[str, None] = field(default_factory=dict)
    # The result of each test so far.
    reported: dict[str, Case] = field(default_factory=dict)
    # The tests that were running when their process crashed.
    victims: list[str] = field(default_factory=list)
    # The stack traces of the tests that were running when the cell timed out.
    stack: str = ""
    # The first failure of each test that was tried again, and the tests whose next attempt has not begun.
    retried: dict[str, Case] = field(default_factory=dict)
    awaiting_retry: set[str] = field(default_factory=set)
    # The exception of each file or directory that pytest could not collect.
    collection_errors: dict[str, str] = field(default_factory=dict)
    on_host: bool = False  # whether the cell runs outside a container
    mask: Callable[[str], str] = str
    # Called with the fields of each `Printed` event.
    printed: Callable[[str, str, bool], None] = lambda *_: None

    def read(self, line: bytes) -> bool:
        """Apply one line. Return False if it is not an event, such as a partial line from a killed process."""
        try:
            event = json.loads(line)
            # Text is masked before anything shortens it. Ids stay whole until the result is made.
            event |= {key: self.mask(event[key]) for key in ("message", "text", "output", "flaky") if key in event}
            self._apply(event["event"], event)
        except (ValueError, KeyError, TypeError, IndexError, AttributeError):
            return False
        return True

    @property
    def unreached(self) -> list[str]:
        return [test for test in self.collected if test not in self.reported and test not in self.running]

    def cases(self, why_stopped: str) -> tuple[Case, ...]:
        """Return a case for every test that was collected or reported."""
        cases = {
            test: Case(test, Outcome.SKIPPED, message=f"{NOT_REACHED}: {why_stopped}", kind=CaseKind.NOT_REACHED)
            for test in self.collected
        }
        cases |= self.reported
        for test in self.running:
            message = f"{DID_NOT_FINISH}: {why_stopped}"
            unfinished = Case(test, Outcome.ERROR, message=message, text=self.stack, kind=CaseKind.UNFINISHED)
            cases[test] = _merge_cases(self.reported.get(test), unfinished)
        return tuple(cases.values())

    def _apply(self, kind: str, event: dict[str, Any]) -> None:
        if kind == "report":
            self._report(event)
        elif kind == "start":
            self.running[event["test"]] = None
            if event.get("rerun") or event["test"] in self.awaiting_retry:
                self.reported.pop(event["test"], None)
                self.awaiting_retry.discard(event["test"])
        elif kind == "died":
            self._died(event)
        elif kind == "retry":
            self._retry(event["tests"], event["repeated"])
        elif kind == "printed":
            self.printed(event["part"], event["lines"], event["replaces"])
        elif kind == "stack":
            self.stack = event["text"]
        elif kind == "replaced":  # a command, by the cases of its report
            self.running.pop(event["test"])
            self.collected.pop(event["test"])
        elif kind == "collected":
            self.collected |= dict.fromkeys(event["tests"])
        elif kind in ("installed", "imported"):
            getattr(self, kind).update(event["versions"])
        elif kind == "problem":
            self.problems.append(Reason(ReasonCode(event["code"]), event["message"]))
        else:
            self._process(kind, event)

    def _process(self, kind: str, event: dict[str, Any]) -> None:
        if kind == "launch":
            self.launches.append(PytestProcess())
        elif kind == "session":
            self.launches[-1].session_started = True
        elif kind == "finish":
            self.launches[-1].session_status = event["status"]
        elif kind == "exit":
            self.launches[-1].exit_code = event["code"]
            self.launches[-1].output = event.get("output", "")
        elif kind == "worker-died":
            self.dead_workers += 1
        elif kind == "gpus-work":
            self.gpus_work = True
        elif kind == "end":
            self.ended = True
        elif kind not in ("always-skipped", "session-checks"):  # these are for the entry script
            raise KeyError(kind)

    def _retry(self, failed: list[str], repeated: list[str]) -> None:
        self.retried = {test: self.reported[test] for test in failed} | self.retried
        self.awaiting_retry.update(failed, repeated)
        for test in repeated:
            # A failure may have caused the skip, so the test counts as not reached until it has run again.
            if test in self.reported and self.reported[test].outcome is Outcome.SKIPPED:
                del self.reported[test]

    def _died(self, event: dict[str, Any]) -> None:
        test, limit = event["test"], event["timed_out"]
        how = f"it ran past the test-timeout of {limit:g}s" if limit else "its process died"
        case = Case(
            test, Outcome.ERROR, float(limit), f"{DID_NOT_FINISH}: {how}", event["text"], kind=CaseKind.UNFINISHED
        )
        self.reported[test] = _merge_cases(self.reported.get(test), case)
        self.running.pop(test, None)
        if not limit:
            self.victims.append(test)
        self.launches[-1].killed_for_timeout |= bool(limit and event.get("alone"))

    def _report(self, event: dict[str, Any]) -> None:
        test, phase, said = event["test"], event["phase"], event["outcome"]
        if phase == "subtest" and said != "failed":
            return  # the test's own report says whether it passed or was skipped
        if said == "failed":
            outcome = Outcome.FAILED if phase in ("call", "subtest") else Outcome.ERROR
        else:
            # Only a passed call is a pass. A passed setup or teardown, or a plugin's "rerun", gets the lowest outcome.
            outcome = Outcome.PASSED if (said, phase) == ("passed", "call") else Outcome.SKIPPED
        message = event["message"] if said in ("failed", "skipped") else ""
        if said == "failed" and phase == "collect":
            raised = find_last_exception(event["text"])
            self.collection_errors[test] = str(raised) if raised else first_line(message)
            message = raised.exception if raised else message
        if said == "failed" and phase in ("collect", "setup", "teardown"):
            message = f"in {phase}: {message}"
        metrics = tuple((name, float(value)) for name, value in event["metrics"])
        case = Case(
            test, outcome, event["seconds"], message, event["text"], event["output"], metrics, event.get("flaky", "")
        )
        earlier = self.reported.get(test)
        # Each xdist worker reports the same collection error.
        self.reported[test] = case if phase == "collect" else _merge_cases(earlier, case)
        if phase == "teardown":
            self.running.pop(test, None)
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
    worst = max(earlier, later, key=lambda case: (_RANK[case.outcome], bool(case.message)))
    return replace(
        worst,
        seconds=earlier.seconds + later.seconds,
        text="\n\n".join(filter(None, [earlier.text, later.text])),
        # pytest repeats the output and the metrics so far in each report.
        output=later.output or earlier.output,
        metrics=later.metrics or earlier.metrics,
    )
