"""What a runtime is given, and what it must give back."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from dlc_matrix.host.network import Network
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.results.model import Ending
from dlc_matrix.scheduling.gpus import Gpu


@dataclass(frozen=True)
class Placement:
    """What a cell asks of a cluster, which chooses the cards itself."""

    gpus: int = 0
    # The node must have each label, with one of its values.
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Job:
    image: Image
    deviations: tuple[Deviation, ...]
    root: Path  # of the code under test
    pytest_args: tuple[str, ...]  # from the command line
    network: Network
    # The cards that it may be given, which is what code is compiled for.
    eligible: tuple[Gpu, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    locks: tuple[int, ...] = ()  # of the lease on those
    placement: Placement = field(default_factory=Placement)

    @property
    def locked(self) -> LockedCell:
        return self.image.locked

    @property
    def cell(self) -> Cell:
        return self.image.locked.cell


class GpuTaken(Exception):
    """A run that this one's leases do not reach has just taken the same card. Nothing has started."""


class WorkerLost(Exception):
    """The cluster took the cell's pod away, through no fault of the cell's. The message says how."""


class Output(Protocol):
    def log(self, data: bytes) -> None:
        """Some of what the cell printed."""

    def event(self, line: bytes) -> None:
        """One line of the cell's events. Each is given once, in order."""

    def waiting(self, why: str) -> None:
        """A cluster has not started the cell yet."""

    def placed(self, gpus: tuple[Gpu, ...]) -> None:
        """A cluster is starting it, on these cards."""


class Session(Protocol):
    """One cell's copy of the code. Both steps raise CellError if this host could not."""

    def install(self, job: Job) -> Ending:
        """Run the cell's `install` alone, while it holds no GPU."""

    def test(self, job: Job) -> Ending:
        """Run the cell, with its `install` unless that is done."""


class Runtime(Protocol):
    """Safe to share between threads."""

    name: str

    def admit(self, cell: Cell) -> tuple[Deviation, ...]:
        """What it cannot honour of the cell. Raises HostError if it cannot run the cell at all."""

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        """Build what the cell runs in, unless that is there."""

    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        """On the tar archive `source`. Nothing of the session outlives it but the artifacts."""
