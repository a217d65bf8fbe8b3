"""The interface between the workflows and a runtime, which is a way to run a cell."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal, Protocol

from dlc_matrix.errors import ALLOW_SUBSTITUTES, HostError
from dlc_matrix.host.network import Network
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.scheduling.durations import TestDurations
from dlc_matrix.scheduling.gpus import Gpu, discover_gpus, filter_by_model, list_mode_warnings
from dlc_matrix.scheduling.leases import decide_gpu_count
from dlc_matrix.scheduling.suitability import find_suitable_gpus, list_gpu_warnings
from dlc_matrix.scheduling.tasks import Part
from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.text import join_names

# The outcome of one check of `doctor`. The text says what was found and, after a semicolon, the fix.
Level = Literal["ok", "warning", "fault", "unchecked"]
Answer = tuple[Level, str]


@dataclass(frozen=True)
class Removable:
    """Something that `clean` can remove."""

    kind: str
    name: str
    remove: Callable[[], object]


@dataclass(frozen=True)
class Placement:
    """What a cell requests from a cluster, which chooses the GPUs itself."""

    gpus: int = 0
    # The node must have each of these labels, with one of the listed values.
    labels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


@dataclass(frozen=True)
class Preflight:
    """The result of checking a cell before it runs: where it will run, and with what."""

    runtime: "Runtime"
    deviations: tuple[Deviation, ...] = ()
    # How many GPUs to lease on this machine, and the GPUs to choose them from.
    gpus: int = 0
    eligible: tuple[Gpu, ...] = ()
    placement: Placement = field(default_factory=Placement)
    warnings: tuple[str, ...] = ()  # about those GPUs


@dataclass(frozen=True)
class Job:
    """Everything that a runtime needs to run a cell."""

    image: Image
    deviations: tuple[Deviation, ...]
    root: Path  # the directory of the code under test
    pytest_args: tuple[str, ...]  # from the command line
    network: Network
    # The GPUs that the cell may get. Extensions are compiled for these.
    eligible: tuple[Gpu, ...] = ()
    # The GPUs that it has leased, and the file descriptors that hold the lease.
    gpus: tuple[Gpu, ...] = ()
    locks: tuple[int, ...] = ()
    placement: Placement = field(default_factory=Placement)
    # The tests that --last-failed selects. If there are none, all tests run.
    last_failed: tuple[str, ...] = ()
    # For a split cell: this job's part, and what all parts need in order to divide the tests in the same way.
    part: Part = field(default_factory=Part)
    durations: TestDurations = field(default_factory=TestDurations)
    seed: int = 0
    # The hash of what the verdict depends on. With `resume`, a cluster may still have a killed run's job for it.
    fingerprint: str = ""
    resume: bool = False

    @property
    def locked(self) -> LockedCell:
        return self.image.locked

    @property
    def cell(self) -> Cell:
        return self.image.locked.cell


class GpuTaken(Exception):
    """A run that does not share our leases has just taken the same GPU. The cell has not started."""


class WorkerLost(Exception):
    """A cluster took away the cell's pod, job or node, which is not the cell's fault. The message says how."""


class Output(Protocol):
    """Receives what a running cell produces."""

    def log(self, data: bytes) -> None:
        """Receive a chunk of what the cell printed."""

    def event(self, line: bytes) -> None:
        """Receive one line of the cell's events. Each line is passed once, in order."""

    def waiting(self, why: str) -> None:
        """Report that the cell has not started yet, and why."""

    def placed(self, gpus: tuple[Gpu, ...], elapsed: float = 0) -> None:
        """Report that a cluster started the cell on these GPUs, `elapsed` seconds ago."""


class Session(Protocol):
    """One cell's copy of the code. Both methods raise HostError if the host cannot run the cell."""

    def install(self, job: Job) -> ExitStatus:
        """Run only the cell's `install` commands. This is called before GPUs are leased, if the cell needs any."""

    def test(self, job: Job) -> ExitStatus:
        """Run the cell's tests, after its `install` commands unless `install` was called."""


