"""Starts the cell's processes. While they run, it enforces the timeouts, watches the GPU check and relays events."""

import atexit
import contextlib
import fcntl
import glob
import itertools
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from typing import Any, Dict, Iterator, List, Optional, Tuple

from . import stacks
from .gpu_setup import VISIBLE_DEVICES
from .output import PrintedOutput, Reader
from .plugins import PACKAGE, compiled_path, source_path
from .protocol import (
    GPUS_WORK_FILE,
    EventWriter,
    GpuCheckFailed,
    GpuCheckPassed,
    JobSpec,
    ProblemCode,
    TimeoutStack,
    events_path,
    scratch_path,
)

_EXTENSIONS_VARIABLE = "TORCH_EXTENSIONS_DIR"
_INSTALL_SECONDS_FILE = "install-seconds"


class CellError(Exception):
    """Stops the cell. `code` is a `ProblemCode`."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def _read_install_seconds(job: JobSpec) -> float:
    """Return how long the install took, if it ran as a stage of its own."""
    try:
        with open(scratch_path(job, _INSTALL_SECONDS_FILE), encoding="utf-8") as file:
            return float(file.read())
    except FileNotFoundError:
        return 0.0


class Supervisor:
    def __init__(self, job: JobSpec, events: EventWriter) -> None:
        self._job = job
        self._events = events
        self._started = time.monotonic()
        self._deadline = self._started + job.timeout - _read_install_seconds(job)
        self._gpu_check: Optional["subprocess.Popen[bytes]"] = None
        self._relayed = 0
        self._printed = PrintedOutput(events) if job.reads_metrics else None

    def save_install_seconds(self) -> None:
        """Leave the install stage's duration for the test stage, because the two share one timeout."""
        with open(scratch_path(self._job, _INSTALL_SECONDS_FILE), "w", encoding="utf-8") as file:
            file.write(str(time.monotonic() - self._started))

    def run_python(self, arguments: List[str], directory: str) -> Tuple[int, str]:
        """Run the cell's Python. Return its exit code and the end of its output."""
        if self._printed:
            self._printed.begin_pytest()
        code, output = self._run([sys.executable, *arguments], directory, {"PYTHONPATH": compiled_path(self._job)}, 0)
        return code or 0, output

    def run_shell(
        self,
        command: str,
        directory: str,
        env: Dict[str, str],
        limit: float = 0,
        test: Optional[str] = None,
        keep_servers: bool = False,
    ) -> Tuple[Optional[int], str]:
        """Run a shell command. Return its exit code, or None if it exceeded `limit`, and the end of its output.

        Metrics are read from the output only if `test` is given.
        """
        print("$ " + command, flush=True)
        if self._printed and test:
            self._printed.begin_test(test)
        shell_argv = ["bash", "-e", "-o", "pipefail", "-c"] if shutil.which("bash") else ["sh", "-e", "-c"]
        return self._run([*shell_argv, command], directory, env, limit, keep_servers)

    def _run(
        self, argv: List[str], directory: str, env: Dict[str, str], limit: float, keep_servers: bool = False
    ) -> Tuple[Optional[int], str]:
        reader = Reader(self._printed)
        with contextlib.closing(reader), _start_process(argv, directory, reader.pipe, env, keep_servers) as process:
            code = self._wait(process, time.monotonic() + limit if limit else math.inf)
        return code, reader.tail

    @contextlib.contextmanager
    def checking_gpus(self) -> Iterator[None]:
        """Run the GPU check in parallel with the block, and raise `CellError` if it fails."""
        if not self._job.gpus:
            yield
            return
        try:
            with open(scratch_path(self._job, "gpu-check.txt"), "wb") as output, _start_process(
                self._build_gpu_check(len(self._job.gpus)), "/", output, {}
            ) as self._gpu_check:
                if self._job.exclusive_gpus:  # The check would collide with CUDA calls during collection.
                    self._wait(self._gpu_check)
                yield
                # Wait for the check even if pytest has failed, because a broken GPU may be the real cause.
                self._wait(self._gpu_check)
        except CellError as error:
            if error.code == ProblemCode.GPU_UNUSABLE:
                self._events.add(GpuCheckFailed(gpus=self._find_failing_gpus()))
            raise

    def _build_gpu_check(self, count: int) -> List[str]:
        return [sys.executable, "-m", PACKAGE + ".gpu_check", self._job.framework or "", str(count)]

    def _find_failing_gpus(self) -> List[str]:
        """Check each GPU alone, because one bad GPU makes CUDA fail for all that are visible with it."""
        gpus = self._job.gpus
        if len(gpus) == 1:
            return list(gpus)
        self._gpu_check = None
        with contextlib.ExitStack() as stack:
            command = self._build_gpu_check(1)
            checks = [
                stack.enter_context(_start_process(command, "/", subprocess.DEVNULL, {VISIBLE_DEVICES: gpu}))
                for gpu in gpus
            ]
            return [gpu for gpu, check in zip(gpus, checks) if self._wait(check, self._deadline) != 0]

    def relay(self) -> None:
        """Copy new events to standard error, where the host reads them. All other output goes to standard output."""
        if self._job.manual or not os.path.exists(events_path(self._job)):
            return
        with open(events_path(self._job), "rb") as file:
            file.seek(self._relayed)
            data = file.read()
        self._relayed += len(data)
        sys.stderr.buffer.write(data)
        sys.stderr.buffer.flush()

    def _wait(self, process: "subprocess.Popen[bytes]", until: float = math.inf) -> Optional[int]:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            code = process.returncode
            if code == -signal.SIGTERM:
                time.sleep(1)  # Slurm ends a job by signalling its processes one by one, which is not a test's crash
            self.relay()
            self._poll_gpu_check()
            if code is not None or time.monotonic() > until:
                return code
            if self._job.test_timeout:
                stacks.kill_overdue_tests(self._job, process.pid)
            if time.monotonic() > self._deadline:
                stack = stacks.dump_running(self._job, process.pid)
                print("\n" + stack, flush=True)
                self._events.add(TimeoutStack(text=stack))
                raise CellError(ProblemCode.TIMEOUT, "the cell ran past its timeout of {:g}s".format(self._job.timeout))

    def _poll_gpu_check(self) -> None:
        marker = scratch_path(self._job, GPUS_WORK_FILE)
        if self._gpu_check is None or self._gpu_check.poll() is None or os.path.exists(marker):
            return
        if self._gpu_check.returncode:
            with open(scratch_path(self._job, "gpu-check.txt"), encoding="utf-8", errors="replace") as file:
                output = file.read().strip()
            errors = [line for line in output.splitlines() if "Error" in line.partition(":")[0]]
            cause = errors[-1] if errors else "the check ended with code {}".format(self._gpu_check.returncode)
            raise CellError(
                ProblemCode.GPU_UNUSABLE, "the cell cannot use its GPU: {}\n{}".format(cause, output[-4000:])
            )
        self._events.add(GpuCheckPassed())
        open(marker, "w").close()


