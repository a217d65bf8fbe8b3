"""Runs a cell in a container."""

import contextlib
import dataclasses
import threading
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine, temporary_container
from dlc_matrix.engines.errors import EngineError, GpuStartError, NoGpuSupportError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.engines.nvidia import adapt_to_wsl, describe_fix
from dlc_matrix.errors import HostError
from dlc_matrix.host.architecture import require_architecture
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.images.builder import ImageBuilder, Step
from dlc_matrix.images.image import Image
from dlc_matrix.images.publishing import ImagePublisher
from dlc_matrix.incell.protocol import EVENTS_FILE
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import GpuTaken, Job, Output, Preflight, Runtime, Session
from dlc_matrix.runtimes.container import CONTAINER_PATHS, CellContainer, describe_container, resolve_host_mounts
from dlc_matrix.runtimes.container_labels import find_busy_gpus, make_labels
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.gpu_probe import find_remote_nvidia_smi
from dlc_matrix.runtimes.manual import build_run_command
from dlc_matrix.runtimes.payload import Variables, build_payload
from dlc_matrix.runtimes.streams import GRACE_SECONDS, Relay, pack_files, unpack_results
from dlc_matrix.scheduling.gpus import Gpu, discover_gpus
from dlc_matrix.scheduling.suitability import filter_by_image_requirement
from dlc_matrix.util.concurrency import Cancellation, Once


class DockerRuntime(Runtime):
    name = "docker"
    uses_base_image = True

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._network = context.network
        self._cancellation = context.cancellation
        self._builder: Once[ImageBuilder] = Once()
        self._publisher: Once[ImagePublisher] = Once()

    @property
    def engine(self) -> ContainerEngine:
        return self.context.engine

    def discover_gpus(self) -> tuple[Gpu, ...]:
        return discover_gpus(find_remote_nvidia_smi(lambda: self.engine, self._cancellation), self._gpu_problems.append)

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        require_architecture(cell, self.engine.info.architecture)
        return ()

    def check(self, cell: Cell, locked: LockedCell | None = None) -> Preflight:
        preflight = super().check(cell, locked)
        resolve_host_mounts(cell, self.context.root)  # raises if a mount is missing
        eligible = filter_by_image_requirement(cell, locked, preflight.eligible, preflight.gpus)
        return dataclasses.replace(preflight, eligible=eligible)

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        return self._get_builder().prepare_image(locked, step, verify=False)

    def verify(self, locked: LockedCell, step: Step) -> Image:
        return self._get_builder().prepare_image(locked, step, verify=True)

    def publish(self, image: Image, step: Step) -> None:
        self._get_publisher().publish(image, step)

    def publish_metadata(self, image: Image) -> None:
        self._get_publisher().publish_metadata(image)

    def build_manual_command(self, job: Job, contents: SnapshotContents, results: Path, *, shell: bool) -> list[str]:
        return build_run_command(self.engine, job, contents, results, shell=shell)

    def _get_builder(self) -> ImageBuilder:
        return self._builder.get(None, lambda: ImageBuilder(self.engine, self._network(), self._cancellation))

    def _get_publisher(self) -> ImagePublisher:
        return self._publisher.get(None, lambda: ImagePublisher(self.engine, self._network(), self._cancellation))

    @contextlib.contextmanager
    def session(self, source: Path, output: Output, artifacts: Path) -> Iterator[Session]:
        session = _Session(self.engine, self._cancellation, source, output, artifacts)
        try:
            yield session
        finally:
            if session.installed:
                with contextlib.suppress(EngineError, OSError):
                    self.engine.remove_image(session.installed, force=True, keep_parents=True)


class PodmanRuntime(DockerRuntime):
    """The two runtimes differ only in their engine, which the run's context provides."""

    name = "podman"


