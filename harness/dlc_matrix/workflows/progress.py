"""How the workflows report their progress without knowing how it is displayed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Protocol

from dlc_matrix.results.model import CellResult


class Progress(Protocol):
    """Its methods are called from several threads."""

    def task(self, title: str) -> contextlib.AbstractContextManager[Callable[[str], None]]:
        """Show `title` during the block, which gets a function that updates the detail."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def finished(self, result: CellResult) -> None: ...


class QuietProgress:
    """Passes warnings to a function, and shows nothing else."""

    def __init__(self, on_warning: Callable[[str], None]) -> None:
        self._on_warning = on_warning

    @contextlib.contextmanager
    def task(self, title: str) -> Iterator[Callable[[str], None]]:
        yield lambda detail: None

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        self._on_warning(text)

    def finished(self, result: CellResult) -> None:
        pass
