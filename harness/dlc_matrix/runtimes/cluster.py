"""What the runtimes that hand their cells to a cluster have in common."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Runtime

# The default of --jobs. Each job costs this machine a thread, and on Kubernetes a kubectl process.
DEFAULT_JOBS = 64


class ClusterRuntime(Runtime):
    """The cluster chooses a cell's node and GPUs, so `check` returns a `Placement` and leases nothing."""

    def default_jobs(self, cells: Sequence[Cell]) -> int:
        return DEFAULT_JOBS

    @abstractmethod
    def build_manifest(self, locked: LockedCell) -> str:
        """Return what would be submitted for the cell. Nothing is built."""

    @abstractmethod
    def join_manifests(self, manifests: Sequence[str]) -> str:
        """Return the text that `manifests` prints."""


@dataclass(frozen=True)
class WholeJobSession:
    """The session of a cell that leases no GPUs here, and so has no separate install stage."""

    run: Callable[[Job], ExitStatus]

    def install(self, job: Job) -> ExitStatus:
        return ExitStatus(0)

    def test(self, job: Job) -> ExitStatus:
        return self.run(job)
