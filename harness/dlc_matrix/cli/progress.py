"""Progress on standard error: live on a terminal, plain lines anywhere else."""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from dlc_matrix.cli.tables import STYLES
from dlc_matrix.reports.wording import printable, status_of, tests_of
from dlc_matrix.results.model import CellResult
from dlc_matrix.support.text import duration, first_line


class PlainProgress:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def task(self, title: str, *, done: str | None = None) -> Iterator[Callable[[str], None]]:
        started = time.monotonic()
        with self._showing(title) as update:
            yield update
        if done:
            self.note(f"{done} in {duration(time.monotonic() - started)}")

    def note(self, text: str) -> None:
        self._say(text, "")

    def warn(self, text: str) -> None:
        self._say(f"warning: {text}", "yellow")

    def finished(self, result: CellResult) -> None:
        detail = (
            f"{tests_of(result)} in {duration(result.seconds)}" if result.cases else first_line(result.reason.message)
        )
        self._say(f"{status_of(result)} {result.id}: {detail}", STYLES[result.status])

    @contextlib.contextmanager
    def _showing(self, title: str) -> Iterator[Callable[[str], None]]:
        self.note(title)
        yield lambda detail: None

    def _say(self, text: str, style: str) -> None:
        # A reader that has gone away must not cost the run its reports.
        with self._lock, contextlib.suppress(OSError):
            print(printable(text), file=sys.stderr, flush=True)


class LiveProgress(PlainProgress):
    def __init__(self, display: Progress) -> None:
        super().__init__()
        self._display = display

    @contextlib.contextmanager
    def _showing(self, title: str) -> Iterator[Callable[[str], None]]:
        task = self._display.add_task(title, total=None, detail="")
        try:
            yield lambda detail: self._display.update(task, detail=printable(first_line(detail)))
        finally:
            self._display.remove_task(task)

    def _say(self, text: str, style: str) -> None:
        with contextlib.suppress(OSError):
            self._display.console.print(Text(printable(text), style), soft_wrap=True)


@contextlib.contextmanager
def showing_progress() -> Iterator[PlainProgress]:
    console = Console(stderr=True)
    if not sys.stderr.isatty() or console.is_dumb_terminal:
        yield PlainProgress()
        return
    columns = (
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[detail]}", "dim", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=console, transient=True, expand=True, redirect_stdout=False) as display:
        yield LiveProgress(display)
