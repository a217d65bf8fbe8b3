"""The plugin behind `run --last-failed`, which keeps the tests that failed in the last run."""

from typing import List

import pytest

from .protocol import load_plugin_job


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: "pytest.Config", items: List["pytest.Item"]) -> None:
    """If none of those tests exists any more, all tests run, as they do with pytest's own --last-failed."""
    failed = set(load_plugin_job().last_failed)
    # An id may not be found because its parameters are random or were masked, or because xdist added a group to it.
    functions = {_get_function(test) for test in failed.difference(item.nodeid for item in items)}
    wanted = [item.nodeid in failed or _get_function(item.nodeid) in functions for item in items]
    if any(wanted):
        config.hook.pytest_deselected(items=[item for item, keep in zip(items, wanted) if not keep])
        items[:] = [item for item, keep in zip(items, wanted) if keep]


def _get_function(test: str) -> str:
    path, separator, name = test.partition("::")
    return path + separator + name.partition("[")[0].partition("@")[0]
