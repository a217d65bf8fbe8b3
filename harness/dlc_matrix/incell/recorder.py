"""The plugin that streams results. pytest writes its own report only at a clean exit."""

import json
import os
import time
from typing import Any, Iterator, List, Optional

import pytest

from . import stacks, versions
from .job import SETTLED, Events, Job, load_job, relative_to_code, scratch_path
from .marks import METRIC

_LONGEST_TEXT = 32_000


def pytest_configure(config: "pytest.Config") -> None:
    job = load_job()
    config.pluginmanager.register(
        _Witness(job, getattr(config, "workerinput", {}).get("workerid", "main")), "dlc-matrix-witness"
    )
    # xdist's controller gets every worker's reports, and outlives a worker that crashes.
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(_Recorder(job), "dlc-matrix-recorder")


class _Witness:
    """In each process that runs tests: holds them until the GPUs are proved, and says what they imported."""

    def __init__(self, job: Job, worker: str) -> None:
        self._job = job
        self._events = Events(job)
        self._stack = stacks.OwnStack(job, worker)
        self._told: object = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: List["pytest.Item"]) -> None:
        with open(scratch_path(self._job, SETTLED), encoding="utf-8") as file:
            settled = set(json.load(file))
        items[:] = [item for item in items if item.nodeid not in settled]

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_protocol(self) -> Iterator[None]:
        self._stack.test_begins()
        yield
        self._stack.test_ends()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self) -> None:
        self._tell_imports()
        # If the check fails, the entry script ends this process.
        while self._job["gpus"] and not os.path.exists(scratch_path(self._job, "gpus-work")):
            time.sleep(0.05)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._tell_imports()

    def _tell_imports(self) -> None:
        found, shadowed = versions.imported(self._job["packages"])
        if found != self._told:
            self._told = found
            self._events.add("imported", versions=found)
            if shadowed:
                self._events.add("problem", code="wrong-version", message="; ".join(shadowed))


class _Untouched(int):
    """An exit status that can be told from an equal one."""


class _Recorder:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._events = Events(job)
        self._failures = 0
        self._collected: Optional[List[str]] = None

    def pytest_sessionstart(self, session: "pytest.Session") -> None:
        self._events.add("session", coverage=session.config.pluginmanager.hasplugin("_cov"))

    def pytest_collectreport(self, report: Any) -> None:
        self._failures += report.failed
        if not report.passed:
            self._report(report, "collect")

    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        self._collect([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: List[str]) -> None:
        self._collect(list(ids))

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._events.add("start", test=nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._failures += report.failed
        if report.when != "???":
            self._report(report, report.when)
            return
        timed_out, stack = stacks.of_the_dead(self._job, report.node.gateway.id)  # xdist's word that a worker died
        report.longrepr = "{}\n{}".format(report.longrepr, stack)
        self._events.add("died", test=report.nodeid, timed_out=timed_out and self._job["test_timeout"], text=stack)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any, error: object) -> None:
        if error and not stacks.of_the_dead(self._job, node.gateway.id)[0]:
            self._events.add("worker-died", message=str(error))

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionfinish(self, session: "pytest.Session", exitstatus: int) -> Iterator[None]:
        """A plugin that fails the whole session gives the code that a failed test gives, and no retry answers it."""
        before = session.exitstatus
        if self._failures and self._job["retries"]:
            session.exitstatus = _Untouched(before)
        watched = session.exitstatus
        yield
        complaint = session.testsfailed > self._failures or bool(
            session.exitstatus and session.exitstatus is not watched
        )
        if session.exitstatus is watched:
            session.exitstatus = before
        self._events.add("finish", status=int(exitstatus), complaint=complaint and bool(self._failures))

    def _collect(self, ids: List[str]) -> None:
        if ids != self._collected:  # every worker sends the same list
            self._collected = ids
            self._events.add("collected", tests=ids)

    def _report(self, report: Any, phase: str) -> None:
        failed = report.outcome == "failed"
        properties = [pair for pair in getattr(report, "user_properties", ()) if str(pair[0]).startswith(METRIC)]
        text = report.longreprtext if failed else ""
        self._events.add(
            "report",
            test=report.nodeid,
            phase=phase,
            outcome=report.outcome,
            seconds=0 if hasattr(report, "context") else getattr(report, "duration", 0),  # a subtest's is in its test's
            message=_clipped(_message(report), 2000),
            text=_clipped(relative_to_code(self._job, text) if phase == "collect" else text),
            output=_clipped("".join("--- {} ---\n{}\n".format(*s) for s in report.sections)) if failed else "",
            metrics=[(name[len(METRIC) :], value) for name, value in properties],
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
