"""The plugin for `coverage = true`. Only one measurement can run at a time, so it gives way to pytest-cov."""

import os
import shutil
from typing import Any, Iterator

import pytest

from . import measure
from .measurement import get_data_file
from .protocol import load_plugin_job


@pytest.hookimpl(hookwrapper=True)
def pytest_load_initial_conftests(early_config: "pytest.Config") -> Iterator[None]:
    """pytest-cov starts in this hook, so a wrapper comes before it."""
    options = early_config.known_args_namespace
    if getattr(options, "cov_source", None) and not getattr(options, "no_cov", False):
        measure.abandon()
    yield


def pytest_unconfigure(config: "pytest.Config") -> None:
    # xdist may kill a worker that is slow to exit.
    measure.save()
    plugin: Any = config.pluginmanager.get_plugin("_cov")
    measurement = getattr(getattr(plugin, "cov_controller", None), "cov", None)
    if measurement is not None and not hasattr(config, "workerinput"):
        path = measurement.get_data().base_filename()
        if os.path.isfile(path):
            shutil.copyfile(path, "{}.pytest-cov.{}".format(get_data_file(load_plugin_job()), os.getpid()))
