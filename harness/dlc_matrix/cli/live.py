"""Progress on a terminal."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn
from rich.table import Column
from rich.text import Text

from dlc_matrix.cli.progress import PlainProgress
from dlc_matrix.reports.text import make_printable
from dlc_matrix.util.text import first_line


class LiveProgress(PlainProgress):
    def __init__(self, display: Progress) -> None:
        super().__init__()
        self._display = display

    @contextlib.contextmanager
    def _showing(self, title: str) -> Iterator[Callable[[str], None]]:
        task = self._display.add_task(title, total=None, detail="")
        try:
            yield lambda detail: self._display.update(task, detail=make_printable(first_line(detail)))
        finally:
            self._display.remove_task(task)

    def _say(self, text: str, style: str) -> None:
        with contextlib.suppress(OSError):
            self._display.console.print(Text(make_printable(text), style), soft_wrap=True)


@contextlib.contextmanager
def live_progress() -> Iterator[LiveProgress]:
    console = Console(stderr=True)
    columns = (
        SpinnerColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
        TextColumn("{task.fields[detail]}", "dim", markup=False, table_column=Column(no_wrap=True, ratio=1)),
    )
    with Progress(*columns, console=console, transient=True, expand=True, redirect_stdout=False) as display:
        yield LiveProgress(display)
