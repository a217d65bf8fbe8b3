"""Chooses other GPUs for a task whose GPUs do not work, and sets the bad ones aside for the rest of the run."""

import dataclasses
from collections.abc import Callable, Sequence

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.runtimes.base import Preflight
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.util.text import first_line, join_names

# Each try installs the code again, and the fault may be the cell's own, such as a torch build without CUDA.
MAX_TRIES = 4


class GpuRetries:
    """A failed check does not show whether the GPU or the cell is at fault. A pass on another GPU does."""

    def __init__(self, cell: Cell, preflight: Preflight, warn: Callable[[str], None]) -> None:
        self.preflight = preflight  # without the GPUs that have failed
        self._cell = cell
        self._warn = warn
        self._pool = preflight.runtime.context.gpu_pool
        self._failures: list[tuple[tuple[Gpu, ...], str]] = []
        self._suspects: list[Gpu] = []
        self._left_out: list[Gpu] = []
        if cell.gpus == "all":
            bad = [gpu for gpu in preflight.eligible if self._pool.is_set_aside(gpu)]
            self._left_out = bad if bad and self._exclude(bad) else []

    @property
    def notes(self) -> tuple[str, ...]:
        """What the cell's report says about the GPUs that it could not use."""
        return (
            *(f"ran without {gpu}, which was set aside after another cell's check failed" for gpu in self._left_out),
            *(f"{join_names(map(str, gpus))} failed for this cell: {cause}" for gpus, cause in self._failures),
        )

    def retry(self, leased: Sequence[Gpu], blamed: Sequence[str], message: str) -> bool:
        """Record that the leased GPUs failed, and return whether the task can start again on others.

        `blamed` has the UUIDs of those that are known to fail on their own.
        """
        if not (self.preflight.gpus and leased):  # A cluster chooses the GPUs itself.
            return False
        suspects = tuple(gpu for gpu in leased if gpu.uuid in blamed or len(leased) == 1)
        self._suspects += suspects
        self._failures.append(
            (suspects or tuple(leased), first_line(message).removeprefix("the cell cannot use its GPU: "))
        )
        return len(self._failures) < MAX_TRIES and self._exclude(suspects or leased)

    def confirm(self) -> None:
        """Record that the task's current GPUs work, so that its earlier ones were at fault."""
        while self._suspects:
            if self._pool.set_aside(gpu := self._suspects.pop(0)):
                self._warn(
                    f"{gpu} is set aside for the rest of the run: {self._cell.id} failed on it, and works on another"
                )

    def _exclude(self, gpus: Sequence[Gpu]) -> bool:
        """Leave these GPUs out, unless too few would remain."""
        eligible = tuple(gpu for gpu in self.preflight.eligible if gpu not in gpus)
        count = len(eligible) if self._cell.gpus == "all" else self.preflight.gpus
        if not 0 < count <= len(eligible):
            return False
        self.preflight = dataclasses.replace(self.preflight, gpus=count, eligible=eligible)
        return True
