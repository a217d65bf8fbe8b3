"""The pytest plugin that streams results as events. pytest writes its own report only if it exits normally."""

import os
import time
from typing import Any, Dict, Iterator, List, Optional, Set, Tuple

import pytest

from . import continuation, distributions, stacks
from .protocol import (
    GPUS_WORK_FILE,
    METRIC,
    CaseDied,
    CasePassed,
    CaseStarted,
    Collected,
    EventWriter,
    Imported,
    JobSpec,
    LaunchSpec,
    Problem,
    ProblemCode,
    Report,
    SessionFinished,
    SessionStarted,
    WorkerDied,
    load_launch,
    load_plugin_job,
    relative_to_code,
    scratch_path,
)

_MAX_TEXT_LENGTH = 32_000
_PHASES = ("setup", "call", "teardown")
# The report of a phase that passed as quickly as this is held back, so a crash loses at most this much of a duration.
_QUICK_SECONDS = 0.01


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: "pytest.Config") -> None:
    continuation.resume(config, load_launch(load_plugin_job()))


def pytest_configure(config: "pytest.Config") -> None:
    job = load_plugin_job()
    launch = load_launch(job)
    config.pluginmanager.register(continuation.RemainingTests(job, launch), "dlc-matrix-remaining-tests")
    config.pluginmanager.register(
        _ProcessMonitor(job, getattr(config, "workerinput", {}).get("workerid", "main")), "dlc-matrix-monitor"
    )
    # xdist's controller gets every worker's reports, and outlives a worker that crashes.
    if not hasattr(config, "workerinput"):
        failures = continuation.FailureTracker(job, launch)
        config.pluginmanager.register(failures, "dlc-matrix-failures")
        config.pluginmanager.register(_Recorder(job, launch, failures), "dlc-matrix-recorder")


class _ProcessMonitor:
    """Delays the tests until the GPU check has passed, records stack traces, and reports imported versions.

    It is registered in every process that runs tests.
    """

    def __init__(self, job: JobSpec, worker: str) -> None:
        self._job = job
        self._events = EventWriter(job)
        self._stack = stacks.StackFile(job, worker)
        self._reported_versions: object = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self._stack.begin_test()
        yield
        self._stack.end_test()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._report_imports()
        # If the check fails, the entry script kills this process.
        while self._job.gpus and not os.path.exists(scratch_path(self._job, GPUS_WORK_FILE)):
            time.sleep(0.05)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._report_imports()

    def _report_imports(self) -> None:
        found, shadowed = distributions.collect_imported(self._job.packages)
        if found != self._reported_versions:
            self._reported_versions = found
            self._events.add(Imported(versions=found))
            if shadowed:
                self._events.add(Problem(code=ProblemCode.WRONG_VERSION, message="; ".join(shadowed)))


