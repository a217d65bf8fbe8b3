"""The plugin that streams results. pytest writes its own report only at a clean exit."""

import os
import time
from typing import Any, Iterator, List, Optional, Set

import pytest

from . import continuation, stacks, versions
from .marks import METRIC
from .protocol import (
    CaseDied,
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

_LONGEST_TEXT = 32_000


@pytest.hookimpl(tryfirst=True)
def pytest_cmdline_main(config: "pytest.Config") -> None:
    continuation.resume(config, load_launch(load_plugin_job()))


def pytest_configure(config: "pytest.Config") -> None:
    job = load_plugin_job()
    launch = load_launch(job)
    config.pluginmanager.register(continuation.Remainder(job, launch), "dlc-matrix-remainder")
    config.pluginmanager.register(
        _Witness(job, getattr(config, "workerinput", {}).get("workerid", "main")), "dlc-matrix-witness"
    )
    # xdist's controller gets every worker's reports, and outlives a worker that crashes.
    if not hasattr(config, "workerinput"):
        failures = continuation.Failures(job, launch)
        config.pluginmanager.register(failures, "dlc-matrix-failures")
        config.pluginmanager.register(_Recorder(job, launch, failures), "dlc-matrix-recorder")


class _Witness:
    """In each process that runs tests: holds them until the GPUs are proved, and says what they imported."""

    def __init__(self, job: JobSpec, worker: str) -> None:
        self._job = job
        self._events = EventWriter(job)
        self._stack = stacks.OwnStack(job, worker)
        self._told: object = None

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self._stack.test_begins()
        yield
        self._stack.test_ends()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._tell_imports()
        # If the check fails, the entry script ends this process.
        while self._job.gpus and not os.path.exists(scratch_path(self._job, "gpus-work")):
            time.sleep(0.05)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._tell_imports()

    def _tell_imports(self) -> None:
        found, shadowed = versions.imported(self._job.packages)
        if found != self._told:
            self._told = found
            self._events.add(Imported(versions=found))
            if shadowed:
                self._events.add(Problem(code=ProblemCode.WRONG_VERSION, message="; ".join(shadowed)))


class _Recorder:
    def __init__(self, job: JobSpec, launch: LaunchSpec, failures: continuation.Failures) -> None:
        self._job = job
        self._launch = launch
        self._events = EventWriter(job)
        self._failures = failures
        self._collected: Optional[List[str]] = None
        self._dead_workers: Set[str] = set()
        # The tests that pytest-rerunfailures is about to start again.
        self._reruns: Set[str] = set()

    def pytest_sessionstart(self, session: "pytest.Session") -> None:
        limit = continuation.failure_limit(session.config)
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
        self._events.add(CaseStarted(test=nodeid, rerun=rerun))

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.outcome == "rerun":
            self._reruns.add(report.nodeid)
        if report.when != "???":
            self._report(report, "subtest" if hasattr(report, "context") else report.when)
            return
        # This is how xdist reports the death of a worker, and pytest-forked that of its child process.
        worker = report.node.gateway.id if hasattr(report, "node") else "main"
        if worker in self._dead_workers:
            timed_out, stack = stacks.of_the_dead(self._job, worker)
            report.longrepr = "{}\n{}".format(report.longrepr, stack)
            limit = self._job.test_timeout if timed_out else 0
            self._events.add(CaseDied(test=report.nodeid, exceeded_timeout=limit, text=stack))
        else:
            report.longrepr = "{}\n{}".format(report.longrepr, stacks.of_a_child(self._job, worker))
            self._report(report, "call")
            self._events.add(Report(report.nodeid, "teardown", "passed"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if not error:
            return
        self._dead_workers.add(node.gateway.id)
        if not stacks.of_the_dead(self._job, node.gateway.id)[0]:
            self._failures.worker_crashed()
            self._events.add(WorkerDied(message=str(error)))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionfinish(self, exitstatus: int) -> Iterator[None]:
        yield
        self._events.add(SessionFinished(status=int(exitstatus), at_failure_limit=self._failures.at_failure_limit))

    def _collect(self, ids: List[str]) -> None:
        if ids != self._collected:  # every worker sends the same list
            self._collected = ids
            self._events.add(Collected(tests=ids))

    def _report(self, report: Any, phase: str) -> None:
        failed = report.outcome == "failed"
        properties = [pair for pair in getattr(report, "user_properties", ()) if str(pair[0]).startswith(METRIC)]
        text = report.longreprtext if failed else ""
        self._events.add(
            Report(
                test=report.nodeid,
                phase=phase,
                outcome=report.outcome,
                seconds=0 if phase == "subtest" else getattr(report, "duration", 0),  # a subtest's is in its test's
                message=_clipped(_message(report), 2000),
                text=_clipped(relative_to_code(self._job, text) if phase == "collect" else text),
                output=_clipped("".join("--- {} ---\n{}\n".format(*s) for s in report.sections)) if failed else "",
                metrics=[(name[len(METRIC) :], value) for name, value in properties],
            )
        )


def _message(report: Any) -> str:
    if report.skipped and hasattr(report, "wasxfail"):
        return "expected failure: {}".format(report.wasxfail).rstrip(": ")
    if isinstance(report.longrepr, (tuple, list)):
        reason = str(report.longrepr[2])
        return reason[len("Skipped: ") :] if reason.startswith("Skipped: ") else reason
    crash = getattr(report.longrepr, "reprcrash", None)
    if crash:
        return str(crash.message)
    lines = str(report.longrepr or "").strip().splitlines()
    errors = [line[1:].strip() for line in lines if line.startswith("E ")]
    return str(errors[-1] if errors else lines[0] if lines else "")


def _clipped(text: str, longest: int = _LONGEST_TEXT) -> str:
    if len(text) <= longest:
        return text
    return "{}\n[{} characters left out]\n{}".format(text[: longest // 2], len(text) - longest, text[-longest // 2 :])
