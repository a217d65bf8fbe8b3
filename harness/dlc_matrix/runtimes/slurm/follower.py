"""Follows a submitted job to its end, through its files and the queue."""

import contextlib
import json
import time
from pathlib import Path

from dlc_matrix.incell.launcher import STARTED_FILE
from dlc_matrix.incell.protocol import Problem, ProblemCode, encode_event, parse_event
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Output, WorkerLost
from dlc_matrix.runtimes.local import collect_results
from dlc_matrix.runtimes.slurm import states
from dlc_matrix.runtimes.slurm.directories import CELL, EXIT_CODE, PRINTED, RELAYED, SLURM_OUTPUT, JobDirectory
from dlc_matrix.runtimes.slurm.gpus import read_gpus
from dlc_matrix.runtimes.slurm.queue import Queue, QueuedJob
from dlc_matrix.runtimes.streams import Relay, log_notice
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import format_duration

# How long a job's files and its state in Slurm may lag behind each other.
_LAG_SECONDS = 5
_KILLED = 137


class Follower:
    def __init__(
        self,
        job: Job,
        directory: JobDirectory,
        queue: Queue,
        cancellation: Cancellation,
        output: Output,
        artifacts: Path,
    ) -> None:
        self._job = job
        self._directory = directory
        self._queue = queue
        self._cancellation = cancellation
        self._output = output
        self._artifacts = artifacts
        self._relay = Relay(output)
        self._offsets = dict.fromkeys((PRINTED, RELAYED, SLURM_OUTPUT), 0)
        self._attached = False
        self._started_at: float | None = None
        self._exit_code: int | None = None
        self._exited_at = 0.0
        self._node = "its node"
        self._was_paused = False

    def follow(self, attached: bool) -> ExitStatus:
        self._attached = attached
        try:
            state = self._wait_for_end()
        finally:
            self._read_files()  # a cancelled or lost job keeps the tests that finished
        self._queue.release(self._directory.job_name)
        if self._started_at is None:
            raise WorkerLost(self._explain_failed_start(state))
        if self._exit_code is None and state not in ("TIMEOUT", "OUT_OF_MEMORY"):
            raise WorkerLost(f"its job ended as {state} on {self._node}, but left no result")
        if self._was_paused and self._has_timed_out():
            raise WorkerLost("its job was suspended, which used up the cell's time")
        results = self._directory.path / CELL / "results"
        collect_results(results, self._relay.relayed_bytes, self._output, self._artifacts, self._cancellation)
        if state == "TIMEOUT":
            timeout = format_duration(self._job.cell.settings.timeout)
            message = f"Slurm ended the job at its time limit; the cell's own timeout is {timeout}"
            self._output.event(encode_event(Problem(ProblemCode.TIMEOUT, message)))
        code = _KILLED if self._exit_code is None else self._exit_code
        return ExitStatus(code, out_of_memory=state == "OUT_OF_MEMORY", overdue=state == "TIMEOUT")

    def _wait_for_end(self) -> str:
        """Return one of `states.ENDED_BY_CELL`."""
        submitted_at, ended_at = time.monotonic(), None
        while True:
            # Only a listing from after the cell's start can show that the job went back to the queue.
            jobs = self._queue.get_jobs(self._started_at or submitted_at)
            started = self._started_at is not None
            self._read_files()
            listed = jobs.get(self._directory.job_name) if jobs else None
            state = None if jobs is None else find_state(self._directory, listed)
            now = time.monotonic()
            # A cell that succeeded need not wait for an epilog, or for a controller that is down.
            if self._exit_code == 0 and (
                state not in ("RUNNING", "PENDING", None) or now > self._exited_at + _LAG_SECONDS
            ):
                return "COMPLETED"
            if state:
                self._node = (listed and listed.node) or self._node
                self._observe(state, listed.reason if listed else "", started=started)
            if state in states.ENDED_BY_CELL:
                ended_at = ended_at or now
                if self._exit_code is not None or now > ended_at + _LAG_SECONDS:
                    return state
            self._cancellation.sleep(min(0.2 + (now - submitted_at) / 60, 2))

    def _observe(self, state: str, reason: str, *, started: bool) -> None:
        states.require_undisturbed(state, started=started)
        if state in states.PAUSED_STATES:
            self._was_paused = True
            self._output.waiting("Slurm has suspended its job")
        elif self._started_at is None and (why := states.explain_wait(state, reason)):
            self._output.waiting(why)

    def _read_files(self) -> None:
        """The exit code is read first, so that all output from before it is read too."""
        directory = self._directory
        directory.refresh()
        if self._exit_code is None and (code := _read_exit_code(directory)) is not None:
            self._exit_code, self._exited_at = code, time.monotonic()
            self._queue.hurry()
        if self._started_at is None and (report := directory.read(f"{CELL}/{STARTED_FILE}")):
            self._start(report)
        if self._started_at is None:
            return
        for name in self._offsets:
            size = (directory.path / name).stat().st_size if directory.read(name, self._offsets[name], 1) else 0
            while self._offsets[name] < size and (data := directory.read(name, self._offsets[name])):
                self._offsets[name] += len(data)
                self._relay.feed(*((None, data) if name == RELAYED else (data, None)))
                if name == SLURM_OUTPUT:
                    self._queue.hurry()

    def _start(self, report: bytes) -> None:
        """Check the job's GPUs before any of its events are read."""
        found, path = json.loads(report), self._directory.path
        self._node = found["node"]
        gpus = read_gpus(self._job, self._node, found["gpus"]) if self._job.placement.gpus else ()
        log_notice(self._output, f"the job started on {self._node}")
        self._started_at, elapsed = time.monotonic(), 0.0
        if self._attached or self._exit_code is not None:
            until = time.time() if self._exit_code is None else (path / EXIT_CODE).stat().st_mtime
            elapsed = max(0, until - (path / CELL / STARTED_FILE).stat().st_mtime)
        self._output.placed(gpus, elapsed)

    def _has_timed_out(self) -> bool:
        for line in self._directory.read(RELAYED, max(0, self._offsets[RELAYED] - 4096)).splitlines():
            with contextlib.suppress(ValueError):
                if isinstance(event := parse_event(line), Problem) and event.code == ProblemCode.TIMEOUT:
                    return True
        return False

    def _explain_failed_start(self, state: str) -> str:
        directory = self._directory
        if not (directory.path / SLURM_OUTPUT).exists():
            return (
                f"its job ended as {state} and wrote nothing to {directory.path}, "
                f"so check that {self._node} has that directory, or set slurm.images to one that it has"
            )
        said = b" ".join(directory.read(name) for name in (SLURM_OUTPUT, RELAYED)).decode(errors="replace")
        return f"its job ended as {state} before the cell started on {self._node} ({' '.join(said.split())[-500:]})"


def _read_exit_code(directory: JobDirectory) -> int | None:
    text = directory.read(EXIT_CODE)
    return int(text) if text.endswith(b"\n") and text.strip().isdigit() else None


def find_state(directory: JobDirectory, listed: QueuedJob | None) -> str:
    if listed and not listed.has_ended:
        return listed.state
    directory.refresh()
    said = directory.read(SLURM_OUTPUT).decode(errors="replace")
    return states.correct_state(listed.state, said) if listed else states.infer_state(said, _read_exit_code(directory))