class Runtime(ABC):
    """A way to run cells. Its methods are called from several threads.

    A subclass must implement `prepare` and `session`. By default, a runtime supports every setting, uses the GPUs
    of this machine and pushes no images.
    """

    name: ClassVar[str]
    # Whether a cell gets the forward-compatibility libraries of its base image, which NVIDIA's container hook sets up.
    uses_base_image: ClassVar[bool] = False
    # Whether the container of `shell` can have a memory limit. If not, the shell opens without one.
    limits_memory: ClassVar[bool] = True
    # For WorkerLost: what a cell runs as, such as "pod", and the reason given if too many are lost.
    worker: ClassVar[str] = "worker"
    worker_lost: ClassVar[ReasonCode] = ReasonCode.JOB_LOST

    def __init__(self, context: RunContext) -> None:
        self.context = context
        self._gpus: Once[tuple[Gpu, ...]] = Once()
        # What `discover_gpus` has found wrong with the GPUs that it leaves out.
        self._gpu_problems: list[str] = []

    @abstractmethod
    def prepare(self, locked: LockedCell, step: Step) -> Image:
        """Return the image or environment that the cell runs in, and build it if it is missing."""

    @abstractmethod
    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        """Open a session on the tar archive `source`. Only the files in `artifacts` may outlive it."""

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        """Return the settings that this runtime cannot honour. Raise HostError if it cannot run the cell at all."""
        return ()

    def check_build(self, cell: Cell) -> Preflight:
        """Check that the cell can be built, which needs no GPU. Raise HostError if it cannot."""
        deviations = self.find_deviations(cell)
        if deviations and not cell.settings.substitutes:
            settings = join_names(deviation.kind for deviation in deviations)
            raise HostError(
                ReasonCode.UNSUPPORTED,
                f"the {self.name} runtime cannot give the cell its {settings}; "
                f"use Docker, or {ALLOW_SUBSTITUTES} to run without",
            )
        return Preflight(self, deviations)

    def check(self, cell: Cell, locked: LockedCell | None = None) -> Preflight:
        """Check that the cell can be built and run. Raise HostError if it cannot.

        This is called again as more becomes known: after locking, and after inspecting an existing image.
        """
        if cell.gpus == "0":
            return self.check_build(cell)
        matching = filter_by_model(cell, self._gpus.get(None, self.discover_gpus))
        try:
            count, shortage = decide_gpu_count(cell, len(matching))
        except HostError:
            self._refuse_if_gpus_are_lost()
            raise
        eligible = find_suitable_gpus(cell, locked, matching, count, in_container=self.uses_base_image)
        deviations = (*self.check_build(cell).deviations, *shortage)
        used = eligible if count else ()
        warnings = (*self._gpu_problems, *list_mode_warnings(used), *list_gpu_warnings(cell, locked, used))
        return Preflight(self, deviations, count, eligible, warnings=warnings)

    def _refuse_if_gpus_are_lost(self) -> None:
        """A cell that lacks GPUs because one is broken must not be skipped as if the host never had them."""
        if self._gpu_problems:
            raise HostError(ReasonCode.GPU_UNUSABLE, f"too few GPUs work for the cell: {self._gpu_problems[0]}")

    def discover_gpus(self) -> tuple[Gpu, ...]:
        """Return the GPUs that cells can lease. This is called at most once."""
        return discover_gpus(warn=self._gpu_problems.append)

    def default_jobs(self, cells: Sequence[Cell]) -> int:
        """Return how many cells to test at once without --jobs: one per GPU, or one per four cores."""
        jobs = max(1, (os.cpu_count() or 1) // 4)
        if all(cell.gpus == "0" for cell in cells):
            return jobs
        try:
            return max(jobs, len(self._gpus.get(None, self.discover_gpus)))
        except HostError:
            return jobs

    def verify(self, locked: LockedCell, step: Step) -> Image:
        """Like `prepare`, but also compare the image with what the cell asks for, if the runtime can."""
        return self.prepare(locked, step)

    def publish(self, image: Image, step: Step) -> None:  # noqa: B027, as overriding it is optional
        """Push the image to the cell's registry, if it has one."""

    def publish_metadata(self, image: Image) -> None:  # noqa: B027, as overriding it is optional
        """Push the metadata from which a machine without a container engine can find the image."""

    def build_manual_command(self, job: Job, contents: SnapshotContents, results: Path, *, shell: bool) -> list[str]:
        """Return the command line that runs the cell, or a shell in it, for `command` and `shell`."""
        raise HostError(ReasonCode.UNSUPPORTED, f"the {self.name} runtime has no container to start; use Docker")

    def list_checks(self, cells: Sequence[Cell]) -> dict[str, Callable[[], Answer]]:
        """Return the checks that `doctor` makes only for this runtime, by name. A check may raise HostError."""
        return {}

    @classmethod
    def find_removable(cls, *, leftovers_only: bool, warn: Callable[[str], None]) -> Iterator[Removable]:
        """Yield what only this runtime creates and no run is using, for `clean`."""
        return iter(())