class _Recorder:
    def __init__(self, job: JobSpec, launch: LaunchSpec, failures: continuation.FailureTracker) -> None:
        self._job = job
        self._launch = launch
        self._events = EventWriter(job)
        self._failures = failures
        self._collected: Optional[List[str]] = None
        self._dead_workers: Set[str] = set()
        # The tests that pytest-rerunfailures is about to start again.
        self._reruns: Set[str] = set()
        # The durations of each running test's phases that are not reported yet. Most tests then need only one event.
        self._held: Dict[str, List[float]] = {}

    def pytest_sessionstart(self, session: "pytest.Session") -> None:
        limit = continuation.get_failure_limit(session.config)
        self._events.add(
            SessionStarted(
                coverage=session.config.pluginmanager.hasplugin("_cov"),
                failure_limit=limit + self._launch.earlier_failures if limit else 0,
            )
        )

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._report(report, "collect")

    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        self._collect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: List[str]) -> None:
        self._collect(list(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        rerun = nodeid in self._reruns and not self._failures.still_counts(nodeid)
        self._reruns.discard(nodeid)
        self._release(nodeid)
        self._events.add(CaseStarted(test=nodeid, rerun=rerun))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if self._hold(report):
            return
        self._release(report.nodeid)
        if report.outcome == "rerun":
            self._reruns.add(report.nodeid)
        if report.when != "???":
            self._report(report, "subtest" if hasattr(report, "context") else report.when)
            return
        # This is how xdist reports the death of a worker, and pytest-forked that of its child process.
        worker = report.node.gateway.id if hasattr(report, "node") else "main"
        if worker in self._dead_workers:
            timed_out, stack = stacks.read_after_death(self._job, worker)
            report.longrepr = "{}\n{}".format(report.longrepr, stack)
            limit = self._job.test_timeout if timed_out else 0
            self._events.add(CaseDied(test=report.nodeid, exceeded_timeout=limit, text=stack))
        else:
            report.longrepr = "{}\n{}".format(report.longrepr, stacks.read_after_child_death(self._job, worker))
            self._report(report, "call")
            self._events.add(Report(report.nodeid, "teardown", "passed"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if not error:
            return
        self._dead_workers.add(node.gateway.id)
        if not stacks.read_after_death(self._job, node.gateway.id)[0]:
            self._failures.worker_crashed()
            self._events.add(WorkerDied(message=str(error)))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Iterator[None]:
        yield
        for test in list(self._held):
            self._release(test)
        self._events.add(SessionFinished(status=int(exitstatus), at_failure_limit=self._failures.at_failure_limit))

    def _hold(self, report: Any) -> bool:
        """Return whether the report needs no event of its own."""
        if report.outcome != "passed" or hasattr(report, "context") or _list_metrics(report):
            return False
        test, seconds = report.nodeid, getattr(report, "duration", 0)
        durations = self._held.get(test, [])
        if report.when != _PHASES[len(durations)] or not isinstance(seconds, (int, float)):
            return False
        if report.when == "teardown":
            self._events.add(CasePassed(test, sum(self._held.pop(test)) + seconds))
        elif seconds < _QUICK_SECONDS:
            self._held[test] = [*durations, seconds]
        else:
            return False
        return True

    def _release(self, test: str) -> None:
        for phase, seconds in zip(_PHASES, self._held.pop(test, ())):
            self._events.add(Report(test, phase, "passed", seconds))

    def _collect(self, ids: List[str]) -> None:
        if ids != self._collected:  # every worker sends the same list
            self._collected = ids
            self._events.add(Collected(tests=ids))

    def _report(self, report: Any, phase: str) -> None:
        failed = report.outcome == "failed"
        text = report.longreprtext if failed else ""
        self._events.add(
            Report(
                test=report.nodeid,
                phase=phase,
                outcome=report.outcome,
                seconds=0 if phase == "subtest" else getattr(report, "duration", 0),  # the parent test includes it
                message=_truncate(_extract_message(report), 2000),
                text=_truncate(relative_to_code(self._job, text) if phase == "collect" else text),
                output=_truncate("".join("--- {} ---\n{}\n".format(*section) for section in report.sections))
                if failed
                else "",
                metrics=_list_metrics(report),
            )
        )


def _list_metrics(report: Any) -> List[Tuple[str, float]]:
    properties = getattr(report, "user_properties", ())
    return [(pair[0][len(METRIC) :], pair[1]) for pair in properties if str(pair[0]).startswith(METRIC)]


def _extract_message(report: Any) -> str:
    if report.skipped and hasattr(report, "wasxfail"):
        return "expected failure: {}".format(report.wasxfail).rstrip(": ")
    if isinstance(report.longrepr, (tuple, list)):
        reason = str(report.longrepr[2])
        return reason[len("Skipped: ") :] if reason.startswith("Skipped: ") else reason
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash:
        return str(crash.message)
    lines = str(report.longrepr or "").strip().splitlines()
    if lines and lines[-1].endswith((": DocTestFailure", ": UnexpectedException")):
        return _describe_doctest_failure(lines)
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return str(errors[-1] if errors else lines[0] if lines else "")


def _describe_doctest_failure(lines: List[str]) -> str:
    """pytest prints numbered lines of the source first, then what went wrong, and last the location."""
    for index, line in enumerate(lines):
        if line.startswith("UNEXPECTED EXCEPTION: "):
            return line
        if line.startswith(("Expected", "Differences")):
            return " ".join(" ".join(lines[index:-1]).split())
    return lines[-1]


def _truncate(text: str, max_length: int = _MAX_TEXT_LENGTH) -> str:
    if len(text) <= max_length:
        return text
    return "{}\n[{} characters left out]\n{}".format(
        text[: max_length // 2], len(text) - max_length, text[-max_length // 2 :]
    )
