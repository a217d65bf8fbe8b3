"""Shares this run's GPUs between its cells."""

import collections
import contextlib
import threading
from collections.abc import Iterator, Sequence

from dlc_matrix.errors import HostProblem
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.text import counted

SKIPPED = "skipped-without-gpu"


def share_of(cell: Cell, available: int) -> tuple[int, tuple[Deviation, ...]]:
    """How many GPUs the cell gets on a host with this many."""
    wanted = max(available, 1) if cell.gpus == "all" else int(cell.gpus)
    if wanted <= available:
        return wanted, ()
    model = f"{cell.axes['gpu-model']} " if "gpu-model" in cell.axes else ""
    if cell.settings.without_gpu == "cpu":
        return available, (Deviation("gpus", f"{cell.gpus} {model}".strip(), str(available)),)
    shortage = f"it needs {counted(wanted, model + 'GPU')} and this host has {available or 'none'}"
    if cell.settings.without_gpu == "skip":
        raise HostProblem(SKIPPED, f'{shortage}; skipped, as without-gpu = "skip" asks')
    raise HostProblem("no-gpu", f'{shortage}; use a GPU host, or without-gpu = "cpu" (which --strict turns off)')


class Pool:
    """First come, first served, so that a cell which needs many cards is not starved by small ones."""

    def __init__(self, gpus: Sequence[Gpu], cancellation: Cancellation) -> None:
        self._free = list(gpus)
        self._cancellation = cancellation
        self._changed = threading.Condition()
        self._queue: collections.deque[object] = collections.deque()

    @contextlib.contextmanager
    def lease(self, count: int, eligible: Sequence[Gpu]) -> Iterator[tuple[Gpu, ...]]:
        held = self._take(count, eligible) if count else ()
        try:
            yield held
        finally:
            with self._changed:
                self._free += held
                self._changed.notify_all()

    def _take(self, count: int, eligible: Sequence[Gpu]) -> tuple[Gpu, ...]:
        ticket = object()
        with self._changed:
            self._queue.append(ticket)
            try:
                while self._queue[0] is not ticket or sum(gpu in eligible for gpu in self._free) < count:
                    self._changed.wait(0.2)
                    self._cancellation.check()
                held = tuple(gpu for gpu in self._free if gpu in eligible)[:count]
                self._free = [gpu for gpu in self._free if gpu not in held]
                return held
            finally:
                self._queue.remove(ticket)
                self._changed.notify_all()
