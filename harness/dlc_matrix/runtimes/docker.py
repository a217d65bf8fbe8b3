"""Runs a cell in a container, through the docker SDK."""

import contextlib
import os
import re
import threading
import uuid
from collections.abc import Iterator
from pathlib import Path

from docker.errors import APIError, NotFound
from docker.types import DeviceRequest, LogConfig, Mount

from dlc_matrix.errors import HostProblem
from dlc_matrix.host.engine import LABEL, Engine, engine_faults
from dlc_matrix.results.model import Ending
from dlc_matrix.runtimes.archives import pack, unpack_results
from dlc_matrix.runtimes.container import HARNESS, RESULTS, Container, container_of, harness_files
from dlc_matrix.runtimes.protocol import Job, Output
from dlc_matrix.support.cancellation import Cancellation

# The cell keeps its own time limit. This is for one that is too stuck to.
GRACE_SECONDS = 30
_GPU_REFUSED = re.compile(r"device driver|CDI|nvidia|prestart hook", re.I)


class DockerRuntime:
    def __init__(self, engine: Engine, cancellation: Cancellation) -> None:
        self._engine = engine
        self._api = engine.api
        self._cancellation = cancellation

    def run(self, job: Job, source: Path, output: Output, artifacts: Path) -> Ending:
        with engine_faults(), self.created(container_of(job), job.locked.cell.id) as name:
            self._api.put_archive(name, "/", pack(harness_files(job), HARNESS))
            with source.open("rb") as archive:
                self._api.put_archive(name, "/", archive)
            self._cancellation.check()
            # Attached before the start, so that nothing is missed although the engine keeps no log.
            frames = self._api.attach(name, stream=True, demux=True)
            with contextlib.closing(frames):
                self._start(name, job)
                with self._killed_when_due(name, job.locked.cell.settings.timeout) as overdue:
                    events_given = _follow(frames, output)
                    code = self._api.wait(name)["StatusCode"]
            state = self._api.inspect_container(name)["State"]
            self._cancellation.check()
            with contextlib.suppress(NotFound):  # it died before it made the folder
                unpack_results(self._api.get_archive(name, RESULTS)[0], events_given, output, artifacts)
            return Ending(code, state["OOMKilled"], overdue.is_set())

    @contextlib.contextmanager
    def created(self, container: Container, cell_id: str) -> Iterator[str]:
        """The container's name. It is removed on every way out."""
        name = f"{LABEL}-{cell_id}-{uuid.uuid4().hex[:8]}"
        # As `--gpus device=…` sends it. For no GPU there must be no request: an empty one can mean all of them.
        requests = [DeviceRequest(device_ids=list(container.gpus), capabilities=[["gpu"]])] if container.gpus else None
        host_config = self._api.create_host_config(
            init=True,
            device_requests=requests,
            shm_size=container.shm_size,
            mem_limit=container.memory,
            memswap_limit=container.memory,
            mounts=[Mount(m.target, m.source, m.kind, m.read_only) for m in container.mounts],  # type: ignore[arg-type]
            log_config=LogConfig(type="none"),
        )
        with self._engine.removing(name):
            self._api.create_container(
                container.image,
                entrypoint=[container.python],
                command=[HARNESS],
                user="0",
                name=name,
                environment={
                    **container.env,
                    **{variable: os.environ[variable] for variable in container.passed},
                },
                labels={f"{LABEL}.cell": cell_id},
                host_config=host_config,
            )
            yield name

    def _start(self, name: str, job: Job) -> None:
        try:
            self._api.start(name)
        except APIError as error:
            if not (job.gpus and _GPU_REFUSED.search(str(error.explanation))):
                raise
            raise HostProblem(
                "gpu-unusable",
                "the engine could not give the cell its GPU; install the NVIDIA Container Toolkit and restart Docker, "
                f"and check that the driver is new enough for {job.image.base}\n{error.explanation}",
            ) from None

    @contextlib.contextmanager
    def _killed_when_due(self, name: str, timeout: float) -> Iterator[threading.Event]:
        overdue = threading.Event()

        def expire() -> None:
            overdue.set()
            self._engine.kill(name)

        timer = threading.Timer(timeout + GRACE_SECONDS, expire)
        timer.daemon = True
        timer.start()
        try:
            with self._cancellation.stopping(lambda: self._engine.kill(name)):
                yield overdue
        finally:
            timer.cancel()


def _follow(frames: Iterator[tuple[bytes | None, bytes | None]], output: Output) -> int:
    """Pass on what the cell prints and the events that it relays. Returns how many bytes of events came."""
    given = 0
    pending = b""
    for printed, relayed in frames:
        if printed:
            output.log(printed)
        if relayed:
            *lines, pending = (pending + relayed).split(b"\n")
            for line in lines:
                if line.startswith(b"{"):
                    given += len(line) + 1
                    output.event(line)
                else:  # the entry script's own traceback, or the init process's complaint
                    output.log(line + b"\n")
    return given
