"""The connection to a pod's sidecar. It reconnects when it breaks, without losing or repeating any bytes."""

import contextlib
import os
import select
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence

from dlc_matrix.incell.sidecar import COLLECT, COMPLETE, FILES, HEADER, KEEP_ALIVE, STOP

_HEARTBEAT_SECONDS = 2
# A connection that has been silent for this long may have broken without an error, so it is replaced.
_QUIET_SECONDS = 30


class SidecarStream:
    def __init__(self, command: Sequence[str], receivers: Sequence[Callable[[bytes], object]]) -> None:
        """`command` starts the sidecar's script, and gets the file offsets appended. Each file has one receiver."""
        self._command = command
        self._receivers = receivers
        self._offsets = [0] * len(FILES)
        self._process: subprocess.Popen[bytes] | None = None
        self._stderr_file = tempfile.TemporaryFile()  # noqa: SIM115, as `close` closes it
        self._pending = bytearray()
        self._last_received = self._connected_at = time.monotonic()
        self._next_heartbeat = self._next_try = 0.0
        self._collecting = False
        self.complete = False

    @property
    def silence(self) -> float:
        return time.monotonic() - self._last_received

    @property
    def stderr(self) -> str:
        """The end of kubectl's standard error."""
        size = os.fstat(self._stderr_file.fileno()).st_size
        return os.pread(self._stderr_file.fileno(), 500, max(0, size - 500)).decode(errors="replace").strip()

    def collect(self) -> None:
        """Ask for the results. `complete` becomes true once they have arrived."""
        self._collecting = True
        self._send(COLLECT)

    def pump(self, seconds: float) -> None:
        """Pass the data that arrives within this time to the receivers."""
        deadline = time.monotonic() + seconds
        if not self._process and time.monotonic() >= self._next_try:
            self._connect()
        if not (self._process and self._process.stdout):
            time.sleep(seconds)
            return
        if time.monotonic() >= self._next_heartbeat:
            self._next_heartbeat = time.monotonic() + _HEARTBEAT_SECONDS
            self._send(KEEP_ALIVE)
        pipe, poll = self._process.stdout.fileno(), select.poll()
        poll.register(pipe, select.POLLIN)
        while not self.complete and (left := deadline - time.monotonic()) > 0 and poll.poll(left * 1000):
            if not (data := os.read(pipe, 2**20)):
                self._disconnect()
                return
            self._receive(data)
        if min(self.silence, time.monotonic() - self._connected_at) > _QUIET_SECONDS:
            self._disconnect()

    def close(self) -> None:
        """Tell the pod to exit now instead of when its Job is deleted, and disconnect."""
        if self._process:
            self._send(STOP)
            with contextlib.suppress(subprocess.TimeoutExpired, OSError):
                self._process.communicate(timeout=1)
        self._disconnect()
        self._stderr_file.close()

    def _connect(self) -> None:
        self._process = subprocess.Popen(
            [*self._command, *map(str, self._offsets)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr_file,
            bufsize=0,
            start_new_session=True,
        )
        self._connected_at = time.monotonic()
        self._send(COLLECT if self._collecting else KEEP_ALIVE)

    def _send(self, message: bytes) -> None:
        if self._process and self._process.stdin:
            with contextlib.suppress(OSError):  # the next read detects the broken connection
                self._process.stdin.write(message)

    def _receive(self, data: bytes) -> None:
        self._last_received = time.monotonic()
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

    def _disconnect(self) -> None:
        if self._process:
            with self._process:
                self._process.kill()
        self._process, self._next_try = None, time.monotonic() + _HEARTBEAT_SECONDS
        self._pending.clear()