def describe_exit(code: Optional[int]) -> str:
    if code is None:
        return "ran past its test-timeout"
    names = {member.value: member.name for member in signal.Signals}
    return "was killed by " + names[-code] if -code in names else "exited with {}".format(code)


@contextlib.contextmanager
def _start_process(
    command: List[str], directory: str, output: Any, env: Dict[str, str], keep_servers: bool = False
) -> Iterator["subprocess.Popen[bytes]"]:
    """Start a process, and kill its process group when the block ends.

    With `keep_servers`, background processes that it started keep running until the cell ends.
    """
    process = subprocess.Popen(
        command,
        cwd=directory,
        env={**os.environ, "PYTHONPATH": source_path(), **env},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        # Servers stay in this session, where a local runtime finds them even after this process is killed.
        start_new_session=not keep_servers,
        preexec_fn=os.setpgrp if keep_servers else None,
    )
    try:
        yield process
    finally:
        if keep_servers and process.poll() is not None:
            atexit.register(_kill_servers, process.pid)
        else:
            _kill_group(process.pid)
        process.wait()


def _kill_servers(group: int) -> None:
    # The group's leader has exited, so if a process has its id, the id has been reused.
    if not os.path.exists("/proc/{}".format(group)):
        _kill_group(group)


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


def claim_extensions_directory(job: JobSpec) -> None:
    """Point torch at an extension cache that no other cell is using, and lock it until this process exits.

    torch waits forever for a lock file that a killed compilation left behind. In a directory that only this cell uses,
    any such file is stale and can be removed.
    """
    if not job.manages_extensions:
        return
    for number in itertools.count():
        directory = os.path.join(os.environ[_EXTENSIONS_VARIABLE], str(number))
        os.makedirs(directory, exist_ok=True)
        # A cluster's cache is often on NFS, which can lock a file only if it is open for writing.
        descriptor = os.open(os.path.join(directory, "taken"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            os.environ[_EXTENSIONS_VARIABLE] = directory
            remove_stale_extension_locks(job)
            return


def remove_stale_extension_locks(job: JobSpec) -> None:
    if job.manages_extensions:
        for path in glob.glob(os.path.join(glob.escape(os.environ[_EXTENSIONS_VARIABLE]), "*", "lock")):
            os.remove(path)
