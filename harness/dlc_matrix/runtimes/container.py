"""Describes a cell's container once, both for a run and for the command line that reproduces it."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.engines.model import ContainerRequest, Mount
from dlc_matrix.errors import HostError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.payload import CellPaths, Variables, build_variables

CONTAINER_PATHS = CellPaths("/dlc-matrix", "/cache")
VOLUMES = {name: f"dlc-matrix-{name}" for name in ("models", "extensions")}
VISIBLE_DEVICES = "NVIDIA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class CellContainer:
    image: str
    python: str
    gpus: tuple[str, ...]
    variables: Variables
    mounts: tuple[Mount, ...]
    shm_size: int
    memory: int | None
    timeout: float = 0  # in seconds

    def to_request(self, labels: Mapping[str, str], environment: Mapping[str, str]) -> ContainerRequest:
        return ContainerRequest(
            image=self.image,
            entrypoint=self.python,
            arguments=(CONTAINER_PATHS.harness,),
            user="0",
            environment=environment,
            labels=labels,
            gpus=self.gpus,
            mounts=self.mounts,
            shm_size=self.shm_size,
            memory=self.memory,
            init=True,
        )


def build_container_variables(job: Job) -> Variables:
    """Return the cell's variables, with those that NVIDIA's container runtime reads."""
    variables = build_variables(job, CONTAINER_PATHS)
    if job.gpus:
        return Variables({"NVIDIA_DRIVER_CAPABILITIES": "compute,utility", **variables.values}, variables.passed)
    # NVIDIA's images set this to "all", which exposes every GPU if NVIDIA's runtime is the engine's default.
    passed = tuple(name for name in variables.passed if name != VISIBLE_DEVICES)
    return Variables({**variables.values, VISIBLE_DEVICES: "void"}, passed)


def describe_container(job: Job) -> CellContainer:
    settings = job.cell.settings
    caches = [Mount("volume", volume, f"{CONTAINER_PATHS.caches}/{name}") for name, volume in VOLUMES.items()]
    mounts = {mount.target: mount for mount in [*caches, *resolve_host_mounts(job.cell, job.root)]}
    return CellContainer(
        image=job.image.tag,
        python=job.image.python,
        gpus=tuple(gpu.uuid for gpu in job.gpus),
        variables=build_container_variables(job),
        mounts=tuple(mounts.values()),
        shm_size=settings.shm_size,
        memory=settings.memory,
        timeout=settings.timeout,
    )


def resolve_host_mounts(cell: Cell, root: Path) -> list[Mount]:
    """Return the bind mounts of the cell's `mounts` setting. Raise HostError if a source does not exist."""
    mounts = []
    for text in cell.settings.mounts:
        source, target, *mode = text.split(":")
        # Unlike this function, Path.expanduser raises for an unknown user.
        path = (root / os.path.expanduser(source)).resolve()  # noqa: PTH111
        if not path.exists():
            raise HostError(
                ReasonCode.NO_MOUNT, f"the mount source {path} does not exist; create it, or correct `mounts`"
            )
        mounts.append(Mount("bind", str(path), target.rstrip("/"), read_only=mode == ["ro"]))
    return mounts
