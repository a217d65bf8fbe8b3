"""What a runtime is given, and what it must give back."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from dlc_matrix.images.builder import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.results.model import Ending
from dlc_matrix.scheduling.gpus import Gpu


@dataclass(frozen=True)
class Job:
    image: Image
    gpus: tuple[Gpu, ...]
    deviations: tuple[Deviation, ...]
    root: Path  # of the code under test
    pytest_args: tuple[str, ...]  # from the command line
    certificates: Path | None
    proxies: Mapping[str, str]

    @property
    def locked(self) -> LockedCell:
        return self.image.locked


class Output(Protocol):
    def log(self, data: bytes) -> None:
        """Some of what the cell printed."""

    def event(self, line: bytes) -> None:
        """One line of the cell's events. Each is given once, in order."""


class Runtime(Protocol):
    def run(self, job: Job, source: Path, output: Output, artifacts: Path) -> Ending:
        """Run the cell on the tar archive `source`. Raises CellProblem if this host could not."""
