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
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.pytest_files import find_configuration
from dlc_matrix.incell.protocol import JOB_FILE, JOB_VARIABLE
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Output, Session
from dlc_matrix.runtimes.payload import CODE, CellPaths, Stage, build_payload, build_variables
from dlc_matrix.runtimes.streams import GRACE_SECONDS, Relay, unpack_results
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import write_atomically

# What a cell, or Apptainer, needs from the caller to find this machine's tools and CUDA.
TOOL_VARIABLES = ("PATH", "HOME", "USER", "LOGNAME", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH")


@dataclass(frozen=True)
class Environment:
    python: str
    # The descriptors of the locks that reserve it. The cell keeps them open even if dlc-matrix is killed.
    locks: tuple[int, ...] = ()


@dataclass(frozen=True)
class LocalSetup:
    """What each local runtime decides for itself."""

    caches: str | None
    # The variables that a cell starts from.
    inherited: Callable[[Job], dict[str, str]]
    # The environment that a cell runs in, for as long as the context is open.
    environment: Callable[[Job], contextlib.AbstractContextManager[Environment]]


def find_container_settings(cell: Cell) -> list[Deviation]:
    """Return a deviation for each setting of the cell that only a container can honour."""
    settings = cell.settings
    values = {"mounts": ", ".join(settings.mounts), "memory": settings.memory and f"{settings.memory} bytes"}
    return [Deviation(key, value, "none") for key, value in values.items() if value]


@contextlib.contextmanager
def open_local_session(
    setup: LocalSetup, source: Path, output: Output, artifacts: Path, cancellation: Cancellation
) -> Iterator[Session]:
    with (
        tempfile.TemporaryDirectory(prefix=this_run().prefix, ignore_cleanup_errors=True) as top,
        contextlib.ExitStack() as resources,
    ):
        unpack_code(source, Path(top))
        runner = _Runner(setup, CellPaths(top, setup.caches), resources, output, artifacts, cancellation)
        yield StagedSession(runner.run)


@dataclass
class StagedSession:
    """A session whose stages run one after the other on the same files."""

    run: Callable[[Job, Stage], ExitStatus]
    installed: bool = False

    def install(self, job: Job) -> ExitStatus:
        self.installed = True
        return self.run(job, "install")

    def test(self, job: Job) -> ExitStatus:
        return self.run(job, "test" if self.installed else "all")


@dataclass
class _Runner:
    setup: LocalSetup
    paths: CellPaths
    resources: contextlib.ExitStack
    output: Output
    artifacts: Path
    cancellation: Cancellation
    environment: Environment | None = None

    def run(self, job: Job, stage: Stage) -> ExitStatus:
        if not job.cell.settings.command:
            refuse_stray_configuration(Path(self.paths.top), job.cell.settings.workdir, "TMPDIR")
        if self.environment is None:
            self.environment = self.resources.enter_context(self.setup.environment(job))
        for name, content in build_payload(job, self.paths, stage).items():
            write_atomically(Path(self.paths.harness, name), content)
        env = {**self.setup.inherited(job), **build_process_variables(job, self.paths)}
        command, locks = [self.environment.python, self.paths.harness], self.environment.locks
        status, relayed = run_entry(command, env, self.paths.top, job, self.output, self.cancellation, locks)
        collect_results(Path(self.paths.results), relayed, self.output, self.artifacts, self.cancellation)
        self.cancellation.check()
        return status


def build_process_variables(job: Job, paths: CellPaths) -> dict[str, str]:
    """Return the variables of a cell whose GPUs no container engine selects. They may include secrets."""
    variables = build_variables(job, paths)
    # An empty value hides every GPU. The cell replaces the UUIDs with indexes.
    visible = ",".join(gpu.uuid for gpu in job.gpus)
    return {**variables.values, **variables.passed_values, "CUDA_VISIBLE_DEVICES": visible}


def unpack_code(source: Path, top: Path) -> None:
    with tarfile.open(source) as tar:
        tar.extractall(top, filter="fully_trusted")  # dlc-matrix wrote this archive itself


def run_entry(
    command: Sequence[str],
    env: Mapping[str, str],
    top: str,
    job: Job,
    output: Output,
    cancellation: Cancellation,
    locks: Sequence[int] = (),
) -> tuple[ExitStatus, int]:
    """Run the command that starts the cell in `top`. Return how it ended, and how many bytes of events it sent."""
    relay = Relay(output)
    cancellation.check()
    with subprocess.Popen(
        command,
        env=env,
        cwd=top,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        start_new_session=True,
        pass_fds=(this_run().lock, *job.locks, *locks),
    ) as process:
        try:
            deadline = time.monotonic() + job.cell.settings.timeout + GRACE_SECONDS
            overdue = _relay_output(process, relay, deadline, cancellation)
        finally:
            process.kill()
            _kill_leftover_processes(process.pid, f"{JOB_VARIABLE}={CellPaths(top, None).harness}/{JOB_FILE}")
    return ExitStatus(process.returncode, overdue=overdue), relay.relayed_bytes


def _relay_output(
    process: "subprocess.Popen[bytes]", relay: Relay, deadline: float, cancellation: Cancellation
) -> bool:
    """Relay output until the entry script exits, and return True if it did not exit in time.

    This does not wait for the pipes to close, because a process that the cell left behind may hold them open.
    """
    with selectors.DefaultSelector() as pipes:
        for stream in filter(None, (process.stdout, process.stderr)):
            pipes.register(stream, selectors.EVENT_READ)
        drain_until: float | None = None
        while time.monotonic() < (drain_until or deadline) and not cancellation.requested:
            if drain_until is None and process.poll() is not None:
                drain_until = time.monotonic() + 1
            ready = pipes.select(0 if drain_until else 0.1)
            if drain_until and not ready:
                break
            for key, _ in ready:
                if not (data := os.read(key.fd, 2**16)):
                    pipes.unregister(key.fileobj)
                elif key.fileobj is process.stdout:
                    relay.feed(data, None)
                else:
                    relay.feed(None, data)
    return drain_until is None


def collect_results(
    results: Path, relayed_bytes: int, output: Output, artifacts: Path, cancellation: Cancellation
) -> None:
    """Copy the results out through an archive, so that the same files come out as from a container."""

    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return None if cancellation.requested and member.name == "results/artifacts" else member

    if results.is_dir():
        with tempfile.TemporaryFile() as spool:
            with tarfile.open(fileobj=spool, mode="w") as tar:
                tar.add(results, "results", filter=keep)
            spool.seek(0)
            unpack_results(iter(lambda: spool.read(2**20), b""), relayed_bytes, output, artifacts)
        shutil.rmtree(results, ignore_errors=True)


def refuse_stray_configuration(top: Path, workdir: str, setting: str) -> None:
    """If the code has no pytest configuration, pytest goes on to search the directories above the temporary copy."""
    for path in find_configuration(top / CODE / workdir):
        if not path.is_relative_to(top):
            raise HostError(
                ReasonCode.UNSUPPORTED,
                f"pytest would use {path}, which is above the cell's temporary directory and is not part of the code; "
                f"set {setting} to another directory, or add a pytest.ini to the code",
            )


def _kill_leftover_processes(session: int, variable: str) -> None:
    """Kill every process that is in the cell's session or has its variable, as stopping a container would."""
    for directory in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            pid = int(directory.name)
            if os.getsid(pid) == session or variable.encode() in (directory / "environ").read_bytes().split(b"\0"):
                os.kill(pid, signal.SIGKILL)
