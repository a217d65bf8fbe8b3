"""The part of the recorder plugin that makes a cell's successive pytest processes behave like one session."""

import contextlib
import os
import re
from typing import Any, Dict, Iterator, List, Optional, Set

import pytest

from .protocol import (
    MANY_GPUS,
    ONE_GPU,
    AlwaysSkipped,
    EventWriter,
    JobSpec,
    LaunchSpec,
    SessionChecks,
    scratch_path,
)

# The messages with which -x, --maxfail and --stepwise stop a session, with or without xdist.
_FAILURE_LIMIT = re.compile(r"stopping after \d+ failures|Test failed, continuing from this test")
_WITHOUT_SESSION_CHECKS = ("_pytest", "xdist", __name__.partition(".")[0])


def get_failure_limit(config: "pytest.Config") -> int:
    """Return the number of failures at which this process stops, or 0 if there is no limit."""
    limits = [config.option.maxfail]
    if config.getoption("stepwise_skip", False):
        limits.append(2)
    elif config.getoption("stepwise", False) or config.getoption("stepwise_reset", False):
        limits.append(1)
    return min(filter(None, limits), default=0)


def resume(config: "pytest.Config", launch: LaunchSpec) -> None:
    """Adjust the options of any process after the first. Call this before other plugins read them."""
    if launch.tests is None:
        return
    limit = get_failure_limit(config)
    if limit:
        config.option.maxfail = max(1, limit - launch.earlier_failures)
    # These would choose tests by what the previous process left in pytest's cache.
    for name in ("lf", "stepwise", "stepwise_skip", "stepwise_reset"):
        if config.getoption(name, False):
            setattr(config.option, name, False)


class RemainingTests:
    """Deselects the tests that need not run again, and reports what is needed to plan a retry.

    It is registered in every process that runs tests.
    """

    def __init__(self, job: JobSpec, launch: LaunchSpec) -> None:
        self._retries = job.retries
        self._tests = launch.tests
        self._events = EventWriter(job)
        self._reported_checks = False
        self._started: Set[str] = set()
        self._failed: Set[str] = set()

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: List["pytest.Item"]) -> None:
        if self._tests is not None:
            wanted = set(self._tests)
            items[:] = [item for item in items if item.nodeid in wanted]

    def pytest_collection_finish(self, session: "pytest.Session") -> None:
        if not self._retries:
            return
        self._events.add(AlwaysSkipped(tests=[item.nodeid for item in session.items if _is_always_skipped(item)]))
        hooks = session.config.hook
        for hook in (hooks.pytest_runtestloop, hooks.pytest_sessionfinish, hooks.pytest_unconfigure):
            modules = [
                getattr(implementation.function, "__module__", None) or "" for implementation in hook.get_hookimpls()
            ]
            if any(module.partition(".")[0] not in _WITHOUT_SESSION_CHECKS for module in modules):
                self._report_checks()

    @pytest.hookimpl(tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: Any) -> None:
        if self._retries and fixturedef.scope != "function":  # its teardown may fail
            self._report_checks()

    def pytest_runtest_logreport(self, report: Any) -> None:
        self._started.add(report.nodeid)
        if report.failed:
            self._failed.add(report.nodeid)
        elif report.outcome == "rerun":
            self._failed.discard(report.nodeid)

    @pytest.hookimpl(hookwrapper=True)
    def pytest_sessionfinish(self, session: "pytest.Session") -> Iterator[None]:
        """Tell syrupy that the tests which await a retry were skipped, or it would fail on their unused snapshots."""
        snapshots = getattr(session.config, "_syrupy", None)
        if self._retries and self._failed and snapshots is not None:
            postponed = set(self._failed)
            if not hasattr(session.config, "workerinput"):  # a worker cannot tell what the others ran
                postponed.update({item.nodeid for item in getattr(session, "items", ())} - self._started)
            # Before syrupy 4, the method takes no outcome.
            with contextlib.suppress(AttributeError, TypeError):
                for test in postponed:
                    snapshots.ran_item(test, "skipped")
        yield

    def _report_checks(self) -> None:
        if not self._reported_checks:
            self._reported_checks = True
            self._events.add(SessionChecks())


def _is_always_skipped(item: "pytest.Item") -> bool:
    """Return whether it was already known at collection that the test would be skipped."""
    conditions = [condition for mark in item.iter_markers("skipif") for condition in mark.args]
    owners = (getattr(item, "function", None), getattr(item, "cls", None))
    return (
        item.get_closest_marker("skip") is not None
        or any(condition is True for condition in conditions)
        or any(getattr(owner, "__unittest_skip__", False) is True for owner in owners)
    )


class FailureTracker:
    """Keeps the failures that will be retried out of pytest's exit status. It is registered in the main process.

    A non-zero status then means that the session as a whole failed, which a retry cannot fix.
    """

    def __init__(self, job: JobSpec, launch: LaunchSpec) -> None:
        self._job = job
        self._launch = launch
        self._session: Optional["pytest.Session"] = None
        # What each test has added to pytest's count of failures.
        self._counts: Dict[str, int] = {}
        self._cannot_retry = False
        self.at_failure_limit = False

    def pytest_sessionstart(self, session: "pytest.Session") -> None:
        self._session = session

    def pytest_collectreport(self, report: Any) -> None:
        self._cannot_retry = self._cannot_retry or report.failed

    @pytest.hookimpl(hookwrapper=True)
    def pytest_runtest_logreport(self, report: Any) -> Iterator[None]:
        before = self._count_failures()
        yield
        if self._count_failures() > before:
            self._counts[report.nodeid] = self._counts.get(report.nodeid, 0) + self._count_failures() - before
        self._cannot_retry = self._cannot_retry or (report.failed and report.when == "teardown")

    def still_counts(self, test: str) -> bool:
        """Return whether a failure still counts after a plugin's rerun. pytest-rerunfailures withdraws those of
        subtests.
        """
        if test in self._counts and self._count_failures() < sum(self._counts.values()):
            del self._counts[test]
        return test in self._counts

    def worker_crashed(self) -> None:
        self._cannot_retry = True

    @pytest.hookimpl(hookwrapper=True, trylast=True)
    def pytest_runtestloop(self, session: "pytest.Session") -> Any:
        """This is the innermost wrapper, so the others see its changes."""
        outcome = yield
        error = outcome.excinfo[1] if outcome.excinfo else None
        self.at_failure_limit = error is not None and bool(_FAILURE_LIMIT.match(str(error)))
        exhausted = set(self._launch.no_retries_left).intersection(self._counts)
        retry = self._job.retries and self._counts and not (self._cannot_retry or exhausted)
        if retry and (error is None or self.at_failure_limit):
            session.testsfailed = max(0, session.testsfailed - sum(self._counts.values()))
            outcome.force_result(True)
        gpu_pass = self._launch.gpu_pass == ONE_GPU and os.path.exists(scratch_path(self._job, MANY_GPUS))
        if retry or gpu_pass or self._launch.retry_pending:
            _postpone_coverage_check(session.config)

    def _count_failures(self) -> int:
        return self._session.testsfailed if self._session else 0


def _postpone_coverage_check(config: "pytest.Config") -> None:
    """The next process adds to this one's coverage, and checks the total."""
    plugin: Any = config.pluginmanager.get_plugin("_cov")
    if plugin is not None:
        plugin.options.cov_fail_under = None
