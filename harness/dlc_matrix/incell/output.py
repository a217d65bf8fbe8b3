"""Copies a process's output to the log, and reports the part of it that tests printed, which `metrics` reads.

pytest's own text shares a pipe with the tests'. The `printing` plugin puts it into frames, which are taken out here.
"""

import contextlib
import os
import re
import threading
from typing import Optional, Set

from .protocol import (
    EventWriter,
    Printed,
)

# The kinds of frame.
LOG_ONLY, METRICS_ONLY, TEST_BEGINS, TEST_ENDS, _PROCESS_ENDS = b"l", b"m", b"b", b"e", b"x"
_PREFIX = b"\0dlc-matrix:"
_FRAME = re.compile(re.escape(_PREFIX) + b"([a-z])([^\0]*)\0")
# A pipe keeps a write of this size in one piece.
_LONGEST_FRAME = 4096
_LONGEST_LINE = 2**20
_LONGEST_TAIL = 16000


def frame(kind: bytes, content: bytes = b"") -> bytes:
    return _PREFIX + kind + content.replace(b"\0", b"\\x00") + b"\0"


class PrintedOutput:
    """Sends what the tests print as events, in parts. A test's part is replaced when the test runs again."""

    def __init__(self, events: EventWriter) -> None:
        self._events = events
        self._part: Optional[str] = None
        self._unfinished = b""
        self._tests: Set[str] = set()
        self._earlier_tests: Set[str] = set()
        self._retrying = False
        self._gaps = 0

    def begin_pytest(self) -> None:
        self._earlier_tests, self._retrying = set(self._tests), False
        self._switch("collection")

    def begin_test(self, test: str) -> None:
        self._tests.add(test)
        self._retrying = self._retrying or test in self._earlier_tests
        self._switch(test)

    def end_test(self) -> None:
        """What a retry prints outside its tests, such as a summary, would speak for only some of them."""
        self._gaps += 1
        self._switch(None if self._retrying else "after {}".format(self._gaps), announce=False)

    def end_process(self) -> None:
        self._switch(None)

    def add(self, data: bytes) -> None:
        data = self._unfinished + data
        end = len(data) if len(data) > _LONGEST_LINE else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        self._unfinished = data[end:]
        self._send(data[:end])

    def _switch(self, part: Optional[str], announce: bool = True) -> None:
        self._send(self._unfinished)
        self._part, self._unfinished = part, b""
        if part and announce:
            self._events.add(Printed(part=part, lines="", replaces=True))

    def _send(self, lines: bytes) -> None:
        if lines and self._part:
            self._events.add(Printed(part=self._part, lines=lines.decode(errors="replace"), replaces=False))


class Reader:
    """Reads one process's pipe. It goes on after `close` for as long as a server of that process holds the pipe."""

    def __init__(self, printed: Optional[PrintedOutput]) -> None:
        self._printed = printed
        self._source, self.pipe = os.pipe()
        self._tail = b""
        self._caught_up = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def close(self) -> None:
        """Waits until all that was written so far is dealt with."""
        with contextlib.suppress(BrokenPipeError):
            os.set_blocking(self.pipe, True)
            os.write(self.pipe, frame(_PROCESS_ENDS))
        os.close(self.pipe)
        self._caught_up.wait()

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def _read(self) -> None:
        held = b""
        try:
            for chunk in iter(lambda: os.read(self._source, 2**16), b""):
                held = self._take(held + chunk)
        finally:
            os.close(self._source)
            self._caught_up.set()

    def _take(self, data: bytes) -> bytes:
        """Returns the end of the data if that may be the start of a frame."""
        position = 0
        for found in _FRAME.finditer(data):
            self._plain(data[position : found.start()])
            self._framed(found.group(1), found.group(2))
            position = found.end()
        start = data.rfind(b"\0", position)
        if start < 0 or len(data) - start > _LONGEST_FRAME or not _PREFIX.startswith(data[start:][: len(_PREFIX)]):
            start = len(data)
        self._plain(data[position:start])
        return data[start:]

    def _plain(self, data: bytes) -> None:
        self._log(data)
        if self._printed:
            self._printed.add(data)

    def _framed(self, kind: bytes, content: bytes) -> None:
        printed = self._printed
        if kind == LOG_ONLY:
            self._log(content)
        elif kind == _PROCESS_ENDS:
            self._printed = None
            if printed:
                printed.end_process()
            self._caught_up.set()
        elif printed and kind == METRICS_ONLY:
            printed.add(content)
        elif printed and kind == TEST_BEGINS:
            printed.begin_test(content.decode())
        elif printed and kind == TEST_ENDS:
            printed.end_test()

    def _log(self, data: bytes) -> None:
        self._tail = (self._tail + data)[-_LONGEST_TAIL:]
        while data:
            data = data[os.write(1, data) :]
