"""Starts coverage.py in each Python process of a cell with `coverage = true`. A .pth file calls `start`."""

import atexit
import json
import os
import site
import sys
from typing import Any, List

# Holds the arguments of `coverage.Coverage`. It is not one of coverage.py's variables, which the project may use.
SETTINGS_VARIABLE = "DLC_MATRIX_COVERAGE"
# A test may compare what a subprocess prints.
_WARNINGS = ["already-imported", "no-ctracer", "no-data-collected", "no-sysmon", "trace-changed"]

_running: List[Any] = []


def import_coverage() -> Any:
    """The cell's release of coverage.py may be any since 5.0, so the host's type annotations do not apply."""
    # In a read-only image, the .pth file is in the user's site-packages, which Python reads before it adds the others.
    path = list(sys.path)
    sys.path += [directory for directory in site.getsitepackages() if directory not in path]
    try:
        return __import__("coverage")
    finally:
        sys.path[:] = path


def start() -> None:
    coverage = import_coverage()
    if coverage.Coverage.current() is not None:  # the project measures this process itself
        return
    from multiprocessing import util

    measurement = coverage.Coverage(config_file=False, data_suffix=True, **json.loads(os.environ[SETTINGS_VARIABLE]))
    measurement.set_option("run:disable_warnings", _WARNINGS)
    measurement.start()
    _running.append(measurement)
    atexit.register(save)
    # A forked child, such as a data loader's worker, exits without running the atexit handlers.
    util.register_after_fork(measurement, lambda _: util.Finalize(None, save, exitpriority=-1000))


def save() -> None:
    for measurement in _running:
        measurement.save()


def abandon() -> None:
    """Stop measuring in this process and in those that it will start, and keep none of the data."""
    os.environ.pop(SETTINGS_VARIABLE, None)
    while _running:
        _running.pop().stop()
