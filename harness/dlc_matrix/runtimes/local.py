"""Runs a cell as processes of this machine, for the runtimes that have no container."""

import contextlib
import os
import selectors
import shutil
import signal
import subprocess
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.pytest_files import find_configuration
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Output, Session
from dlc_matrix.runtimes.payload import CODE, CellPaths, Stage, build_payload, build_variables
from dlc_matrix.runtimes.streams import GRACE_SECONDS, Relay, unpack_results
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import write_atomically


@dataclass(frozen=True)
class Environment:
    python: str
    # The descriptors of the locks that reserve it, which the cell keeps open even if the harness is killed.
    locks: tuple[int, ...] = ()


@dataclass(frozen=True)
class LocalSetup:
    """How one local runtime differs from the other."""

    caches: str | None
    # The variables that a cell starts from.
    inherited: Callable[[Job], dict[str, str]]
    # The environment that a cell runs in, for as long as the context is open.
    environment: Callable[[Job], contextlib.AbstractContextManager[Environment]]


def find_container_settings(cell: Cell) -> list[Deviation]:
    """The settings that take a container."""
    settings = cell.settings
    asked = {"mounts": ", ".join(settings.mounts), "memory": settings.memory and f"{settings.memory} bytes"}
    return [Deviation(key, value, "none") for key, value in asked.items() if value]


@contextlib.contextmanager
def open_local_session(
    ground: LocalSetup, source: Path, output: Output, artifacts: Path, cancellation: Cancellation
) -> Iterator[Session]:
    with (
        tempfile.TemporaryDirectory(prefix=this_run().prefix, ignore_cleanup_errors=True) as top,
        contextlib.ExitStack() as resources,
    ):
        with tarfile.open(source) as tar:
            tar.extractall(top, filter="fully_trusted")  # the harness wrote it
        yield _Session(ground, CellPaths(top, ground.caches), resources, output, artifacts, cancellation)


@dataclass
class _Session:
    ground: LocalSetup
    folders: CellPaths
    resources: contextlib.ExitStack
    output: Output
    artifacts: Path
    cancellation: Cancellation
    installed: bool = False
    environment: Environment | None = None

    def install(self, job: Job) -> ExitStatus:
        self.installed = True
        return self._run(job, "install")

    def test(self, job: Job) -> ExitStatus:
        return self._run(job, "test" if self.installed else "all")

    def _run(self, job: Job, stage: Stage) -> ExitStatus:
        if not job.cell.settings.command:
            _refuse_stray_configuration(Path(self.folders.top), job.cell.settings.workdir)
        if self.environment is None:
            self.environment = self.resources.enter_context(self.ground.environment(job))
        for name, content in build_payload(job, self.folders, stage).items():
            write_atomically(Path(self.folders.harness, name), content)
        variables = build_variables(job, self.folders)
        env = {**self.ground.inherited(job), **variables.values, **variables.of_the_caller}
        # An empty value hides every card.
        env["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in job.gpus)
        relay = Relay(self.output)
        self.cancellation.check()
        with subprocess.Popen(
            [self.environment.python, self.folders.harness],
            env=env,
            cwd=self.folders.top,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            pass_fds=(this_run().lock, *job.locks, *self.environment.locks),
        ) as process:
            try:
                overdue = self._follow(process, relay, time.monotonic() + job.cell.settings.timeout + GRACE_SECONDS)
            finally:
                process.kill()
                _end_strays(process.pid, f"DLC_MATRIX_JOB={env['DLC_MATRIX_JOB']}")
        self._collect(relay.given)
        self.cancellation.check()
        return ExitStatus(process.returncode, overdue=overdue)

    def _follow(self, process: "subprocess.Popen[bytes]", relay: Relay, deadline: float) -> bool:
        """Until the entry script has ended: a process that it left behind may hold the pipes open."""
        with selectors.DefaultSelector() as pipes:
            for stream in filter(None, (process.stdout, process.stderr)):
                pipes.register(stream, selectors.EVENT_READ)
            last_read: float | None = None
            while time.monotonic() < (last_read or deadline) and not self.cancellation.requested:
                if last_read is None and process.poll() is not None:
                    last_read = time.monotonic() + 1
                ready = pipes.select(0 if last_read else 0.1)
                if last_read and not ready:
                    break
                for key, _ in ready:
                    if not (data := os.read(key.fd, 2**16)):
                        pipes.unregister(key.fileobj)
                    relay.feed(*((data, None) if key.fileobj is process.stdout else (None, data)))
        return last_read is None

    def _collect(self, events_given: int) -> None:
        """Through an archive, so that the same files come out as from a container."""

        def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
            return None if self.cancellation.requested and member.name == "results/artifacts" else member

        if Path(self.folders.results).is_dir():
            with tempfile.TemporaryFile() as spool:
                with tarfile.open(fileobj=spool, mode="w") as tar:
                    tar.add(self.folders.results, "results", filter=wanted)
                spool.seek(0)
                unpack_results(iter(lambda: spool.read(2**20), b""), events_given, self.output, self.artifacts)
            shutil.rmtree(self.folders.results, ignore_errors=True)


def _refuse_stray_configuration(top: Path, workdir: str) -> None:
    """If the code has no pytest configuration, pytest goes on to search the folders above the temporary copy."""
    for path in find_configuration(top / CODE / workdir):
        if not path.is_relative_to(top):
            raise HostError(
                ReasonCode.UNSUPPORTED,
                f"pytest would use {path}, which is above the cell's temporary folder and is not part of the code; "
                "set TMPDIR to another folder, or add a pytest.ini to the code",
            )


def _end_strays(session: int, mark: str) -> None:
    """As a container's end would. They are known by the entry script's session, or by the cell's own variable."""
    for folder in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            pid = int(folder.name)
            if os.getsid(pid) == session or mark.encode() in (folder / "environ").read_bytes().split(b"\0"):
                os.kill(pid, signal.SIGKILL)
