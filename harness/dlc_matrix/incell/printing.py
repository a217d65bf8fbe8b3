"""The plugin that separates pytest's own output from that of the tests, in a cell with `metrics`.

A test id, or a source line in a traceback, could otherwise match a metric's regular expression.
"""

import hashlib
import os
import sys
from types import FrameType
from typing import Any, Dict, List, Optional, Tuple

import pytest

from .output import LOG_ONLY, METRICS_ONLY, TEST_BEGINS, TEST_ENDS, frame

# In characters, so that a frame is one write to the pipe however they are encoded.
_MAX_PIECE_LENGTH = 600
# pytest itself, and the plugins that print ids and tracebacks in its place.
_PYTEST_PACKAGES = (
    "_pytest",
    "py",
    "xdist",
    "pytest_rerunfailures",
    "pytest_sugar",
    "pytest_instafail",
    "pytest_subtests",
)


@pytest.hookimpl(tryfirst=True)
def pytest_sessionstart(session: "pytest.Session") -> None:
    if not hasattr(session.config, "workerinput"):
        session.config.pluginmanager.register(_Separator(session.config), "dlc-matrix-separator")


class _Pipe:
    def __init__(self) -> None:
        # These are bound now, because a test may redirect or mock them.
        self._descriptor, self._write, self._stdout = os.dup(1), os.write, sys.stdout

    def send(self, kind: bytes, text: str = "") -> None:
        if not self._stdout.closed:
            self._stdout.flush()
        for start in range(0, len(text) or 1, _MAX_PIECE_LENGTH):
            piece = text[start : start + _MAX_PIECE_LENGTH].encode("utf-8", "backslashreplace")
            self._write(self._descriptor, frame(kind, piece))


class _Terminal:
    """Wraps the terminal's file. Live logs and the summaries of other plugins pass through unchanged."""

    def __init__(self, file: Any, pipe: _Pipe) -> None:
        self._file = file
        self._pipe = pipe

    def write(self, text: str) -> None:
        if _written_by_pytest(sys._getframe(1)):
            self._pipe.send(LOG_ONLY, text)
        else:
            self._file.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)


def _written_by_pytest(caller: Optional[FrameType]) -> bool:
    """Return whether all frames between the write and the enclosing hook call belong to pytest."""
    while caller:
        package = caller.f_globals.get("__name__", "").partition(".")[0]
        if package not in _PYTEST_PACKAGES:
            return bool(package == "pluggy")
        caller = caller.f_back
    return True


class _Separator:
    def __init__(self, config: "pytest.Config") -> None:
        self._config = config
        self._pipe = _Pipe()
        self._reporter: Any = config.pluginmanager.getplugin("terminalreporter")
        # The captured output of the running tests that pytest is going to show.
        self._shown: Dict[str, List[Tuple[str, str]]] = {}
        if self._reporter:
            self._reporter._tw._file = _Terminal(self._reporter._tw._file, self._pipe)

    @property
    def _distributed(self) -> bool:
        return bool(self._config.pluginmanager.hasplugin("dsession"))

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._shown.pop(nodeid, None)
        if not self._distributed:
            self._begin(nodeid)

    def pytest_runtest_logreport(self, report: Any) -> None:
        shows_passes = self._reporter and self._reporter.hasopt("P")
        if report.failed or report.nodeid in self._shown or (shows_passes and report.when == "call" and report.passed):
            self._shown[report.nodeid] = list(report.sections)

    @pytest.hookimpl(trylast=True)
    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        # Tests overlap under xdist, so only captured output can be attributed to a test.
        if self._distributed:
            self._begin(nodeid)
        wanted = self._config.getoption("showcapture", "all")
        for title, text in self._shown.pop(nodeid, ()):
            if wanted == "all" or wanted in title:
                self._pipe.send(METRICS_ONLY, "\n{}\n".format(text))
        self._pipe.send(TEST_ENDS)

    def _begin(self, nodeid: str) -> None:
        # An id can be longer than a frame.
        self._pipe.send(TEST_BEGINS, hashlib.sha256(nodeid.encode("utf-8", "backslashreplace")).hexdigest())
