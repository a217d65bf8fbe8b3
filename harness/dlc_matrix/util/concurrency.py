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

PAUSES = (1, 4, 12)
_PASSING = re.compile(
    r"connection (reset|closed|aborted)|unexpected eof|broken pipe|timed out|i/o timeout|handshake timeout"
    r"|too ?many ?requests|bad gateway|service unavailable|gateway time-?out|internal server error \(|resource busy",
    re.I,
)


class Cancellation:
    def __init__(self) -> None:
        self._event = threading.Event()
        self._lock = threading.Lock()
        self._stoppers: list[Callable[[], None]] = []

    @property
    def requested(self) -> bool:
        return self._event.is_set()

    def request(self) -> None:
        """Safe in a signal handler: it takes no lock that the interrupted thread could hold."""
        if not self.requested:
            self._event.set()
            threading.Thread(target=self._stop_all, daemon=True).start()

    def sleep(self, seconds: float) -> None:
        self._event.wait(seconds)
        self.check()

    def check(self) -> None:
        if self.requested:
            raise CancelledError

    @contextlib.contextmanager
    def stopping(self, stop: Callable[[], None]) -> Iterator[None]:
        """Call `stop` if the command is cancelled during the block, or was already."""
        with self._lock:
            self._stoppers.append(stop)
        try:
            if self.requested:
                stop()
            yield
        finally:
            with self._lock:
                self._stoppers.remove(stop)

    def _stop_all(self) -> None:
        with self._lock:
            stoppers = list(self._stoppers)
        for stop in stoppers:
            threading.Thread(target=stop, daemon=True).start()


class Once(Generic[T]):
    """The first caller for a key does the work; the rest get its result or its exception."""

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
    say: Callable[[str], None],
    allowed: Callable[[], bool] = lambda: True,
) -> T:
    for pause in PAUSES:
        try:
            return work()
        except HostError as problem:
            if not (_PASSING.search(problem.message) and allowed()):
                raise
            say(f"trying again in {pause}s: {first_line(problem.message)}")
        cancellation.sleep(pause)
    return work()
