"""Progress on standard error: live on a terminal, plain lines anywhere else."""

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

from dlc_matrix.cli.tables import STYLES
from dlc_matrix.reports.text import format_status, format_test_counts, make_printable
from dlc_matrix.results.model import CellResult
from dlc_matrix.util.text import first_line, format_duration


class PlainProgress:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def task(self, title: str, *, done: str | None = None) -> Iterator[Callable[[str], None]]:
        started = time.monotonic()
        with self._showing(title) as update:
            yield update
        if done:
            self.note(f"{done} in {format_duration(time.monotonic() - started)}")

    def note(self, text: str) -> None:
        self._say(text, "")

    def warn(self, text: str) -> None:
        self._say(f"warning: {text}", "yellow")

    def finished(self, result: CellResult) -> None:
        detail = (
            f"{format_test_counts(result)} in {format_duration(result.seconds)}"
            if result.cases
            else first_line(result.reason.message)
        )
        self._say(f"{format_status(result)} {result.id}: {detail}", STYLES[result.status])

    @contextlib.contextmanager
    def _showing(self, title: str) -> Iterator[Callable[[str], None]]:
        self.note(title)
        yield lambda detail: None

    def _say(self, text: str, style: str) -> None:
        # A reader that has gone away must not cost the run its reports.
        with self._lock, contextlib.suppress(OSError):
            print(make_printable(text), file=sys.stderr, flush=True)


def showing_progress() -> contextlib.AbstractContextManager[PlainProgress]:
    if not sys.stderr.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        return contextlib.nullcontext(PlainProgress())
    from dlc_matrix.cli.live import live_progress  # rich is slow to import

    return live_progress()
