"""How the stages tell the user what is going on, without knowing how it is shown."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from dlc_matrix.results.model import CellResult


class Progress(Protocol):
    """Called from many threads."""

    def task(self, title: str, *, done: str | None = None) -> AbstractContextManager[Callable[[str], None]]:
        """Shows work while the context is open; the callable updates its detail. `done` is said if it succeeds."""

    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...

    def finished(self, result: CellResult) -> None: ...
