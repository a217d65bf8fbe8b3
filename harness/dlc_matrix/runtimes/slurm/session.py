"""Runs one job, from its submission to its results."""

import contextlib
import dataclasses
import tempfile
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import CancelledError, HostError
from dlc_matrix.host.locks import this_run
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Output, Placement, WorkerLost
from dlc_matrix.runtimes.container import CONTAINER_PATHS
from dlc_matrix.runtimes.launching import run_here
from dlc_matrix.runtimes.local import unpack_code
from dlc_matrix.runtimes.payload import build_variables, list_install_commands
from dlc_matrix.runtimes.slurm import environments, script, states
from dlc_matrix.runtimes.slurm.directories import CELL, RELAYED, SCRIPT, JobDirectory, create_own_directory
from dlc_matrix.runtimes.slurm.follower import Follower, find_state
from dlc_matrix.runtimes.slurm.queue import Queue
from dlc_matrix.runtimes.streams import log_notice
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import digest


@dataclass(frozen=True)
class Cluster:
    """What the jobs of a run share."""

    queue: Queue
    cancellation: Cancellation
    # Limits how many cells copy and install their code at once, because other people use the login node too.
    installers: threading.Semaphore


class JobSession:
    def __init__(
        self, job: Job, requests: Sequence[str], images: Path, cluster: Cluster, output: Output, artifacts: Path
    ) -> None:
        self._job = job
        self._requests = requests
        self._images = images
        self._cluster = cluster
        self._output = output
        self._artifacts = artifacts

    def run(self, source: Path) -> ExitStatus:
        """Run the cell. Raise WorkerLost for a failure that a new job might avoid, and HostError for any other."""
        own, cancellation = create_own_directory(self._images), self._cluster.cancellation
        attached = self._attach(own) if self._job.resume else None
        directory = attached or JobDirectory.create(own, self._job.cell.id)
        left_running = False
        try:
            if not attached and (failed_install := self._submit(directory, source)):
                return failed_install
            follower = Follower(self._job, directory, self._cluster.queue, cancellation, self._output, self._artifacts)
            return follower.follow(attached=bool(attached))
        except CancelledError:
            if left_running := cancellation.is_hangup and (directory.path / SCRIPT).exists():
                notice = "the terminal closed, so the job is left running; use --resume to get its result"
                log_notice(self._output, notice)
            raise
        finally:
            if left_running:
                self._cluster.queue.release(directory.job_name)
                directory.unlock()
            else:
                self._clean_up(directory)

    def _compute_key(self) -> str:
        """The secrets are included, because only their current values can be masked in the job's output."""
        job = self._job
        secrets = build_variables(job, CONTAINER_PATHS).passed_values
        parts = repr(job.part), repr(job.durations), job.cell.settings.coverage
        return digest(job.fingerprint, job.cell.id, str(job.root), parts, self._requests, secrets, length=32)

    def _attach(self, own: Path) -> JobDirectory | None:
        """Return the directory of a job that a killed run submitted for the same work, if it is still of use."""
        for directory in JobDirectory.find_abandoned(own, self._compute_key()):
            listed = self._cluster.queue.wait_for_jobs().get(directory.job_name)
            state = find_state(directory, listed)
            if state == "CANCELLED" or (state == states.VANISHED and not directory.read(RELAYED)):
                directory.remove()
                continue
            if listed:
                self._cluster.queue.adopt(directory.job_name, listed.id)
            log_notice(self._output, f"attached to Slurm job {listed.id if listed else directory.job_name}")
            return directory
        return None

    def _submit(self, directory: JobDirectory, source: Path) -> ExitStatus | None:
        """Install the code here, as a node may have no network, and submit the job. Return a failed install."""
        job, cluster = self._job, self._cluster
        with cluster.installers:
            cluster.cancellation.check()
            unpack_code(source, directory.path / CELL)
            environment = environments.set_up_environment(job, self._images, directory)
            if list_install_commands(job.locked) and (status := self._install(directory, environment)).exit_code:
                return status
        launch = environments.describe_launch(job, self._images, directory.path, environment)
        launch.write_files(job, "test")
        path = directory.path / SCRIPT
        text = script.render_script(self._requests, directory.path, launch.command)
        path.write_text(text, encoding="utf-8", errors="surrogateescape")
        directory.record(self._compute_key())
        variables, table = script.select_variables(self._requests), job.cell.settings.slurm
        limits = table.partition, table.account, table.qos, table.options
        try:
            job_id = cluster.queue.submit(directory.job_name, path, variables, limits, self._output.waiting)
        except HostError as error:
            if error.code == ReasonCode.NO_CLUSTER:  # a busy controller drops requests, and may have taken this one
                raise WorkerLost(f"its job could not be submitted: {error.message}") from None
            raise
        log_notice(self._output, f"submitted Slurm job {job_id}")
        return None

    def _install(self, directory: JobDirectory, environment: Path) -> ExitStatus:
        job = dataclasses.replace(self._job, placement=Placement())
        launch = environments.describe_launch(job, self._images, directory.path, environment)
        with tempfile.TemporaryDirectory(prefix=this_run().prefix, ignore_cleanup_errors=True) as scratch:
            cancellation = self._cluster.cancellation
            return run_here(launch, job, "install", Path(scratch), self._output, self._artifacts, cancellation)

    def _clean_up(self, directory: JobDirectory) -> None:
        try:
            self._cluster.queue.cancel(directory.job_name)
        except HostError as error:
            cause, fix = error.message.partition("; ")[0], "run `dlc-matrix clean --leftovers` later"
            log_notice(self._output, f"could not cancel {directory.job_name} ({cause}); {fix}")
            directory.unlock()
        else:
            with contextlib.suppress(OSError):  # `clean` takes what is left
                directory.remove()
