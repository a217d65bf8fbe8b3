"""Submits, watches and cancels this run's jobs. All cells share one call of squeue.

A job is known by its unique name and not by its id, which Slurm reuses and an interrupted sbatch does not print.
"""

import contextlib
import os
import re
import threading
import time
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.runtimes.slurm import commands
from dlc_matrix.runtimes.slurm.states import FINAL_STATES
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.processes import run_process

# Jobs go on while the controller restarts, so this much silence is tolerated.
SILENCE_SECONDS = 600
# The pause between two calls of squeue grows from the first to the second value while nothing happens.
_POLL_SECONDS = (1, 30)
_RESUBMIT_SECONDS = 30
_STOP_SECONDS = 2
_SUBMIT_LIMIT = re.compile(r"\w*(?:Max|Grp)Submit\w*|MaxJobCount|Resource temporarily unavailable")
# The jobs of other users count towards these.
_SHARED_LIMIT = re.compile("Grp|Account|MaxJobCount|Resource")


@dataclass(frozen=True)
class QueuedJob:
    id: str
    state: str
    node: str
    reason: str

    @property
    def has_ended(self) -> bool:
        return self.state in FINAL_STATES


def list_jobs() -> dict[str, QueuedJob]:
    """Return the user's jobs by name. Slurm lists a job for some minutes after its end, even without accounting."""
    options = ("--noheader", "--all", "--states=all", f"--user={os.getuid()}", "--format=%A|%T|%N|%j|%r")
    rows = (line.split("|", 4) for line in commands.run("squeue", *options).splitlines())
    return {row[3]: QueuedJob(row[0], row[1], row[2], row[4]) for row in rows if len(row) == 5}


def cancel_by_name(name: str) -> None:
    commands.run("scancel", "--quiet", f"--user={os.getuid()}", f"--name={name}")


class Queue:
    def __init__(self, cancellation: Cancellation) -> None:
        """Raises HostError if the cluster cannot be reached."""
        self._cancellation = cancellation
        self._listed_at = self._hurried_at = self._tried_at = time.monotonic()
        self._jobs = list_jobs()
        self._outage: HostError | None = None
        self._listing = threading.Lock()
        self._cancelling = threading.Lock()
        self._gates: Once[threading.Lock] = Once()
        # The jobs that this run answers for, by name. The id is empty until sbatch has printed it.
        self._own: dict[str, str] = {}

    def get_jobs(self, since: float) -> Mapping[str, QueuedJob] | None:
        """Return the user's jobs, or None if the latest listing was requested before `since`."""
        now = time.monotonic()
        pause = min(max((now - self._hurried_at) / 4, _POLL_SECONDS[0]), _POLL_SECONDS[1])
        if now - self._tried_at >= pause and self._listing.acquire(blocking=False):
            try:
                self._jobs, self._listed_at, self._outage = list_jobs(), now, None
            except HostError as error:
                self._outage = error
            finally:
                self._tried_at = time.monotonic()
                self._listing.release()
        if (outage := self._outage) and now - self._listed_at > SILENCE_SECONDS:
            raise HostError(outage.code, outage.message)
        return self._jobs if self._listed_at >= since else None

    def wait_for_jobs(self) -> Mapping[str, QueuedJob]:
        """Return a listing that is newer than this call."""
        since = time.monotonic()
        self.hurry()
        while (jobs := self.get_jobs(since)) is None:
            self._cancellation.sleep(0.1)
        return jobs

    def hurry(self) -> None:
        """Ask for the next listing soon, because a job is about to change its state."""
        self._hurried_at = time.monotonic()

    def submit(
        self, name: str, script: Path, variables: Mapping[str, str], limits: Hashable, waiting: Callable[[str], None]
    ) -> str:
        """Submit the script and return the job's id. Jobs with equal `limits` take turns, and wait out a limit."""
        with self._take_turn(limits, waiting):
            refused_alone = False
            while True:
                self._own[name] = ""
                command = [commands.find_program("sbatch"), "--parsable", "--ignore-pbs", str(script)]
                result = run_process(command, self._cancellation, env={**commands.build_environment(), **variables})
                if not result.code and (found := re.findall(r"^(\d+)(?:;\S+)?$", result.output, re.M)):
                    self._own[name] = str(found[-1])
                    self.hurry()
                    return self._own[name]
                if not (limit := _SUBMIT_LIMIT.search(result.output)):
                    raise commands.classify_error(result.output)
                del self._own[name]
                active = _list_active(self.wait_for_jobs())
                if refused_alone and not active:  # the limit is zero, as for an account that has run out
                    raise commands.classify_error(result.output)
                refused_alone = not active and not _SHARED_LIMIT.search(limit[0])
                waiting(f"Slurm accepts no more jobs for now ({limit[0]})")
                if not refused_alone:
                    self._wait_for_room(active)

    def adopt(self, name: str, job_id: str) -> None:
        self._own[name] = job_id

    def release(self, name: str) -> None:
        """Stop answering for a job, because it has ended or is to be left running."""
        self._own.pop(name, None)

    def cancel(self, name: str) -> None:
        """Cancel a job unless it was released. A cancelled run has only seconds, so one call takes all its jobs."""
        with self._cancelling:
            if name not in self._own:
                return
            jobs = dict(self._own) if self._cancellation.requested else {name: self._own[name]}
            known = {name: job_id for name, job_id in jobs.items() if job_id}
            if known:
                commands.run("scancel", "--quiet", *known.values())
            if name not in known:
                cancel_by_name(name)
            for cancelled in (name, *known):
                self.release(cancelled)
            # The processes should be gone before their files are removed.
            deadline = time.monotonic() + _STOP_SECONDS
            while time.monotonic() < deadline and known.keys() & _list_active(list_jobs()):
                time.sleep(0.3)

    @contextlib.contextmanager
    def _take_turn(self, limits: Hashable, waiting: Callable[[str], None]) -> Iterator[None]:
        gate, since = self._gates.get(limits, threading.Lock), time.monotonic()
        while not gate.acquire(timeout=0.2):
            self._cancellation.check()
            if time.monotonic() - since > 10:
                waiting("Slurm has not yet accepted the jobs before it")
        try:
            yield
        finally:
            gate.release()

    def _wait_for_room(self, active: set[str]) -> None:
        since = time.monotonic()
        while time.monotonic() - since < _RESUBMIT_SECONDS:
            if (jobs := self.get_jobs(since)) is not None and active - _list_active(jobs):
                return
            self._cancellation.sleep(0.2)


def _list_active(jobs: Mapping[str, QueuedJob]) -> set[str]:
    return {name for name, job in jobs.items() if not job.has_ended}
