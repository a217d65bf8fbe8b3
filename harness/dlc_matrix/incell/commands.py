"""The matrix's `command`: each is one test, by its exit code, unless it writes a JUnit report."""

import os
import shlex
import time
from functools import partial
from typing import Any, Callable, Dict, List

from .job import Events, Job
from .junit import ERROR, BadReport, JunitCase, parse_report, read_cases
from .plugins import PACKAGE
from .processes import Supervisor, ended_with
from .versions import still_as_locked

_METRIC = "metric:"
Reports = List[Dict[str, Any]]


def run_commands(job: Job, workdir: str, events: Events, supervisor: Supervisor) -> int:
    tests = ["command::{}[{}]".format(n, " ".join(text.split())[:200]) for n, text in enumerate(job["commands"], 1)]
    events.add("launch")
    events.add("session")
    events.add("collected", tests=tests)
    failed = False
    in_junit: List[str] = []
    for number, (test, command) in enumerate(zip(tests, job["commands"]), 1):
        junit = os.path.join(job["results"] if job["by_hand"] else job["scratch"], "junit-{}.xml".format(number))
        events.add("start", test=test)
        reports = _with_retries(job, partial(_attempt, job, supervisor, workdir, test, command, junit, number))
        if all(report["test"] != test for report in reports):
            events.add("replaced", test=test)
        for report in reports:
            events.add("report", **report)
            events.add("report", **_report(report["test"], "teardown", "passed"))
            failed = failed or report["outcome"] == "failed"
        in_junit += [report["outcome"] for report in reports if report["test"] != test]
        failed = not still_as_locked(job, events, "command {}".format(number)) or failed
    # A command that only prepares something must not make up for reports in which no test ran.
    if in_junit and not failed and "passed" not in in_junit:
        events.add("problem", code="no-test-passed", message="every test was skipped")
        failed = True
    events.add("finish", status=int(failed))
    events.add("exit", code=int(failed))
    return int(failed)


def _attempt(
    job: Job, supervisor: Supervisor, workdir: str, test: str, command: str, junit: str, number: int
) -> Reports:
    if os.path.exists(junit):
        os.remove(junit)
    started = time.monotonic()
    code, printed = supervisor.shell(command, workdir, _variables(job, junit), job["test_timeout"], test=test)
    outcome = "passed" if code == 0 else "failed"
    own = _report(test, "call", outcome, time.monotonic() - started, ended_with(code), printed)
    return _told_by(junit, own, "command{}.".format(number)) if os.path.exists(junit) else [own]


def _with_retries(job: Job, attempt: Callable[[], Reports]) -> Reports:
    """A retry counts only if each case that had failed passes in it."""
    reports = attempt()
    failed = {report["test"]: report["message"] or "failed" for report in reports if report["outcome"] == "failed"}
    for _ in range(job["retries"] if failed else 0):
        again = attempt()
        passed = {report["test"] for report in again if report["outcome"] == "passed"}
        if passed.issuperset(failed) and all(report["outcome"] != "failed" for report in again):
            return [dict(report, flaky=failed.get(report["test"]) or report.get("flaky", "")) for report in again]
    return reports


def _variables(job: Job, junit: str) -> Dict[str, str]:
    """A command that runs pytest has the marks, and the arguments from the command line."""
    more = {
        "PYTEST_ADDOPTS": (" ", " ".join(map(shlex.quote, job["pytest"]))),
        "PYTEST_PLUGINS": (",", PACKAGE + ".marks"),
    }
    joined = {name: sign.join(filter(None, [os.environ.get(name), text])) for name, (sign, text) in more.items()}
    return dict(joined, DLC_MATRIX_JUNIT=junit)


def _told_by(junit: str, own: Dict[str, Any], prefix: str) -> Reports:
    """The report's cases, and the command's own where the report would hide that it failed."""
    try:
        cases = [_report_of_case(case, prefix) for case in read_cases(parse_report(junit))]
    except BadReport as error:
        return [dict(own, outcome="failed", message="its JUnit report {}".format(error))]
    except ValueError as error:  # a metric that is not a number
        return [dict(own, outcome="failed", message="its JUnit report cannot be read: {}".format(error))]
    if not cases:
        return [dict(own, outcome="failed", message="its JUnit report has no test")]
    hidden = own["outcome"] == "failed" and all(case["outcome"] != "failed" for case in cases)
    return cases + [own] * hidden


def _report_of_case(case: JunitCase, prefix: str) -> Dict[str, Any]:
    test = "{}::{}".format((prefix + case.classname).rstrip("."), case.name)
    phase, outcome = ("setup", "failed") if case.outcome == ERROR else ("call", case.outcome)
    report = _report(test, phase, outcome, case.seconds, case.message, case.text)
    metrics = [(name[len(_METRIC) :], float(value)) for name, value in case.properties if name.startswith(_METRIC)]
    return dict(report, metrics=metrics, output=case.output, flaky=case.flaky)


def _report(
    test: str, phase: str, outcome: str, seconds: float = 0, message: str = "", text: str = ""
) -> Dict[str, Any]:
    text = text if outcome == "failed" else ""
    told = {"outcome": outcome, "seconds": seconds, "message": message, "text": text}
    return {"test": test, "phase": phase, **told, "output": "", "metrics": []}
