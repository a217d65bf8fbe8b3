"""Starts the cell's processes, and watches over them: the time limit, the GPU check, and the relay of events."""

import atexit
import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from typing import Any, Dict, Iterator, List, Optional, Tuple

from . import stacks
from .output import PrintedOutput, Reader
from .plugins import PACKAGE, compiled_path, source_path
from .protocol import (
    EventWriter,
    GpuCheckPassed,
    JobSpec,
    ProblemCode,
    TimeoutStack,
    events_path,
    scratch_path,
)

_INSTALL_SECONDS = "install-seconds"


class Stop(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def _read_install_seconds(job: JobSpec) -> float:
    """Return how long the install took, if it ran as a stage of its own."""
    try:
        with open(scratch_path(job, _INSTALL_SECONDS), encoding="utf-8") as file:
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
        with open(scratch_path(self._job, _INSTALL_SECONDS), "w", encoding="utf-8") as file:
            file.write(str(time.monotonic() - self._started))

    def python(self, arguments: List[str], folder: str) -> Tuple[int, str]:
        """The exit code, and the end of what it printed."""
        if self._printed:
            self._printed.begin_pytest()
        code, printed = self._run([sys.executable, *arguments], folder, {"PYTHONPATH": compiled_path(self._job)}, 0)
        return code or 0, printed

    def shell(
        self,
        command: str,
        folder: str,
        env: Dict[str, str],
        limit: float = 0,
        test: Optional[str] = None,
        keep_servers: bool = False,
    ) -> Tuple[Optional[int], str]:
        """The exit code, or None if it ran past the limit; and the end of what it printed.

        Metrics are read only from a command that is a `test`.
        """
        print("$ " + command, flush=True)
        if self._printed and test:
            self._printed.begin_test(test)
        words = ["bash", "-e", "-o", "pipefail", "-c"] if shutil.which("bash") else ["sh", "-e", "-c"]
        return self._run([*words, command], folder, env, limit, keep_servers)

    def _run(
        self, argv: List[str], folder: str, env: Dict[str, str], limit: float, keep_servers: bool = False
    ) -> Tuple[Optional[int], str]:
        reader = Reader(self._printed)
        with contextlib.closing(reader), _process(argv, folder, reader.pipe, env, keep_servers) as process:
            code = self._wait(process, time.monotonic() + limit if limit else math.inf)
        return code, reader.tail

    @contextlib.contextmanager
    def checking_gpus(self) -> Iterator[None]:
        if not self._job.gpus:
            yield
            return
        command = [sys.executable, "-m", PACKAGE + ".gpu_check", self._job.framework or ""]
        with open(scratch_path(self._job, "gpu-check.txt"), "wb") as output, _process(
            [*command, str(len(self._job.gpus))], "/", output, {}
        ) as self._gpu_check:
            yield
            # pytest may end first, and a broken GPU is then the truer cause.
            self._wait(self._gpu_check)

    def relay(self) -> None:
        """Standard error carries the events as they come; all that is printed goes to standard output."""
        if self._job.manual or not os.path.exists(events_path(self._job)):
            return
        with open(events_path(self._job), "rb") as file:
            file.seek(self._relayed)
            fresh = file.read()
        self._relayed += len(fresh)
        sys.stderr.buffer.write(fresh)
        sys.stderr.buffer.flush()

    def _wait(self, process: "subprocess.Popen[bytes]", until: float = math.inf) -> Optional[int]:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            code = process.returncode
            self.relay()
            self._judge_gpus()
            if code is not None or time.monotonic() > until:
                return code
            if self._job.test_timeout:
                stacks.end_overdue_tests(self._job, process.pid)
            if time.monotonic() > self._deadline:
                stack = stacks.of_the_living(self._job, process.pid)
                print("\n" + stack, flush=True)
                self._events.add(TimeoutStack(text=stack))
                raise Stop(ProblemCode.TIMEOUT, "the cell ran past its timeout of {:g}s".format(self._job.timeout))

    def _judge_gpus(self) -> None:
        proof = scratch_path(self._job, "gpus-work")
        if self._gpu_check is None or self._gpu_check.poll() is None or os.path.exists(proof):
            return
        if self._gpu_check.returncode:
            with open(scratch_path(self._job, "gpu-check.txt"), encoding="utf-8", errors="replace") as file:
                output = file.read().strip()
            errors = [line for line in output.splitlines() if "Error" in line.partition(":")[0]]
            cause = errors[-1] if errors else "the check ended with code {}".format(self._gpu_check.returncode)
            raise Stop(ProblemCode.GPU_UNUSABLE, "the cell cannot use its GPU: {}\n{}".format(cause, output[-4000:]))
        self._events.add(GpuCheckPassed())
        open(proof, "w").close()


def ended_with(code: Optional[int]) -> str:
    if code is None:
        return "ran past its test-timeout"
    names = {member.value: member.name for member in signal.Signals}
    return "was killed by " + names[-code] if -code in names else "exited with {}".format(code)


@contextlib.contextmanager
def _process(
    command: List[str], folder: str, output: Any, env: Dict[str, str], keep_servers: bool = False
) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that takes everything it started with it or, with `keep_servers`, leaves that until the cell ends."""
    process = subprocess.Popen(
        command,
        cwd=folder,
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
            atexit.register(_end_servers, process.pid)
        else:
            _end_group(process.pid)
        process.wait()


def _end_servers(group: int) -> None:
    # The group's leader is gone, so a process with its id means that the id now belongs to someone else.
    if not os.path.exists("/proc/{}".format(group)):
        _end_group(group)


def _end_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
