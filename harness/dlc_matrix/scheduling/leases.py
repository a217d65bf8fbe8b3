"""Shares the machine's GPUs between the cells of every run on it, by means of lock files."""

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
from dlc_matrix.scheduling.tasks import Deadline
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize

_POLL_SECONDS, _ENGINE_POLL_SECONDS = 0.02, 0.5
# A shorter wait is not reported, because cells that start together always wait briefly for each other.
_QUIET_SECONDS = 1


def decide_gpu_count(cell: Cell, available: int, where: str = "this host") -> tuple[int, tuple[Deviation, ...]]:
    """Return how many of the available GPUs the cell gets, and the deviation if that is fewer than it asks for."""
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
    # A process that inherits these file descriptors keeps the GPUs, even if dlc-matrix is killed.
    locks: tuple[int, ...] = ()


class GpuPool:
    """Leases GPUs in order of arrival, so that a cell that needs many is not starved by cells that need few."""

    def __init__(self, cancellation: Cancellation, held_elsewhere: Callable[[], Collection[str]] = frozenset) -> None:
        """`held_elsewhere` returns the UUIDs of GPUs that are in use without a lease, such as by a container."""
        self._cancellation = cancellation
        self._held_elsewhere = held_elsewhere
        self._queue_changed = threading.Condition()
        self._queue: list[tuple[object, frozenset[Gpu]]] = []
        self._set_aside: set[Gpu] = set()

    def set_aside(self, gpu: Gpu) -> bool:
        """From now on, lease this GPU only to a cell that has too few others. Return False if that was already so."""
        with self._queue_changed:
            is_new = gpu not in self._set_aside
            self._set_aside.add(gpu)
        return is_new

    def is_set_aside(self, gpu: Gpu) -> bool:
        return gpu in self._set_aside

    @contextlib.contextmanager
    def lease(
        self,
        count: int,
        eligible: Sequence[Gpu],
        deadline: Deadline | None = None,
        on_wait: Callable[[], None] = lambda: None,
    ) -> Iterator[Lease]:
        """Hold `count` of the eligible GPUs during the block.

        `on_wait` is called once if the GPUs are busy. Raises HostError if they are still busy at the deadline.
        """
        lease = Lease()
        if count:
            lease = self._acquire(count, eligible, _Wait(self._cancellation, deadline or Deadline(), on_wait))
        try:
            yield lease
        finally:
            for lock in lease.locks:
                os.close(lock)

    def _acquire(self, count: int, eligible: Sequence[Gpu], wait: "_Wait") -> Lease:
        with self._first_in_this_run(eligible, wait), contextlib.ExitStack() as first_in_line:
            # Every run takes these locks in the same order, which prevents deadlocks.
            for uuid in sorted(gpu.uuid for gpu in eligible):
                while (lock := try_lock(lock_directory() / f"next-{uuid}")) is None:
                    wait.sleep(_POLL_SECONDS)
                first_in_line.callback(os.close, lock)
            while (lease := self._try_to_acquire(count, eligible)) is None:
                wait.sleep(_POLL_SECONDS)
        return lease

    def _try_to_acquire(self, count: int, eligible: Sequence[Gpu]) -> Lease | None:
        trusted = [gpu for gpu in eligible if not self.is_set_aside(gpu)]
        with contextlib.ExitStack() as held:
            free = {}
            for gpu in trusted if len(trusted) >= count else eligible:
                if (lock := try_lock(lock_directory() / f"lease-{gpu.uuid}")) is not None:
                    held.callback(os.close, lock)
                    free[gpu] = lock
            if len(free) < count:
                return None
            busy = self._held_elsewhere()
            chosen = tuple(gpu for gpu in free if gpu.uuid not in busy)[:count]
            if len(chosen) == count:
                return Lease(chosen, tuple(os.dup(free[gpu]) for gpu in chosen))
        self._cancellation.sleep(_ENGINE_POLL_SECONDS)  # asking the engine costs more than trying a lock
        return None

    @contextlib.contextmanager
    def _first_in_this_run(self, eligible: Sequence[Gpu], wait: "_Wait") -> Iterator[None]:
        """Wait until no earlier cell of this run is waiting for any of the same GPUs."""
        ticket = (object(), frozenset(eligible))

        def is_first() -> bool:
            return not any(gpus & ticket[1] for _, gpus in self._queue[: self._queue.index(ticket)])

        with self._queue_changed:
            self._queue.append(ticket)
        try:
            while True:
                with self._queue_changed:
                    if self._queue_changed.wait_for(is_first, 0.2):
                        break
                wait.check()
            yield
        finally:
            with self._queue_changed:
                self._queue.remove(ticket)
                self._queue_changed.notify_all()


class _Wait:
    """One cell's wait for GPUs. It ends with an error on cancellation or at the deadline."""

    def __init__(self, cancellation: Cancellation, deadline: Deadline, on_wait: Callable[[], None]) -> None:
        self._cancellation = cancellation
        self._deadline = deadline
        self._on_wait = on_wait
        self._quiet_until = Deadline(_QUIET_SECONDS)
        self._reported = False

    def sleep(self, seconds: float) -> None:
        self._cancellation.sleep(seconds)
        self.check()

    def check(self) -> None:
        self._cancellation.check()
        if self._deadline.expired:
            raise HostError(
                ReasonCode.NO_GPU, "the GPUs were still busy when the run's time was up; run the cell again"
            )
        if self._quiet_until.expired and not self._reported:
            self._reported = True
            self._on_wait()
