"""Starts the cell's processes, and watches over them: the time limit, the GPU check, and the relay of events."""

import collections
import contextlib
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any, Deque, Dict, Iterator, List, Optional, Tuple

from . import stacks
from .job import Events, Job, events_path, scratch_path

PACKAGE = __name__.rpartition(".")[0]
_HOME = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


class Stop(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Supervisor:
    def __init__(self, job: Job, events: Events) -> None:
        self._job = job
        self._events = events
        self._deadline = time.monotonic() + job["timeout"]
        self._gpu_check: Optional["subprocess.Popen[bytes]"] = None
        self._relayed = 0

    def python(self, arguments: List[str], folder: str) -> Tuple[int, str]:
        """The exit code, and the end of what it printed."""
        code, printed = self._run([sys.executable, *arguments], folder, {}, 0)
        return code or 0, printed

    def shell(self, command: str, folder: str, env: Dict[str, str], limit: float = 0) -> Tuple[Optional[int], str]:
        """The exit code, or None if it ran past the limit; and the end of what it printed."""
        print("$ " + command, flush=True)
        words = ["bash", "-e", "-o", "pipefail", "-c"] if shutil.which("bash") else ["sh", "-e", "-c"]
        return self._run([*words, command], folder, env, limit)

    def _run(self, argv: List[str], folder: str, env: Dict[str, str], limit: float) -> Tuple[Optional[int], str]:
        tail: Deque[bytes] = collections.deque(maxlen=400)
        with _process(argv, folder, subprocess.PIPE, env) as process:
            reader = threading.Thread(target=_echo, args=(process.stdout, tail), daemon=True)
            reader.start()
            code = self._wait(process, time.monotonic() + limit if limit else math.inf)
        reader.join(2)  # a daemon that it started may keep the pipe open
        return code, b"".join(list(tail))[-16000:].decode(errors="replace")

    @contextlib.contextmanager
    def checking_gpus(self) -> Iterator[None]:
        if not self._job["gpus"]:
            yield
            return
        command = [sys.executable, "-m", PACKAGE + ".gpu_check", self._job["framework"] or ""]
        with open(scratch_path(self._job, "gpu-check.txt"), "wb") as output, _process(
            [*command, str(len(self._job["gpus"]))], "/", output, {}
        ) as self._gpu_check:
            yield
            # pytest may end first, and a broken GPU is then the truer cause.
            self._wait(self._gpu_check)

    def relay(self) -> None:
        """Standard error carries the events as they come; all that is printed goes to standard output."""
        if self._job["by_hand"] or not os.path.exists(events_path(self._job)):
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
            if self._job["test_timeout"]:
                stacks.end_overdue_tests(self._job, process.pid)
            if time.monotonic() > self._deadline:
                stack = stacks.of_the_living(self._job, process.pid)
                print("\n" + stack, flush=True)
                self._events.add("stack", text=stack)
                raise Stop("timeout", "the cell ran past its timeout of {:g}s".format(self._job["timeout"]))

    def _judge_gpus(self) -> None:
        proof = scratch_path(self._job, "gpus-work")
        if self._gpu_check is None or self._gpu_check.poll() is None or os.path.exists(proof):
            return
        if self._gpu_check.returncode:
            with open(scratch_path(self._job, "gpu-check.txt"), encoding="utf-8", errors="replace") as file:
                output = file.read().strip()
            errors = [line for line in output.splitlines() if "Error" in line.partition(":")[0]]
            cause = errors[-1] if errors else "the check ended with code {}".format(self._gpu_check.returncode)
            raise Stop("gpu-unusable", "the cell cannot use its GPU: {}\n{}".format(cause, output[-4000:]))
        self._events.add("gpus-work")
        open(proof, "w").close()


def python_path() -> str:
    """With this package, for pytest to load its plugins from."""
    return os.pathsep.join(filter(None, [_HOME, os.environ.get("PYTHONPATH")]))


def ended_with(code: Optional[int]) -> str:
    if code is None:
        return "ran past its test-timeout"
    names = {member.value: member.name for member in signal.Signals}
    return "was killed by " + names[-code] if -code in names else "exited with {}".format(code)


def _echo(pipe: IO[bytes], tail: Deque[bytes]) -> None:
    for chunk in iter(lambda: os.read(pipe.fileno(), 4096), b""):
        tail.append(chunk)
        while chunk:
            chunk = chunk[os.write(1, chunk) :]


@contextlib.contextmanager
def _process(command: List[str], folder: str, output: Any, env: Dict[str, str]) -> Iterator["subprocess.Popen[bytes]"]:
    """A process that takes everything it started with it."""
    process = subprocess.Popen(
        command,
        cwd=folder,
        env={**os.environ, "PYTHONPATH": python_path(), **env},
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
