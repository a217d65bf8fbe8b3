"""Copies a process's output to the log, and sends the part that the tests printed to the host, for `metrics`.

pytest's own output shares a pipe with that of the tests. The `printing` plugin wraps it in frames, which this module
unwraps.
"""

import contextlib
import os
import re
import threading
import time
from typing import Optional, Set

from .protocol import EventWriter, Printed

# The kinds of frame.
LOG_ONLY, METRICS_ONLY, TEST_BEGINS, TEST_ENDS, _PROCESS_ENDS = b"l", b"m", b"b", b"e", b"x"
_PREFIX = b"\0dlc-matrix:"
_FRAME = re.compile(re.escape(_PREFIX) + b"([a-z])([^\0]*)\0")
# Writes to a pipe are atomic up to this size.
_MAX_FRAME_LENGTH = 4096
_MAX_LINE_LENGTH = 2**20
_MAX_TAIL_LENGTH = 16000
# pytest prints a dot for each test, perhaps in colour. Waiting for more saves waking the host for each quick test.
_MAX_DOT_LENGTH, _DOT_SECONDS = 10, 0.02


def frame(kind: bytes, content: bytes = b"") -> bytes:
    return _PREFIX + kind + content.replace(b"\0", b"\\x00") + b"\0"


class PrintedOutput:
    """Sends the output of the tests as events, in parts. A test's part is replaced when the test runs again."""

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
        """End a test's part. A retry's output outside its tests is dropped, because it covers only some of them."""
        self._gaps += 1
        self._switch(None if self._retrying else "after {}".format(self._gaps), announce=False)

    def end_process(self) -> None:
        self._switch(None)

    def add(self, data: bytes) -> None:
        data = self._unfinished + data
        end = len(data) if len(data) > _MAX_LINE_LENGTH else max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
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
    """Reads one process's pipe. After `close`, it keeps logging while a background process has the pipe open."""

    def __init__(self, printed: Optional[PrintedOutput]) -> None:
        self._printed = printed
        self._source, self.pipe = os.pipe()
        self._tail = b""
        self._caught_up = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def close(self) -> None:
        """Wait until everything that has been written so far is processed."""
        with contextlib.suppress(BrokenPipeError):
            os.set_blocking(self.pipe, True)
            os.write(self.pipe, frame(_PROCESS_ENDS))
        os.close(self.pipe)
        self._caught_up.wait()

    @property
    def tail(self) -> str:
        return self._tail.decode(errors="replace")

    def _read(self) -> None:
        pending = b""
        try:
            for chunk in iter(lambda: os.read(self._source, 2**16), b""):
                pending = self._consume(pending + chunk)
                if len(chunk) <= _MAX_DOT_LENGTH:
                    time.sleep(_DOT_SECONDS)
        finally:
            os.close(self._source)
            self._caught_up.set()

    def _consume(self, data: bytes) -> bytes:
        """Process the data, and return any trailing bytes that may be the start of a frame."""
        position = 0
        for found in _FRAME.finditer(data):
            self._handle_text(data[position : found.start()])
            self._handle_frame(found.group(1), found.group(2))
            position = found.end()
        start = data.rfind(b"\0", position)
        if start < 0 or len(data) - start > _MAX_FRAME_LENGTH or not _PREFIX.startswith(data[start:][: len(_PREFIX)]):
            start = len(data)
        self._handle_text(data[position:start])
        return data[start:]

    def _handle_text(self, data: bytes) -> None:
        self._log(data)
        if self._printed:
            self._printed.add(data)

    def _handle_frame(self, kind: bytes, content: bytes) -> None:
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
        self._tail = (self._tail + data)[-_MAX_TAIL_LENGTH:]
        while data:
            data = data[os.write(1, data) :]
