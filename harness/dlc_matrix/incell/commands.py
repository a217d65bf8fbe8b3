"""Runs the matrix's `command`. Each command counts as one test, unless it writes a JUnit report."""

import os
import shlex
import time
from functools import partial
from typing import Callable, Dict, Iterator, List

from .junit import ERROR, BadReport, JunitCases, JunitResult, parse_report, read_cases
from .plugins import PACKAGE
from .protocol import (
    METRIC,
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
from .supervisor import Supervisor, describe_exit
from .versions import recheck_versions


def run_commands(job: JobSpec, workdir: str, events: EventWriter, supervisor: Supervisor) -> int:
    tests = ["command::{}[{}]".format(n, " ".join(text.split())[:200]) for n, text in enumerate(job.commands, 1)]
    events.add(ProcessStarted())
    events.add(SessionStarted())
    events.add(Collected(tests=tests))
    failed = False
    junit_outcomes: List[str] = []
    for number, (test, command) in enumerate(zip(tests, job.commands), 1):
        junit = os.path.join(job.results if job.manual else job.scratch, "junit-{}.xml".format(number))
        events.add(CaseStarted(test=test))
        reports = _run_with_retries(job, partial(_run_command, job, supervisor, workdir, test, command, junit, number))
        if all(report.test != test for report in reports):
            events.add(CommandReplaced(test=test))
        for report in reports:
            events.add(report)
            events.add(Report(report.test, "teardown", "passed"))
            failed = failed or report.outcome == "failed"
        junit_outcomes += [report.outcome for report in reports if report.test != test]
        failed = not recheck_versions(job, events, "command {}".format(number)) or failed
    # If the reports contain only skipped tests, a passing setup command must not make the cell pass.
    if junit_outcomes and not failed and "passed" not in junit_outcomes:
        events.add(Problem(code=ProblemCode.NO_TEST_PASSED, message="every test was skipped"))
        failed = True
    events.add(SessionFinished(status=int(failed)))
    events.add(ProcessExited(code=int(failed)))
    return int(failed)


def _run_command(
    job: JobSpec, supervisor: Supervisor, workdir: str, test: str, command: str, junit: str, number: int
) -> List[Report]:
    if os.path.exists(junit):
        os.remove(junit)
    started = time.monotonic()
    code, output = supervisor.run_shell(command, workdir, _build_variables(job, junit), job.test_timeout, test=test)
    command_report = Report(test, "call", "passed", time.monotonic() - started, describe_exit(code))
    if code != 0:
        command_report = command_report._replace(outcome="failed", text=output)
    return (
        _read_junit(junit, command_report, "command{}.".format(number)) if os.path.exists(junit) else [command_report]
    )


def _run_with_retries(job: JobSpec, attempt: Callable[[], List[Report]]) -> List[Report]:
    """Run a command, and retry it if it fails. A retry counts only if every failed case passes in it."""
    reports = attempt()
    failed = {report.test: report.message or "failed" for report in reports if report.outcome == "failed"}
    for _ in range(job.retries if failed else 0):
        again = attempt()
        passed = {report.test for report in again if report.outcome == "passed"}
        if passed.issuperset(failed) and all(report.outcome != "failed" for report in again):
            return [report._replace(flaky=failed.get(report.test) or report.flaky) for report in again]
    return reports


def _build_variables(job: JobSpec, junit: str) -> Dict[str, str]:
    """Return the variables that give a command's pytest the marks and the arguments after `--`."""
    additions = {
        "PYTEST_ADDOPTS": (" ", " ".join(map(shlex.quote, job.pytest_args))),
        "PYTEST_PLUGINS": (",", PACKAGE + ".marks" + ("," + PACKAGE + ".measure_plugin" if job.coverage else "")),
    }
    joined = {
        name: separator.join(filter(None, [os.environ.get(name), text]))
        for name, (separator, text) in additions.items()
    }
    return dict(joined, DLC_MATRIX_JUNIT=junit)


def _read_junit(junit: str, command_report: Report, prefix: str) -> List[Report]:
    """Return the cases of the JUnit report. Add the command's own result if the report hides that it failed."""
    try:
        cases = list(_convert_cases(read_cases(parse_report(junit)), prefix))
    except BadReport as error:
        return [command_report._replace(outcome="failed", message="its JUnit report {}".format(error))]
    except ValueError as error:  # a metric that is not a number
        return [command_report._replace(outcome="failed", message="its JUnit report cannot be read: {}".format(error))]
    if not cases:
        return [command_report._replace(outcome="failed", message="its JUnit report has no test")]
    if command_report.outcome == "failed" and all(case.outcome != "failed" for case in cases):
        cases.append(command_report)
    return cases


def _convert_cases(cases: JunitCases, prefix: str) -> Iterator[Report]:
    for position, (classname, name, seconds) in enumerate(zip(cases.classnames, cases.names, cases.seconds)):
        test = "{}::{}".format((prefix + classname).rstrip("."), name)
        result = cases.results.get(position, JunitResult())
        phase, outcome = ("setup", "failed") if result.outcome == ERROR else ("call", result.outcome)
        text = result.text if outcome == "failed" else ""
        metrics = [(key[len(METRIC) :], float(value)) for key, value in result.properties if key.startswith(METRIC)]
        yield Report(test, phase, outcome, seconds, result.message, text, result.output, metrics, result.flaky)
