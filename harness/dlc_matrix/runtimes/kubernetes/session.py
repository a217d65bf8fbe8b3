"""Runs one Job, from its submission to its results."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import tempfile
import time
import uuid
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import IO

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Job, Output, WorkerLost
from dlc_matrix.runtimes.container import CONTAINER_PATHS
from dlc_matrix.runtimes.kubernetes import kubectl, manifests, states
from dlc_matrix.runtimes.kubernetes.cluster import SILENCE_SECONDS, Namespace
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.kubernetes.manifests import CELL, SIDECAR
from dlc_matrix.runtimes.kubernetes.stream import SidecarStream
from dlc_matrix.runtimes.payload import INCELL, build_payload
from dlc_matrix.runtimes.streams import GRACE_SECONDS, MAX_ARTIFACT_BYTES, Relay, log_notice, pack_files, unpack_results
from dlc_matrix.scheduling.gpus import Gpu, filter_by_model, query_gpus
from dlc_matrix.scheduling.suitability import find_suitable_gpus
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import format_duration, pluralize

_TICK_SECONDS = 0.2
# Unpacks with Python, because an image may lack tar. dlc-matrix wrote the archives, so they need no filter.
# Touching the directory tells the waiting containers that files are still arriving.
_UNPACK_SCRIPT = """\
import os, sys, tarfile
with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as tar:
    tar.extraction_filter = lambda member, path: member
    for member in tar:
        tar.extract(member, sys.argv[1])
        os.utime(sys.argv[1])
