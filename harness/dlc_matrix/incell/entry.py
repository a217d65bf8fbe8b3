"""The cell's one command: checks the cell, runs pytest, and keeps its own time limit."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from typing import IO, Any, Iterator, List, Optional

from . import folders, versions
from .job import MANY_GPUS, ONE_GPU, PASS_VARIABLE, Events, Job, events_path, load_job, scratch_path

_PACKAGE = __name__.rpartition(".")[0]
_HOME = os.path.dirname(os.path.abspath(__file__))
_FAILED, _NOT_RUN, _NO_TESTS = 1, 3, 5


class _Stop(Exception):
    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def main() -> int:
    job = load_job()
    os.makedirs(os.path.join(job["results"], "artifacts"), exist_ok=True)
    os.makedirs(job["scratch"], exist_ok=True)
    # Inherited from a pytest that started the harness, this would make our controller look like a worker.
    os.environ.pop("PYTEST_XDIST_WORKER", None)
    if not job["by_hand"]:
        return _Cell(job).run()
    folders.forget_last_run(job)
    folders.copy_source(job)
    try:
        return _Cell(job).run()
    finally:
        folders.hand_back_results(job)
        for deviation in job["deviations"]:
            print("dlc-matrix: not as the matrix asks: " + deviation)


class _Cell:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._events = Events(job)
        self._deadline = time.monotonic() + job["timeout"]
        self._gpu_check: Optional["subprocess.Popen[bytes]"] = None
        self._relayed = 0

    def run(self) -> int:
        try:
            self._check_versions()
            with self._checking_gpus():
                return self._test()
        except _Stop as stop:
            print("\ndlc-matrix: {}".format(stop), flush=True)
            self._events.add("problem", code=stop.code, message=str(stop))
            return _NOT_RUN if stop.code == "gpu-unusable" else _FAILED
        finally:
            self._events.add("end")
            self._relay()

    def _check_versions(self) -> None:
        found = versions.installed()
        self._events.add("installed", versions=found)
        wrong = versions.mismatches(self._job, found)
        if wrong:
            raise _Stop("wrong-version", "; ".join(wrong) + "; check what base, setup and env change")

    @contextlib.contextmanager
    def _checking_gpus(self) -> Iterator[None]:
        if not self._job["gpus"]:
            yield
            return
        command = ["-m", _PACKAGE + ".gpu_check", self._job["framework"] or "", str(len(self._job["gpus"]))]
        transcript = scratch_path(self._job, "gpu-check.txt")
        with open(transcript, "wb") as output, _python(command, "/", output) as self._gpu_check:
            yield
            # pytest may end first, and a broken GPU is then the truer cause.
            self._wait(self._gpu_check)

    def _test(self) -> int:
        job = self._job
        if job["workers"] != "per-gpu" or len(job["gpus"]) < 2:
            workers = 0 if job["workers"] == "per-gpu" else int(job["workers"])
            return self._pytest(["-n", str(workers)] if workers else [], "junit.xml")
        plugin = ["-p", _PACKAGE + ".per_gpu"]
        os.environ[PASS_VARIABLE] = ONE_GPU
        first = self._pytest([*plugin, "-n", str(len(job["gpus"]))], "junit.xml")
        if not os.path.exists(scratch_path(job, MANY_GPUS)):
            return first
        os.environ[PASS_VARIABLE] = MANY_GPUS
        second = self._pytest([*plugin, "-n", "0"], "junit-many-gpus.xml")
        return second if first in (0, _NO_TESTS) else first

    def _pytest(self, options: List[str], junit: str) -> int:
        job = self._job
        workdir = os.path.join(job["workspace"], job["workdir"])
        if not os.path.isdir(workdir):
            raise _Stop("no-workdir", 'workdir "{}" is not in the code; is it ignored by git?'.format(job["workdir"]))
        # The first plugin is this same code, where the cell has dlc-matrix installed.
        command = [
            "-m",
            "pytest",
            "-p",
            "no:dlc_matrix",
            "-p",
            _PACKAGE + ".marks",
            "-p",
            _PACKAGE + ".recorder",
        ]
        if job["by_hand"]:
            command.append("--junitxml=" + os.path.join(job["results"], junit))
        self._events.add("launch")
        with _python(command + options + job["pytest"], workdir, sys.stdout) as process:
            code = self._wait(process)
        self._events.add("exit", code=code)
        return code if code >= 0 else 128 - code

    def _wait(self, process: "subprocess.Popen[bytes]") -> int:
        while True:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            code = process.returncode
            self._relay()
            self._judge_gpus()
            if code is not None:
                return int(code)
            if time.monotonic() > self._deadline:
                raise _Stop("timeout", "the cell ran past its timeout of {:g}s".format(self._job["timeout"]))

    def _judge_gpus(self) -> None:
        proof = scratch_path(self._job, "gpus-work")
        if self._gpu_check is None or self._gpu_check.poll() is None or os.path.exists(proof):
            return
        if self._gpu_check.returncode:
            with open(scratch_path(self._job, "gpu-check.txt"), encoding="utf-8", errors="replace") as file:
                output = file.read().strip()
            errors = [line for line in output.splitlines() if "Error" in line.partition(":")[0]]
            cause = errors[-1] if errors else "the check ended with code {}".format(self._gpu_check.returncode)
            raise _Stop("gpu-unusable", "the cell cannot use its GPU: {}\n{}".format(cause, output[-4000:]))
        self._events.add("gpus-work")
        open(proof, "w").close()

    def _relay(self) -> None:
        """Standard error carries the events as they come; all that is printed goes to standard output."""
        if self._job["by_hand"]:
            return
        with open(events_path(self._job), "rb") as file:
            file.seek(self._relayed)
            fresh = file.read()
        self._relayed += len(fresh)
        sys.stderr.buffer.write(fresh)
        sys.stderr.buffer.flush()


@contextlib.contextmanager
def _python(arguments: List[str], folder: str, output: IO[Any]) -> Iterator["subprocess.Popen[bytes]"]:
    """A Python process that takes everything it started with it."""
    path = os.pathsep.join(filter(None, [os.path.dirname(_HOME), os.environ.get("PYTHONPATH")]))
    process = subprocess.Popen(
        [sys.executable, *arguments],
        cwd=folder,
        env=dict(os.environ, PYTHONPATH=path),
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