@contextlib.contextmanager
def created(engine: ContainerEngine, container: CellContainer, cell_id: str) -> Iterator[str]:
    """Create a container and yield its name. The container is removed however the block ends."""
    name = f"{LABEL}-{cell_id}-{uuid.uuid4().hex[:8]}"
    labels = make_labels(cell_id, container.gpus, container.timeout)
    environment = {**container.variables.values, **container.variables.passed_values}
    with temporary_container(engine, name, adapt_to_wsl(engine.info, container.to_request(labels, environment))):
        # Check after creating the container. If two runs take a GPU at once, at least one then sees the other.
        if container.gpus and find_busy_gpus(engine, excluding=name).intersection(container.gpus):
            raise GpuTaken
        yield name


@dataclass
class _Session:
    engine: ContainerEngine
    cancellation: Cancellation
    source: Path
    output: Output
    artifacts: Path
    # The image that `install` committed. GPUs cannot be added to a container, so the tests run in a new one.
    installed: str | None = None

    def install(self, job: Job) -> ExitStatus:
        container = describe_container(job)
        # A container's variables would be committed to the image, so pass them in a file that the cell deletes.
        files = build_payload(job, CONTAINER_PATHS, "install", more=container.variables.passed_values)
        without_secrets = dataclasses.replace(container, variables=Variables(container.variables.values, ()))
        with created(self.engine, without_secrets, job.cell.id) as name:
            status = self._run(name, job, files)
            if not status.exit_code:
                self.installed = self.engine.commit(name)
            return status

    def test(self, job: Job) -> ExitStatus:
        container = describe_container(job)
        if self.installed:
            # The committed image has NVIDIA_VISIBLE_DEVICES=void, because the install ran without GPUs.
            values = {"NVIDIA_VISIBLE_DEVICES": ",".join(container.gpus), **container.variables.values}
            variables = Variables(values, container.variables.passed)
            container = dataclasses.replace(container, image=self.installed, variables=variables)
        with created(self.engine, container, job.cell.id) as name:
            return self._run(name, job, build_payload(job, CONTAINER_PATHS, "test" if self.installed else "all"))

    def _run(self, name: str, job: Job, files: dict[str, bytes]) -> ExitStatus:
        engine, relay = self.engine, Relay(self.output)
        engine.copy_in(name, "/", pack_files(files, CONTAINER_PATHS.harness))
        if not self.installed:
            with self.source.open("rb") as archive:
                engine.copy_in(name, CONTAINER_PATHS.top, archive)
        self.cancellation.check()
        # Attach before starting, because the engine keeps no log and early output would be lost.
        with self._explain_gpu_errors(job), engine.attach(name) as frames:
            engine.start(name)
            with self._kill_on_timeout(name, job.cell.settings.timeout) as overdue:
                for frame in frames:
                    relay.feed(*frame)
                exited = engine.wait(name)
        # A cancelled run has no time for artifacts, but keeps the tests that finished.
        path = f"{CONTAINER_PATHS.results}/{EVENTS_FILE}" if self.cancellation.requested else CONTAINER_PATHS.results
        if archive_chunks := engine.copy_out(name, path):  # None if the cell died before creating it
            unpack_results(archive_chunks, relay.relayed_bytes, self.output, self.artifacts)
        self.cancellation.check()
        return ExitStatus(exited.code, exited.out_of_memory, overdue.is_set())

    @contextlib.contextmanager
    def _explain_gpu_errors(self, job: Job) -> Iterator[None]:
        try:
            yield
        except GpuStartError as error:
            if not job.gpus:
                raise
            message = (
                f"the engine could not give the cell its GPU; {describe_fix(self.engine.info)}, "
                f"and check that the driver is new enough for {job.image.base}\n{error.detail}"
            )
            kind = EngineError if isinstance(error, NoGpuSupportError) else HostError
            raise kind(ReasonCode.GPU_UNUSABLE, message) from None

    @contextlib.contextmanager
    def _kill_on_timeout(self, name: str, timeout: float) -> Iterator[threading.Event]:
        overdue = threading.Event()

        def expire() -> None:
            overdue.set()
            self.engine.kill(name)

        timer = threading.Timer(timeout + GRACE_SECONDS, expire)
        timer.daemon = True
        timer.start()
        try:
            with self.cancellation.stopping(lambda: self.engine.kill(name)):
                yield overdue
        finally:
            timer.cancel()
