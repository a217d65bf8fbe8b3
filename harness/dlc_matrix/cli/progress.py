"""Shows progress on standard error: a live display on a terminal, and plain lines anywhere else."""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator

from dlc_matrix.reports.text import format_status, format_test_counts
from dlc_matrix.results.model import CellResult, Status
from dlc_matrix.util.text import first_line, format_duration, make_printable


def get_status_style(status: Status) -> str:
    if status is Status.PASSED:
        return "green"
    return "red" if status.failing else "yellow"


class PlainProgress:
    def __init__(self) -> None:
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def task(self, title: str) -> Iterator[Callable[[str], None]]:
        self.note(title)
        yield lambda detail: None

    def note(self, text: str) -> None:
        self._print(text, "")

    def warn(self, text: str) -> None:
        self._print(f"warning: {text}", "yellow")

    def finished(self, result: CellResult) -> None:
        if result.cases:
            detail = f"{format_test_counts(result)} in {format_duration(result.seconds)}"
        else:
            detail = first_line(result.reason.message)
        self._print(f"{format_status(result)} {result.id}: {detail}", get_status_style(result.status))

    def _print(self, text: str, style: str) -> None:
        # If the reader of a pipe has exited, the run must still go on and write its reports.
        with self._lock, contextlib.suppress(OSError):
            print(make_printable(text), file=sys.stderr, flush=True)


class LiveProgress(PlainProgress):
    """Shows a spinner for each task. rich is slow to import, so only this class imports it."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
        from rich.table import Column

        super().__init__()
        self.display = Progress(
            SpinnerColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            TextColumn("{task.fields[detail]}", "dim", markup=False, table_column=Column(no_wrap=True, ratio=1)),
            console=Console(stderr=True),
            transient=True,
            expand=True,
            redirect_stdout=False,
        )

    @contextlib.contextmanager
    def task(self, title: str) -> Iterator[Callable[[str], None]]:
        task = self.display.add_task(title, total=None, detail="")
        try:
            yield lambda detail: self.display.update(task, detail=make_printable(first_line(detail)))
        finally:
            self.display.remove_task(task)

    def _print(self, text: str, style: str) -> None:
        from rich.text import Text

        with contextlib.suppress(OSError):
            self.display.console.print(Text(make_printable(text), style), soft_wrap=True)


@contextlib.contextmanager
def show_progress() -> Iterator[PlainProgress]:
    if not sys.stderr.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        yield PlainProgress()
    else:
        progress = LiveProgress()
        with progress.display:
            yield progress