sys.stdin.buffer.read()
print("unpacked")
"""
# GKE mounts the driver's files here, and leaves it to the image to find them. 6 is nvidia-smi's code for no GPU.
_RUN_WITH_DRIVER = (
    'export PATH="$PATH:/usr/local/nvidia/bin" LD_LIBRARY_PATH="$LD_LIBRARY_PATH:/usr/local/nvidia/lib64"; '
    'command -v "$0" >/dev/null || exit 6; exec "$0" "$@"'
)


class JobSession:
    def __init__(
        self, job: Job, namespace: Namespace, cancellation: Cancellation, source: Path, output: Output, artifacts: Path
    ) -> None:
        self._job = job
        self._namespace = namespace
        self._cancellation = cancellation
        self._source = source
        self._output = output
        self._artifacts = artifacts
        self._name = manifests.make_job_name(job.cell.id, uuid.uuid4().hex[:8])
        self._pod: Object = {}

    def run(self) -> ExitStatus:
        """Run the cell. Raise WorkerLost for a failure that a new pod might avoid, and HostError for any other."""
        job = self._job
        secret = partial(manifests.build_secret_manifest, values=manifests.build_pod_variables(job).passed_values)
        try:
            self._namespace.submit(manifests.build_job_manifest(job, self._name, self._namespace.run_id), secret)
            self._wait_for_pod()
            log_notice(self._output, f"pod {self._pod['metadata']['name']} on {self._pod['spec']['nodeName']}")
            gpus = self._find_gpus() if job.placement.gpus else ()
            self._output.placed(gpus)
            self._send_files(dataclasses.replace(job, gpus=gpus, eligible=gpus))
            return self._follow()
        finally:
            try:
                self._namespace.delete(self._name)
            except HostError as error:
                log_notice(
                    self._output, f"could not delete the Job {self._name}, which will end by itself: {error.message}"
                )

    def _wait_for_pod(self) -> None:
        table, since, wait = self._job.cell.settings.kubernetes, time.monotonic(), states.Wait("")
        while True:
            if state := self._namespace.get_state(self._name):
                latest = states.find_wait_reason(self._job, state, self._namespace.find_warning)
                self._pod = state.pod or {}
                if not latest:
                    return
                since = time.monotonic() if latest.has_node and not wait.has_node else since
                if latest.why and latest.why != wait.why:
                    self._output.waiting(latest.why)
                wait = latest
            if wait.has_node and time.monotonic() - since > table.start_timeout:
                cause = f"the node did not start the pod within {format_duration(table.start_timeout)}"
                raise HostError(
                    ReasonCode.POD_NOT_STARTED, f"{cause}; raise kubernetes.start-timeout\n{wait.why}".strip()
                )
            if (
                time.monotonic() - max(since, self._namespace.last_scheduled()) > table.queue_timeout
                and not wait.has_node
            ):
                fix = "check what the cell asks for, or raise kubernetes.queue-timeout"
                cause = f"no node took the cell within {format_duration(table.queue_timeout)}"
                raise HostError(ReasonCode.UNSCHEDULABLE, f"{cause}; {fix}\n{wait.why}".strip())
            self._cancellation.sleep(_TICK_SECONDS)

    def _find_gpus(self) -> tuple[Gpu, ...]:
        """Ask nvidia-smi in the pod for its GPUs, because a node's labels and GPU count may be wrong."""
        job, cell = self._job, self._job.cell
        gpus = query_gpus(lambda argv: self._exec(CELL, ["sh", "-c", _RUN_WITH_DRIVER, *argv]))
        if len(gpus) != job.placement.gpus:
            fix = "check the node's device plugin, and set kubernetes.runtime-class if NVIDIA's is not its default"
            seen = f"nvidia-smi in its pod shows {len(gpus) or 'none'}"
            raise HostError(
                ReasonCode.GPU_UNUSABLE, f"the cell asked for {pluralize(job.placement.gpus, 'GPU')}, and {seen}; {fix}"
            )
        if filter_by_model(cell, gpus) != gpus:
            fix = "check the node's labels, and kubernetes.gpu-models"
            raise HostError(
                ReasonCode.NO_GPU, f"the node gave a {gpus[0].name}, which is no {cell.axes['gpu-model']}; {fix}"
            )
        return find_suitable_gpus(cell, job.locked, gpus, len(gpus), in_container=True)

    def _send_files(self, job: Job) -> None:
        files = build_payload(job, CONTAINER_PATHS, "all")
        files["variables.json"] = json.dumps(manifests.build_pod_variables(job).values).encode()
        with self._source.open("rb") as code, tempfile.TemporaryFile() as harness:
            harness.write(pack_files(files, "harness"))
            harness.seek(0)
            for archive in (code, harness):
                finished = self._exec(
                    SIDECAR, [job.image.python, "-I", "-c", _UNPACK_SCRIPT, CONTAINER_PATHS.top], archive
                )
                if finished.returncode or finished.stdout.strip() != "unpacked":
                    raise WorkerLost(f"the code did not reach its pod ({finished.stderr.strip()[-300:]})")

    def _follow(self) -> ExitStatus:
        relay, script = Relay(self._output), f"{CONTAINER_PATHS.harness}/{INCELL}/sidecar.py"
        command = self._build_exec_command(
            SIDECAR, [self._job.image.python, "-I", script, CONTAINER_PATHS.top, str(MAX_ARTIFACT_BYTES)]
        )
        with tempfile.TemporaryFile() as results:
            receivers = (self._output.log, partial(relay.feed, None), results.write)
            with contextlib.closing(SidecarStream(command, receivers)) as stream:
                deadline = time.monotonic() + self._job.cell.settings.timeout + GRACE_SECONDS
                while (
                    not (ended := states.get_container_state(self._pod, CELL).get("terminated"))
                    and time.monotonic() < deadline
                ):
                    self._receive(stream)
                stream.collect()
                while not stream.complete:
                    self._receive(stream)
            results.seek(0)
            unpack_results(iter(partial(results.read, 2**20), b""), relay.relayed_bytes, self._output, self._artifacts)
        if not ended:
            return ExitStatus(137, overdue=True)
        return ExitStatus(ended["exitCode"], ended.get("reason") == "OOMKilled")

    def _receive(self, stream: SidecarStream) -> None:
        stream.pump(_TICK_SECONDS)
        if stream.complete:
            return
        self._refresh_state()
        if stream.silence > SILENCE_SECONDS:
            raise WorkerLost(
                f"its node has not answered for {format_duration(SILENCE_SECONDS)} {stream.stderr}".strip()
            )

    def _refresh_state(self) -> None:
        if state := self._namespace.get_state(self._name):
            states.require_alive(state)
            if state.pod and state.pod["metadata"]["uid"] != self._pod["metadata"]["uid"]:
                raise WorkerLost("its pod was replaced")  # as when a queue suspends the Job, and admits it again
            self._pod = state.pod or self._pod

    def _exec(
        self, container: str, argv: Sequence[str], stdin: IO[bytes] | None = None
    ) -> "subprocess.CompletedProcess[str]":
        last_progress, position = time.monotonic(), 0

        def watch() -> None:
            nonlocal last_progress, position
            self._refresh_state()
            if stdin and position != (now := os.lseek(stdin.fileno(), 0, os.SEEK_CUR)):
                last_progress, position = time.monotonic(), now
            if time.monotonic() - last_progress > SILENCE_SECONDS:
                raise WorkerLost(f"its node has not answered for {format_duration(SILENCE_SECONDS)}")

        finished = kubectl.run_to_completion(self._build_exec_command(container, argv, stdin=bool(stdin)), stdin, watch)
        # kubectl prints this if the program ran and failed. Any other failure means that the pod was not reached.
        if finished.returncode and "command terminated with exit code" not in finished.stderr:
            if re.search("forbidden|denied", finished.stderr, re.I):
                raise kubectl.classify_error(finished.stderr)
            raise WorkerLost(f"its pod could not be reached ({finished.stderr.strip()[-300:]})")
        return finished

    def _build_exec_command(self, container: str, argv: Sequence[str], *, stdin: bool = True) -> list[str]:
        target = [self._pod["metadata"]["name"], f"--container={container}"]
        if stdin:
            target.append("--stdin")
        return kubectl.build_command(self._namespace.name, "exec", *target, "--", *argv)
