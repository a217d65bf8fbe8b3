"""Runs cells on a Kubernetes cluster, which pulls their images from the matrix's `registry`."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from dlc_matrix.errors import ALLOW_SUBSTITUTES, HostError
from dlc_matrix.host.architecture import require_architecture
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.images.publishing import (
    PublishedImageFinder,
    describe_locked_image,
    is_determined_by_lock,
    pull_reference,
)
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job, Output, Placement, Preflight, Session
from dlc_matrix.runtimes.cluster import ClusterRuntime, WholeJobSession
from dlc_matrix.runtimes.container import VISIBLE_DEVICES
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.docker import DockerRuntime
from dlc_matrix.runtimes.kubernetes import kubectl
from dlc_matrix.runtimes.kubernetes.cluster import Namespace
from dlc_matrix.runtimes.kubernetes.manifests import build_job_manifest, make_job_name
from dlc_matrix.runtimes.kubernetes.placement import choose_placement
from dlc_matrix.runtimes.kubernetes.session import JobSession
from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.text import digest


class KubernetesRuntime(ClusterRuntime):
    name = "kubernetes"
    worker = "pod"
    worker_lost = ReasonCode.POD_LOST

    def __init__(self, context: RunContext) -> None:
        super().__init__(context)
        self._docker = DockerRuntime(context)
        self._namespaces: Once[Namespace] = Once()
        self._nodes: Once[list[kubectl.Object]] = Once()

    def check(self, cell: Cell, locked: LockedCell | None = None) -> Preflight:
        deviations = self.find_deviations(cell)
        self._get_namespace(cell)
        placement, shortage = self._place(cell)
        return Preflight(self, (*deviations, *shortage), placement=placement)

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        settings = cell.settings
        if not settings.registry:
            raise HostError(
                ReasonCode.UNSUPPORTED, 'a cluster pulls its images; set registry, as in "ghcr.io/team/cells"'
            )
        if cell.gpus != "0" and VISIBLE_DEVICES in cell.env:
            raise HostError(ReasonCode.UNSUPPORTED, f"a cluster chooses the GPUs; remove {VISIBLE_DEVICES} from env")
        if settings.mounts and not settings.substitutes:
            fix = f"use kubernetes.volumes or copy, or {ALLOW_SUBSTITUTES} to run without"
            raise HostError(ReasonCode.UNSUPPORTED, f"a pod cannot have the mounts of this machine; {fix}")
        return (Deviation("mounts", ", ".join(settings.mounts), "none"),) if settings.mounts else ()

    def _get_namespace(self, cell: Cell) -> Namespace:
        """Raises HostError if the cluster cannot be used."""
        name = cell.settings.kubernetes.namespace
        return self._namespaces.get(name, lambda: Namespace(name, self.context.run_id, self.context.cancellation))

    def _place(self, cell: Cell) -> tuple[Placement, tuple[Deviation, ...]]:
        return choose_placement(cell, lambda: self._nodes.get(None, lambda: kubectl.list_objects(None, "nodes")))

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        try:
            require_architecture(locked.cell, self._docker.engine.info.architecture)
        except HostError:  # no engine, or none that can build this cell
            return self._find_pushed(locked)
        # An image that the registry already has does not need to be pulled or built here.
        with contextlib.suppress(HostError):
            if is_determined_by_lock(locked) and PublishedImageFinder(locked, self.context.network()).contains(
                describe_locked_image(locked).tag
            ):
                return describe_locked_image(locked)
        image = self._docker.prepare(locked, step)
        image.require_spec()
        pull_reference(image)  # raises if the cluster would have no way to pull it
        self._docker.publish(image, step)
        with contextlib.suppress(HostError):  # this run does not need the metadata, and `build` warns
            self._docker.publish_metadata(image)
        return image

    def _find_pushed(self, locked: LockedCell) -> Image:
        """Return the image that an earlier `build` pushed to the registry."""
        try:
            return PublishedImageFinder(locked, self.context.network()).find_image()
        except HostError as error:
            if error.code == ReasonCode.NO_REGISTRY and is_determined_by_lock(locked):
                return describe_locked_image(locked)  # the nodes may have a login that this machine lacks
            raise

    @contextlib.contextmanager
    def session(self, source: Path, output: Output, artifacts: Path) -> Iterator[Session]:
        yield WholeJobSession(
            lambda job: JobSession(
                job, self._get_namespace(job.cell), self.context.cancellation, source, output, artifacts
            ).run()
        )

    def build_manifest(self, locked: LockedCell) -> str:
        """The cluster is contacted only if its nodes must be listed."""
        self.find_deviations(locked.cell)
        try:
            image = self._find_pushed(locked)
        except HostError:
            if not is_determined_by_lock(locked):
                raise
            image = describe_locked_image(locked)
        placement, _ = self._place(image.locked.cell)
        job = Job(image, (), self.context.root, (), self.context.network(), placement=placement)
        name = make_job_name(locked.cell.id, digest(locked.cell.id, length=8))
        return json.dumps(build_job_manifest(job, name, "printed"))

    def join_manifests(self, manifests: Sequence[str]) -> str:
        """kubectl and policy checkers read several objects as one List."""
        return json.dumps({"apiVersion": "v1", "kind": "List", "items": list(map(json.loads, manifests))}, indent=2)
