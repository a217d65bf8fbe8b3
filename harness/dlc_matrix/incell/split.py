"""The plugin behind `split`. Every part collects all of the cell's tests, and then keeps its own share of them."""

import os
from typing import Any, Iterator, List, Optional

import pytest

from .division import divide, remove_group_name
from .protocol import Divided, EventWriter, SharedSetup, ThresholdSkipped, load_launch, load_plugin_job

# A quicker fixture makes no difference to the division.
_MIN_SETUP_SECONDS = 0.05


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: "pytest.Config") -> None:
    job = load_plugin_job()
    # pytest-randomly seeds `random` for the collection, so the parts need one seed, as xdist's workers do.
    if getattr(config.option, "randomly_seed", None) == "default":
        config.option.randomly_seed = job.seed
    config.pluginmanager.register(_SetupTimer(EventWriter(job)), "dlc-matrix-setup-timer")


@pytest.hookimpl(hookwrapper=True)
def pytest_collection_modifyitems(config: "pytest.Config", items: List["pytest.Item"]) -> Iterator[None]:
    """This is a wrapper so that it sees what -k, -m and other plugins have selected."""
    yield
    job = load_plugin_job()
    if load_launch(job).tests is not None:  # a later process gets only tests that this part already had
        return
    ids = [remove_group_name(item.nodeid) for item in items]
    bundles = {test: bundle for test, bundle in zip(ids, map(_find_bundle, items)) if bundle}
    parts = divide(ids, job.parts, job.test_seconds, job.setup_seconds, bundles)
    # xdist checks that its workers have the same tests.
    if getattr(config, "workerinput", {}).get("workerid", "gw0") == "gw0":
        EventWriter(job).add(Divided(parts=parts))
    own = set(parts[job.part - 1])
    config.hook.pytest_deselected(items=[item for item, test in zip(items, ids) if test not in own])
    items[:] = [item for item, test in zip(items, ids) if test in own]


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session: "pytest.Session") -> None:
    """One part cannot reach the coverage that pytest-cov demands of the whole suite."""
    plugin: Any = session.config.pluginmanager.get_plugin("_cov")
    if plugin is not None and plugin.options.cov_fail_under and not plugin.options.no_cov:
        EventWriter(load_plugin_job()).add(ThresholdSkipped(percent=plugin.options.cov_fail_under))
        plugin.options.cov_fail_under = None


def _find_bundle(item: "pytest.Item") -> Optional[str]:
    """Return a name that is the same for tests whose marks say that they need each other."""
    if item.get_closest_marker("dependency") or item.get_closest_marker("depends"):
        return "dependency"
    group = item.get_closest_marker("xdist_group")
    if group:
        return "group {}".format(group.args[0] if group.args else group.kwargs.get("name", "default"))
    if item.get_closest_marker("order") or item.get_closest_marker("incremental"):
        return "ordered " + item.nodeid.partition("::")[0]
    return None


class _SetupTimer:
    """Reports how long shared fixtures take. pytest counts that time towards the first test that uses them."""

    def __init__(self, events: EventWriter) -> None:
        self._events = events
        self._test = ""
        # Libraries that freeze the time do not replace this clock.
        self._times = os.times

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid

    @pytest.hookimpl(hookwrapper=True)
    def pytest_fixture_setup(self, fixturedef: Any, request: Any) -> Iterator[None]:
        started = self._times().elapsed
        yield
        seconds = self._times().elapsed - started
        if fixturedef.scope != "function" and seconds >= _MIN_SETUP_SECONDS:
            fixture = "{}[{}]".format(fixturedef.argname, getattr(request, "param_index", 0))
            self._events.add(SharedSetup(self._test, request.node.nodeid, fixture, seconds))
