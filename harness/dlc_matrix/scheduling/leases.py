"""Shares the machine's GPUs between the cells of every run on it."""

import contextlib
import os
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import lock_directory, try_lock
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize

_POLL_SECONDS, _ENGINE_POLL_SECONDS = 0.02, 0.5


def decide_gpu_count(cell: Cell, available: int, where: str = "this host") -> tuple[int, tuple[Deviation, ...]]:
    """How many GPUs the cell gets on a host with this many."""
    wanted = max(available, 1) if cell.gpus == "all" else int(cell.gpus)
    if wanted <= available:
        return wanted, ()
    model = f"{cell.axes['gpu-model']} " if "gpu-model" in cell.axes else ""
    if cell.settings.without_gpu == "cpu":
        return available, (Deviation("gpus", f"{cell.gpus} {model}".strip(), str(available)),)
    shortage = f"it needs {pluralize(wanted, model + 'GPU')} and {where} has {available or 'none'}"
    if cell.settings.without_gpu == "skip":
        raise HostError(ReasonCode.SKIPPED_WITHOUT_GPU, f'{shortage}; skipped, as without-gpu = "skip" asks')
    raise HostError(ReasonCode.NO_GPU, f'{shortage}; use a GPU host, or without-gpu = "cpu" (which --strict turns off)')


@dataclass(frozen=True)
class Lease:
    gpus: tuple[Gpu, ...] = ()
    # A process that inherits these descriptors keeps the cards, even if the harness is killed.
    locks: tuple[int, ...] = ()


class GpuPool:
    """Whoever is next in line for a card keeps others from it, so a cell that needs many is not starved."""

    def __init__(self, cancellation: Cancellation, held_elsewhere: Callable[[], Collection[str]] = frozenset) -> None:
        """`held_elsewhere` gives the UUIDs that are in use although their lease is free."""
        self._cancellation = cancellation
        self._held_elsewhere = held_elsewhere
        self._changed = threading.Condition()
        self._queue: list[tuple[object, frozenset[Gpu]]] = []

    @contextlib.contextmanager
    def lease(self, count: int, eligible: Sequence[Gpu]) -> Iterator[Lease]:
        with contextlib.ExitStack() as held:
            yield self._take(count, eligible, held) if count else Lease()

    def _take(self, count: int, eligible: Sequence[Gpu], held: contextlib.ExitStack) -> Lease:
        with self._first_in_this_run(eligible), contextlib.ExitStack() as line:
            for uuid in sorted(gpu.uuid for gpu in eligible):  # in one order everywhere, so that none deadlock
                while (place := try_lock(lock_directory() / f"next-{uuid}")) is None:
                    self._cancellation.sleep(_POLL_SECONDS)
                line.callback(os.close, place)
            while (lease := self._try(count, eligible)) is None:
                self._cancellation.sleep(_POLL_SECONDS)
        for lock in lease.locks:
            held.callback(os.close, lock)
        return lease

    def _try(self, count: int, eligible: Sequence[Gpu]) -> Lease | None:
        with contextlib.ExitStack() as looking:
            free = {}
            for gpu in eligible:
                if (lock := try_lock(lock_directory() / f"lease-{gpu.uuid}")) is not None:
                    looking.callback(os.close, lock)
                    free[gpu] = lock
            if len(free) < count:
                return None
            busy = self._held_elsewhere()
            chosen = tuple(gpu for gpu in free if gpu.uuid not in busy)[:count]
            if len(chosen) == count:
                return Lease(chosen, tuple(os.dup(free[gpu]) for gpu in chosen))
        self._cancellation.sleep(_ENGINE_POLL_SECONDS)
        return None

    @contextlib.contextmanager
    def _first_in_this_run(self, eligible: Sequence[Gpu]) -> Iterator[None]:
        ticket = (object(), frozenset(eligible))
        with self._changed:
            self._queue.append(ticket)
        try:
            with self._changed:
                while any(cards & ticket[1] for _, cards in self._queue[: self._queue.index(ticket)]):
                    self._changed.wait(0.2)
                    self._cancellation.check()
            yield
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()
