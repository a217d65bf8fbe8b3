"""Cancelling a command, sharing work between threads and retrying transient errors."""

import contextlib
import re
import threading
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future
from typing import Generic, TypeVar

from dlc_matrix.errors import CancelledError, HostError
from dlc_matrix.util.text import first_line

T = TypeVar("T")

RETRY_DELAYS = (1, 4, 12)  # in seconds
_TRANSIENT_ERROR = re.compile(
    r"connection (reset|closed|aborted)|unexpected eof|broken pipe|timed out|i/o timeout|handshake timeout"
    r"|too ?many ?requests|bad gateway|service unavailable|gateway time-?out|internal server error|resource busy",
    re.I,
)
# Docker Hub counts pulls over hours, so waiting a few seconds cannot help.
_EXHAUSTED_QUOTA = re.compile(r"pull rate limit", re.I)


class Cancellation:
    """A flag that stops everything that a command has started."""

    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.Lock()
        self._callbacks: list[Callable[[], None]] = []
        # Whether the terminal went away, in which case nobody asked for a cluster's jobs to stop.
        self.is_hangup = False

    @property
    def requested(self) -> bool:
        return self._event.is_set()

    def request(self, *, hangup: bool = False) -> None:
        """Cancel. This is safe in a signal handler, as it takes no lock that the interrupted thread could hold."""
        if not self.requested:
            self.is_hangup = hangup
            self._event.set()
            threading.Thread(target=self._stop_all, daemon=True).start()

    def sleep(self, seconds: float) -> None:
        """Sleep, but raise CancelledError as soon as cancellation is requested."""
        self._event.wait(seconds)
        self.check()

    def check(self) -> None:
        """Raise CancelledError if cancellation has been requested."""
        if self.requested:
            raise CancelledError

    @contextlib.contextmanager
    def stopping(self, stop: Callable[[], None]) -> Iterator[None]:
        """Call `stop` if the command is cancelled before or during the block."""
        with self._lock:
            self._callbacks.append(stop)
        try:
            if self.requested:
                stop()
            yield
        finally:
            with self._lock:
                self._callbacks.remove(stop)

    def _stop_all(self) -> None:
        with self._lock:
            callbacks = list(self._callbacks)
        for stop in callbacks:
            threading.Thread(target=stop, daemon=True).start()


class Once(Generic[T]):
    """Runs work once per key. The first caller runs it, and the others wait for its result or exception."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._futures: dict[Hashable, Future[T]] = {}

    def get(self, key: Hashable, work: Callable[[], T]) -> T:
        with self._lock:
            first = key not in self._futures
            future = self._futures.setdefault(key, Future())
        if first:
            try:
                future.set_result(work())
            except BaseException as error:
                future.set_exception(error)
        return future.result()


def with_retries(
    work: Callable[[], T],
    cancellation: Cancellation,
    log: Callable[[str], None],
    allowed: Callable[[], bool] = lambda: True,
) -> T:
    """Call `work`, and retry transient errors. Permanent errors, such as an unknown host name, fail immediately."""
    for delay in RETRY_DELAYS:
        try:
            return work()
        except HostError as error:
            is_transient = _TRANSIENT_ERROR.search(error.message) and not _EXHAUSTED_QUOTA.search(error.message)
            if not (is_transient and allowed()):
                raise
            log(f"trying again in {delay}s: {first_line(error.message)}")
        cancellation.sleep(delay)
    return work()
