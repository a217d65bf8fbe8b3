"""Whether this host can run a cell, known before anything is built."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from dlc_matrix.errors import HostProblem
from dlc_matrix.host.engine import Engine, processor
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.runtimes.container import host_mounts
from dlc_matrix.scheduling.gpus import Gpu, discover
from dlc_matrix.scheduling.pool import share_of
from dlc_matrix.scheduling.suitability import suitable
from dlc_matrix.support.once import Once


@dataclass(frozen=True)
class Admission:
    gpus: int = 0
    deviations: tuple[Deviation, ...] = ()
    eligible: tuple[Gpu, ...] = ()


class Host:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._engine: Once[Engine] = Once()

    @property
    def engine(self) -> Engine:
        return self._engine.get(None, Engine)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return () if isinstance(self._discovery, HostProblem) else self._discovery

    def can_build(self, cell: Cell) -> None:
        platform = cell.settings.platform or processor()
        if platform != self.engine.processor:
            other = "choose a DLC for this one" if cell.spec else f'set platform = "{self.engine.processor}"'
            raise HostProblem(
                "wrong-processor",
                f"the cell is for {platform} and the engine runs on {self.engine.processor}; "
                f"use another host, or {other}",
            )

    def admit(self, cell: Cell, locked: LockedCell | None = None) -> Admission:
        """Asked again as more is known of the cell: after its lock, and after a look into an existing image."""
        admission = Admission()
        if cell.gpus != "0":
            if isinstance(self._discovery, HostProblem):
                raise self._discovery
            count, deviations = share_of(cell, len(self.gpus))
            admission = Admission(count, deviations, suitable(cell, locked, self.gpus, count))
        self.can_build(cell)
        host_mounts(cell, self._root)
        return admission

    @cached_property
    def _discovery(self) -> tuple[Gpu, ...] | HostProblem:
        try:
            return discover()
        except HostProblem as problem:
            return problem
