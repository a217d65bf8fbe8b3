"""One Job, from its submission to its results."""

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
from dlc_matrix.runtimes.streams import GRACE_SECONDS, MAX_ARTIFACT_BYTES, Relay, pack_files, unpack_results
from dlc_matrix.scheduling.gpus import Gpu, filter_by_model, find_suitable_gpus, query_gpus
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import format_duration, pluralize

_TICK_SECONDS = 0.2
# An image need not have tar. The archives are the harness's own, and touching the folder keeps the pod waiting.
_UNPACK = """\
import os, sys, tarfile
with tarfile.open(fileobj=sys.stdin.buffer, mode="r|") as tar:
    tar.extraction_filter = lambda member, path: member
    for member in tar:
        tar.extract(member, sys.argv[1])
        os.utime(sys.argv[1])
sys.stdin.buffer.read()
print("unpacked")
"""
# GKE mounts the driver's files here, and leaves it to the image to find them. 6 is nvidia-smi's code for no card.
_WITH_DRIVER = (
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
        """Raises PodLost if another pod may do better, and HostError if not."""
        job = self._job
        secret = partial(manifests.build_secret_manifest, values=manifests.build_pod_variables(job).of_the_caller)
        try:
            self._namespace.submit(manifests.build_job_manifest(job, self._name, self._namespace.run_id), secret)
            self._wait_for_pod()
            self._say(f"pod {self._pod['metadata']['name']} on {self._pod['spec']['nodeName']}")
            cards = self._cards() if job.placement.gpus else ()
            self._output.placed(cards)
            self._send(dataclasses.replace(job, gpus=cards, eligible=cards))
            return self._follow()
        finally:
            try:
                self._namespace.delete(self._name)
            except HostError as problem:
                self._say(f"could not delete the Job {self._name}, which will end by itself: {problem.message}")

    def _wait_for_pod(self) -> None:
        table, since, wait = self._job.cell.settings.kubernetes, time.monotonic(), states.Wait("")
        while True:
            if sight := self._namespace.look(self._name):
                latest = states.find_wait_reason(self._job, sight, self._namespace.warning_about)
                self._pod = sight.pod or {}
                if not latest:
                    return
                since = time.monotonic() if latest.on_a_node and not wait.on_a_node else since
                if latest.why and latest.why != wait.why:
                    self._output.waiting(latest.why)
                wait = latest
            if wait.on_a_node and time.monotonic() - since > table.start_timeout:
                cause = f"the node did not start the pod within {format_duration(table.start_timeout)}"
                raise HostError(
                    ReasonCode.POD_NOT_STARTED, f"{cause}; raise kubernetes.start-timeout\n{wait.why}".strip()
                )
            if (
                time.monotonic() - max(since, self._namespace.last_at_work()) > table.queue_timeout
                and not wait.on_a_node
            ):
                fix = "check what the cell asks for, or raise kubernetes.queue-timeout"
                cause = f"no node took the cell within {format_duration(table.queue_timeout)}"
                raise HostError(ReasonCode.UNSCHEDULABLE, f"{cause}; {fix}\n{wait.why}".strip())
            self._cancellation.sleep(_TICK_SECONDS)

    def _cards(self) -> tuple[Gpu, ...]:
        """A node's labels and count are only claims. The cell then proves that it can use these, as on Docker."""
        job, cell = self._job, self._job.cell
        cards = query_gpus(lambda words: self._exec(CELL, ["sh", "-c", _WITH_DRIVER, *words]))
        if len(cards) != job.placement.gpus:
            fix = "check the node's device plugin, and set kubernetes.runtime-class if NVIDIA's is not its default"
            seen = f"nvidia-smi in its pod shows {len(cards) or 'none'}"
            raise HostError(
                ReasonCode.GPU_UNUSABLE, f"the cell asked for {pluralize(job.placement.gpus, 'GPU')}, and {seen}; {fix}"
            )
        if filter_by_model(cell, cards) != cards:
            fix = "check the node's labels, and kubernetes.gpu-models"
            raise HostError(
                ReasonCode.NO_GPU, f"the node gave a {cards[0].name}, which is no {cell.axes['gpu-model']}; {fix}"
            )
        return find_suitable_gpus(cell, job.locked, cards, len(cards))

    def _send(self, job: Job) -> None:
        files = build_payload(job, CONTAINER_PATHS, "all")
        files["variables.json"] = json.dumps(manifests.build_pod_variables(job).values).encode()
        with self._source.open("rb") as code, tempfile.TemporaryFile() as harness:
            harness.write(pack_files(files, "harness"))
            harness.seek(0)
            for archive in (code, harness):
                reply = self._exec(SIDECAR, [job.image.python, "-I", "-c", _UNPACK, CONTAINER_PATHS.top], archive)
                if reply.returncode or reply.stdout.strip() != "unpacked":
                    raise WorkerLost(f"the code did not reach its pod ({reply.stderr.strip()[-300:]})")

    def _follow(self) -> ExitStatus:
        relay, courier = Relay(self._output), f"{CONTAINER_PATHS.harness}/{INCELL}/courier.py"
        command = self._command(
            SIDECAR, [self._job.image.python, "-I", courier, CONTAINER_PATHS.top, str(MAX_ARTIFACT_BYTES)]
        )
        with tempfile.TemporaryFile() as results:
            receivers = (self._output.log, partial(relay.feed, None), results.write)
            with contextlib.closing(SidecarStream(command, receivers)) as link:
                deadline = time.monotonic() + self._job.cell.settings.timeout + GRACE_SECONDS
                while (
                    not (ended := states.get_container_state(self._pod, CELL).get("terminated"))
                    and time.monotonic() < deadline
                ):
                    self._listen(link)
                link.collect()
                while not link.complete:
                    self._listen(link)
            results.seek(0)
            unpack_results(iter(partial(results.read, 2**20), b""), relay.given, self._output, self._artifacts)
        return (
            ExitStatus(ended["exitCode"], ended.get("reason") == "OOMKilled")
            if ended
            else ExitStatus(137, overdue=True)
        )

    def _listen(self, link: SidecarStream) -> None:
        link.pump(_TICK_SECONDS)
        if link.complete:
            return
        self._look()
        if link.silence > SILENCE_SECONDS:
            raise WorkerLost(
                f"its node has not answered for {format_duration(SILENCE_SECONDS)} {link.complaint}".strip()
            )

    def _look(self) -> None:
        if sight := self._namespace.look(self._name):
            states.require_alive(sight)
            if sight.pod and sight.pod["metadata"]["uid"] != self._pod["metadata"]["uid"]:
                raise WorkerLost("its pod was replaced")  # as when a queue suspends the Job, and admits it again
            self._pod = sight.pod or self._pod

    def _exec(
        self, container: str, words: Sequence[str], given: IO[bytes] | None = None
    ) -> "subprocess.CompletedProcess[str]":
        moved, position = time.monotonic(), 0

        def watch() -> None:
            nonlocal moved, position
            self._look()
            if given and position != (now := os.lseek(given.fileno(), 0, os.SEEK_CUR)):
                moved, position = time.monotonic(), now
            if time.monotonic() - moved > SILENCE_SECONDS:
                raise WorkerLost(f"its node has not answered for {format_duration(SILENCE_SECONDS)}")

        reply = kubectl.run_to_completion(self._command(container, words, stdin=bool(given)), given, watch)
        # kubectl says this of a program that ran. Any other failure is of the way there.
        if reply.returncode and "command terminated with exit code" not in reply.stderr:
            if re.search("forbidden|denied", reply.stderr, re.I):
                raise kubectl.classify_error(reply.stderr)
            raise WorkerLost(f"its pod could not be reached ({reply.stderr.strip()[-300:]})")
        return reply

    def _command(self, container: str, words: Sequence[str], *, stdin: bool = True) -> list[str]:
        target = (self._pod["metadata"]["name"], f"--container={container}", *["--stdin"] * stdin)
        return kubectl.build_command(self._namespace.name, "exec", *target, "--", *words)

    def _say(self, text: str) -> None:
        self._output.log(f"dlc-matrix: {text}\n".encode())
