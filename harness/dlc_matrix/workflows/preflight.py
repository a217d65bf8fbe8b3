"""Whether this host can run a cell, and in which runtime, known before anything is built."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property

from dlc_matrix.errors import ALLOW_SUBSTITUTES, HostError
from dlc_matrix.host.network import CERTIFICATE_VARIABLES, Network
from dlc_matrix.host.secrets import inherited_secrets, secrets_of
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.runtimes.base import Placement, Runtime
from dlc_matrix.runtimes.container import host_mounts
from dlc_matrix.runtimes.docker import DockerRuntime
from dlc_matrix.runtimes.host import HostRuntime
from dlc_matrix.runtimes.kubernetes.runtime import AT_ONCE, KubernetesRuntime
from dlc_matrix.runtimes.payload import match_pass_env
from dlc_matrix.runtimes.venv import VenvRuntime
from dlc_matrix.scheduling.gpus import Gpu, discover_gpus, filter_by_model, find_suitable_gpus
from dlc_matrix.scheduling.leases import decide_gpu_count
from dlc_matrix.util.text import join_names
from dlc_matrix.workflows.project import Project


@dataclass(frozen=True)
class Admission:
    runtime: Runtime
    deviations: tuple[Deviation, ...] = ()
    # To lease on this machine, out of these.
    gpus: int = 0
    eligible: tuple[Gpu, ...] = ()
    placement: Placement = field(default_factory=Placement)


class Host:
    def __init__(self, project: Project, runtime: str | None) -> None:
        """With no `runtime` it is Docker, or else a substitute for it."""
        self._root = project.root
        self.docker = DockerRuntime(project.network, project.cancellation)
        self._venv = VenvRuntime(project.network, project.cancellation)
        self.cluster = KubernetesRuntime(self.docker, project.network, project.cancellation)
        runtimes: list[Runtime] = [self.docker, self._venv, HostRuntime(project.cancellation), self.cluster]
        self._chosen = next((found for found in runtimes if found.name == runtime), None)

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return () if isinstance(self._discovery, HostError) else self._discovery

    def default_jobs(self, cells: Iterable[Cell]) -> int:
        if self._chosen is self.cluster:
            return AT_ONCE
        cards = len(self.gpus) if any(cell.gpus != "0" for cell in cells) else 0
        return max(1, cards, (os.cpu_count() or 1) // 4)

    def admit(self, cell: Cell, locked: LockedCell | None = None) -> Admission:
        """Asked again as more is known of the cell: after its lock, and after a look into an existing image."""
        if self._chosen is self.cluster:
            return self._admit_to_cluster(cell)
        count, shortage, eligible = 0, tuple[Deviation, ...](), tuple[Gpu, ...]()
        if cell.gpus != "0":
            if isinstance(self._discovery, HostError):
                raise self._discovery
            cards = filter_by_model(cell, self.gpus)
            count, shortage = decide_gpu_count(cell, len(cards))
            eligible = find_suitable_gpus(cell, locked, cards, count)
        building = self.admit_to_build(cell)
        if building.runtime is self.docker:
            host_mounts(cell, self._root)
        return Admission(building.runtime, (*building.deviations, *shortage), count, eligible)

    def admit_to_build(self, cell: Cell) -> Admission:
        runtime = self._chosen or self.docker
        try:
            unmet = runtime.admit(cell)
        except HostError as problem:
            if self._chosen or problem.code != "no-engine" or not cell.settings.substitutes or cell.image:
                raise
            return Admission(self._venv, (Deviation("runtime", "docker", "venv"), *self._venv.admit(cell)))
        if unmet and not cell.settings.substitutes:
            raise HostError(
                "unsupported",
                f"the {runtime.name} runtime cannot give the cell its {join_names(one.kind for one in unmet)}; "
                f"use Docker, or {ALLOW_SUBSTITUTES} to run without",
            )
        return Admission(runtime, unmet)

    def _admit_to_cluster(self, cell: Cell) -> Admission:
        unmet = self.cluster.admit(cell)
        self.cluster.namespace_of(cell)
        placement, shortage = self.cluster.place(cell)
        return Admission(self.cluster, (*unmet, *shortage), placement=placement)

    @cached_property
    def _discovery(self) -> tuple[Gpu, ...] | HostError:
        try:
            return discover_gpus(self.docker.remote_nvidia_smi() if self._chosen in (None, self.docker) else None)
        except HostError as problem:
            return problem


def collect_secrets(cell: Cell, network: Network, runtime: str | None) -> dict[str, str]:
    passed = match_pass_env(cell) - {*cell.env, *CERTIFICATE_VARIABLES}
    if runtime == "host":  # whose cells see all of the caller's variables
        passed.update(inherited_secrets())
    return secrets_of(passed, network.with_indexes(cell.indexes))
