"""Runs cells on a Slurm cluster, from one of its login nodes."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.architecture import host_architecture, require_architecture
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import THIS_MACHINE, Image
from dlc_matrix.images.publishing import describe_locked_image, is_determined_by_lock
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.apptainer import checks, program
from dlc_matrix.runtimes.apptainer.images import (
    JOBS,
    ImageConverter,
    create_directory,
    find_converted,
    get_default_directory,
    get_directory,
    get_own_directory,
)
from dlc_matrix.runtimes.base import Answer, Job, Output, Placement, Preflight, Removable, Session
from dlc_matrix.runtimes.cluster import ClusterRuntime, WholeJobSession
from dlc_matrix.runtimes.container import resolve_host_mounts
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.slurm import environments, script, upkeep
from dlc_matrix.runtimes.slurm.placement import GPU_TYPE, Node, choose_minutes, choose_placement, list_nodes
from dlc_matrix.runtimes.slurm.queue import Queue
from dlc_matrix.runtimes.slurm.session import Cluster, JobSession
from dlc_matrix.util.concurrency import Once

_INSTALLERS = 4


class SlurmRuntime(ClusterRuntime):
    name = "slurm"
    worker = "job"

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._converter = ImageConverter(context)
        self._nodes: Once[list[Node]] = Once()
        self._cluster: Once[Cluster] = Once()

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        require_architecture(cell, host_architecture())
        try:
            program.require_apptainer()
        except HostError as error:
            environments.require_substitute(cell, error)
        return ()

    def check(self, cell: Cell, locked: LockedCell | None = None) -> Preflight:
        placement, shortage = choose_placement(cell, self._list_nodes())
        self.find_deviations(cell)
        resolve_host_mounts(cell, self.context.root)  # raises if a mount is missing
        return Preflight(self, shortage, placement=placement)

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        try:
            return self._converter.prepare(locked, step)
        except HostError as error:
            environments.require_substitute(locked.cell, error)
        return environments.build_venv(locked, create_directory(locked.cell, self.context.root), self.context, step)

    def publish(self, image: Image, step: Step) -> None:
        self._converter.publish(image, step)

    def publish_metadata(self, image: Image) -> None:
        self._converter.publish_metadata(image)

    @contextlib.contextmanager
    def session(self, source: Path, output: Output, artifacts: Path) -> Iterator[Session]:
        def run(job: Job) -> ExitStatus:
            requests, images = self._list_requests(job.cell, job.placement), get_directory(job.cell, job.root)
            return JobSession(job, requests, images, self._connect(), output, artifacts).run(source)

        yield WholeJobSession(run)

    def build_manifest(self, locked: LockedCell) -> str:
        """A name in capitals stands for what is known only in a run."""
        cell, root = locked.cell, self.context.root
        images, described = get_directory(cell, root), describe_locked_image(locked)
        environment = find_converted(described, images) if is_determined_by_lock(locked) else images / "IMAGE"
        try:
            placement, _ = choose_placement(cell, self._list_nodes())
            requests = self._list_requests(cell, placement)
            if cell.settings.substitutes and not program.is_installed():
                described, environment = Image(locked, "", THIS_MACHINE, ""), get_own_directory(images) / "venvs/VENV"
        except HostError as error:
            if error.code != ReasonCode.NO_CLUSTER or cell.gpus == "all":
                raise
            # Away from the cluster, the model is taken to be the name of a type.
            kind = {GPU_TYPE: (cell.axes["gpu-model"].lower().replace(" ", "_"),)} if "gpu-model" in cell.axes else {}
            placement = Placement(int(cell.gpus), kind)
            requests = script.list_requests(cell, placement, choose_minutes(cell, []))
        job = Job(described, (), root, (), self.context.network(), placement=placement)
        directory = get_own_directory(images) / JOBS / f"{cell.id}-RANDOM"
        launch = environments.describe_launch(job, images, directory, environment)
        return script.render_script(requests, directory, launch.command)

    def join_manifests(self, manifests: Sequence[str]) -> str:
        return "\n".join(manifests).rstrip("\n")

    def list_checks(self, cells: Sequence[Cell]) -> dict[str, Callable[[], Answer]]:
        def check_image(check: Callable[[], Answer]) -> Answer:
            level, message = check()
            if level == "fault" and cells and all(cell.settings.substitutes and not cell.image for cell in cells):
                return "warning", f"{message.partition('; ')[0]}, so this matrix's cells run in virtual environments"
            return level, message

        def check_jobs() -> Answer:
            requests = []
            for cell in cells:
                try:
                    requests.append(self._list_requests(cell, choose_placement(cell, self._list_nodes())[0]))
                except HostError as error:
                    if error.code != ReasonCode.SKIPPED_WITHOUT_GPU:
                        raise
            return upkeep.check_requests(requests) if requests else ("unchecked", "there is no cell to submit")

        def check_directories() -> Answer:
            directories = list(dict.fromkeys(create_directory(cell, self.context.root) for cell in cells))
            return upkeep.check_directories(directories or [get_default_directory()], self._list_nodes())

        return {
            "cluster": lambda: upkeep.check_cluster(self._list_nodes()),
            "jobs": check_jobs,
            "shared": check_directories,
            "apptainer": partial(check_image, checks.check_apptainer),
            "images": partial(check_image, partial(checks.check_image_source, self._converter, cells)),
        }

    @classmethod
    def find_removable(cls, *, leftovers_only: bool, warn: Callable[[str], None]) -> Iterator[Removable]:
        return upkeep.find_removable(leftovers_only=leftovers_only, warn=warn)

    def _list_nodes(self) -> list[Node]:
        return self._nodes.get(None, list_nodes)

    def _list_requests(self, cell: Cell, placement: Placement) -> list[str]:
        return script.list_requests(cell, placement, choose_minutes(cell, self._list_nodes()))

    def _connect(self) -> Cluster:
        cancellation = self.context.cancellation
        return self._cluster.get(
            None, lambda: Cluster(Queue(cancellation), cancellation, threading.Semaphore(_INSTALLERS))
        )
