"""One switch that stops everything a command started."""

import contextlib
import threading
from collections.abc import Callable, Iterator

from dlc_matrix.errors import Cancelled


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
            raise Cancelled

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
