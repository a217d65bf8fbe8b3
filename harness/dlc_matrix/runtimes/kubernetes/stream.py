"""The connection to a pod's courier. It is made again when it breaks, and no byte is lost or repeated."""

import contextlib
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence

from dlc_matrix.incell.courier import COLLECT, COMPLETE, FILES, HEADER, STAY, STOP

_BEAT_SECONDS = 2
# A connection that has said nothing for this long may be dead without knowing.
_QUIET_SECONDS = 30


class SidecarStream:
    def __init__(self, command: Sequence[str], receivers: Sequence[Callable[[bytes], object]]) -> None:
        """`command` starts the courier, but for its offsets. There is a receiver for each of its files."""
        self._command = command
        self._receivers = receivers
        self._offsets = [0] * len(FILES)
        self._process: subprocess.Popen[bytes] | None = None
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115, as `close` closes it
        self._pending = bytearray()
        self._heard = self._opened = time.monotonic()
        self._next_beat = self._next_try = 0.0
        self._collecting = False
        self.complete = False

    @property
    def silence(self) -> float:
        return time.monotonic() - self._heard

    @property
    def complaint(self) -> str:
        """kubectl's last words."""
        size = os.fstat(self._complaints.fileno()).st_size
        return os.pread(self._complaints.fileno(), 500, max(0, size - 500)).decode(errors="replace").strip()

    def collect(self) -> None:
        """Ask for the results. `complete` says when they have come."""
        self._collecting = True
        self._say(COLLECT)

    def pump(self, seconds: float) -> None:
        """Pass on what comes within that time."""
        deadline = time.monotonic() + seconds
        if not self._process and time.monotonic() >= self._next_try:
            self._open()
        if not (self._process and self._process.stdout):
            time.sleep(seconds)
            return
        if time.monotonic() >= self._next_beat:
            self._next_beat = time.monotonic() + _BEAT_SECONDS
            self._say(STAY)
        pipe, poll = self._process.stdout.fileno(), select.poll()
        poll.register(pipe, select.POLLIN)
        while not self.complete and (left := deadline - time.monotonic()) > 0 and poll.poll(left * 1000):
            if not (data := os.read(pipe, 2**20)):
                self._drop()
                return
            self._take(data)
        if min(self.silence, time.monotonic() - self._opened) > _QUIET_SECONDS:
            self._drop()

    def close(self) -> None:
        """The pod ends at once, without waiting for its Job to be deleted."""
        if self._process:
            self._say(STOP)
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                self._process.communicate(timeout=1)
        self._drop()
        self._complaints.close()

    def _open(self) -> None:
        self._process = subprocess.Popen(
            [*self._command, *map(str, self._offsets)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            bufsize=0,
            start_new_session=True,
        )
        self._opened = time.monotonic()
        self._say(COLLECT if self._collecting else STAY)

    def _say(self, order: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):  # the next read finds that it has ended
                self._process.stdin.write(order)

    def _take(self, data: bytes) -> None:
        self._heard = time.monotonic()
        self._pending += data
        while len(self._pending) >= HEADER.size:
            kind, size = HEADER.unpack_from(self._pending)
            if len(self._pending) < HEADER.size + size:
                return
            if kind < len(FILES):
                self._receivers[kind](bytes(self._pending[HEADER.size : HEADER.size + size]))
                self._offsets[kind] += size
            self.complete |= kind == COMPLETE
            del self._pending[: HEADER.size + size]

    def _drop(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
        self._process, self._next_try = None, time.monotonic() + _BEAT_SECONDS
        self._pending.clear()
