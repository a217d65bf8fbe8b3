"""The matrix's `command`: each is one test, by its exit code, unless it writes a JUnit report."""

import os
import shlex
import time
from functools import partial
from typing import Callable, Dict, List

from .junit import ERROR, BadReport, JunitCase, parse_report, read_cases
from .plugins import PACKAGE
from .processes import Supervisor, ended_with
from .protocol import (
    CaseStarted,
    Collected,
    CommandReplaced,
    EventWriter,
    JobSpec,
    Problem,
    ProblemCode,
    ProcessExited,
    ProcessStarted,
    Report,
    SessionFinished,
    SessionStarted,
)
from .versions import still_as_locked

_METRIC = "metric:"


def run_commands(job: JobSpec, workdir: str, events: EventWriter, supervisor: Supervisor) -> int:
    tests = ["command::{}[{}]".format(n, " ".join(text.split())[:200]) for n, text in enumerate(job.commands, 1)]
    events.add(ProcessStarted())
    events.add(SessionStarted())
    events.add(Collected(tests=tests))
    failed = False
    in_junit: List[str] = []
    for number, (test, command) in enumerate(zip(tests, job.commands), 1):
        junit = os.path.join(job.results if job.manual else job.scratch, "junit-{}.xml".format(number))
        events.add(CaseStarted(test=test))
        reports = _with_retries(job, partial(_attempt, job, supervisor, workdir, test, command, junit, number))
        if all(report.test != test for report in reports):
            events.add(CommandReplaced(test=test))
        for report in reports:
            events.add(report)
            events.add(Report(report.test, "teardown", "passed"))
            failed = failed or report.outcome == "failed"
        in_junit += [report.outcome for report in reports if report.test != test]
        failed = not still_as_locked(job, events, "command {}".format(number)) or failed
    # A command that only prepares something must not make up for reports in which no test ran.
    if in_junit and not failed and "passed" not in in_junit:
        events.add(Problem(code=ProblemCode.NO_TEST_PASSED, message="every test was skipped"))
        failed = True
    events.add(SessionFinished(status=int(failed)))
    events.add(ProcessExited(code=int(failed)))
    return int(failed)


def _attempt(
    job: JobSpec, supervisor: Supervisor, workdir: str, test: str, command: str, junit: str, number: int
) -> List[Report]:
    if os.path.exists(junit):
        os.remove(junit)
    started = time.monotonic()
    code, printed = supervisor.shell(command, workdir, _variables(job, junit), job.test_timeout, test=test)
    own = Report(test, "call", "passed", time.monotonic() - started, ended_with(code))
    if code != 0:
        own = own._replace(outcome="failed", text=printed)
    return _told_by(junit, own, "command{}.".format(number)) if os.path.exists(junit) else [own]


def _with_retries(job: JobSpec, attempt: Callable[[], List[Report]]) -> List[Report]:
    """A retry counts only if each case that had failed passes in it."""
    reports = attempt()
    failed = {report.test: report.message or "failed" for report in reports if report.outcome == "failed"}
    for _ in range(job.retries if failed else 0):
        again = attempt()
        passed = {report.test for report in again if report.outcome == "passed"}
        if passed.issuperset(failed) and all(report.outcome != "failed" for report in again):
            return [report._replace(flaky=failed.get(report.test) or report.flaky) for report in again]
    return reports


def _variables(job: JobSpec, junit: str) -> Dict[str, str]:
    """A command that runs pytest has the marks, and the arguments from the command line."""
    more = {
        "PYTEST_ADDOPTS": (" ", " ".join(map(shlex.quote, job.pytest_args))),
        "PYTEST_PLUGINS": (",", PACKAGE + ".marks"),
    }
    joined = {name: sign.join(filter(None, [os.environ.get(name), text])) for name, (sign, text) in more.items()}
    return dict(joined, DLC_MATRIX_JUNIT=junit)


def _told_by(junit: str, own: Report, prefix: str) -> List[Report]:
    """The report's cases, and the command's own where the report would hide that it failed."""
    try:
        cases = [_report_of_case(case, prefix) for case in read_cases(parse_report(junit))]
    except BadReport as error:
        return [own._replace(outcome="failed", message="its JUnit report {}".format(error))]
    except ValueError as error:  # a metric that is not a number
        return [own._replace(outcome="failed", message="its JUnit report cannot be read: {}".format(error))]
    if not cases:
        return [own._replace(outcome="failed", message="its JUnit report has no test")]
    if own.outcome == "failed" and all(case.outcome != "failed" for case in cases):
        cases.append(own)
    return cases


def _report_of_case(case: JunitCase, prefix: str) -> Report:
    test = "{}::{}".format((prefix + case.classname).rstrip("."), case.name)
    phase, outcome = ("setup", "failed") if case.outcome == ERROR else ("call", case.outcome)
    text = case.text if outcome == "failed" else ""
    metrics = [(name[len(_METRIC) :], float(value)) for name, value in case.properties if name.startswith(_METRIC)]
    return Report(test, phase, outcome, case.seconds, case.message, text, case.output, metrics, case.flaky)
