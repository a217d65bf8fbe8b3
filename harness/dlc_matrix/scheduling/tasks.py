"""The unit of work, and the time limit that work runs under."""

import math
import time
from dataclasses import dataclass

from dlc_matrix.matrix.cell import Cell


@dataclass(frozen=True)
class Part:
    """Part `index` of `count`, counted from 1. The default is the whole cell."""

    index: int = 1
    count: int = 1

    def __str__(self) -> str:
        return f"part {self.index} of {self.count}"


@dataclass(frozen=True)
class Task:
    """A cell, or a part of one, that runs in a single container or environment."""

    cell: Cell
    part: Part = Part()

    @property
    def name(self) -> str:
        return f"{self.cell.id} ({self.part})" if self.part.count > 1 else self.cell.id


class Deadline:
    """A moment that is `seconds` from now. By default it never expires."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds

    @property
    def expired(self) -> bool:
        return time.monotonic() >= self._end

    def shorten(self, seconds: float) -> None:
        """Bring the deadline forward to `seconds` from now, unless it is earlier already."""
        self._end = min(self._end, time.monotonic() + seconds)
