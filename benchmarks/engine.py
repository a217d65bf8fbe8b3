"""The engine's part: a start that the harness and its peers share, the peers' builds, and the cleaning up."""

import contextlib
import dataclasses
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from pathlib import Path

from benchmarks.measures import Folder, call
from dlc_matrix.engines.base import find_image_id
from dlc_matrix.engines.docker import DockerEngine
from dlc_matrix.engines.docker_cli import find_buildkit_client
from dlc_matrix.engines.sockets import connect_to_docker
from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network
from dlc_matrix.images.bases import bootstrap_base, bootstrap_tag, pull_image
from dlc_matrix.images.layer_build import build_layer, write_secrets
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.images.pythons import install_host_python
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.scheduling.order import order_for_building
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.build import count_builders
from dlc_matrix.workflows.project import Project

PYTHON = "3.10"
_NAME = "dlc-matrix-benchmark"
_PEERS = Path(__file__).with_name("peers")


class Bench:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.network = Network.from_environment(scratch)
        self._unique = uuid.uuid4().hex[:8]

    @cached_property
    def engine(self) -> DockerEngine:
        return connect_to_docker()

    @cached_property
    def base(self) -> str:
        """New in each run, so that the engine has nothing that is built on it."""
        debian = bootstrap_tag(self.engine)
        if not find_image_id(self.engine, debian):
            try:
                pull_image(self.engine, "debian:12-slim", Cancellation(), _ignore)
                debian = "debian:12-slim"
            except HostError:
                bootstrap_base(self.engine, Cancellation(), _ignore)
        return self._extend(debian, "base", f"echo {self._unique} > /benchmark")

    @cached_property
    def start(self) -> str:
        """The harness's own compiler and Python, with pip; and that Python on the host. No one is timed for these."""
        folder = self.project("start", 'torch = "1.12.1"')
        [locked] = locked_cells(folder)
        install_host_python(locked.target, self.network, Cancellation())
        details = self.engine.inspect_image(self.base)
        assert details
        parent, identity = self.base, details.content_id
        for layer in plan_layers(locked)[:2]:
            identity = layer.compute_tag(identity)
            build_layer(self.engine, layer, parent, identity, self.network, Cancellation(), _ignore)
            parent = identity
        return self._extend(parent, "start", "uv pip install --system --no-cache pip setuptools wheel")

    def project(self, name: str, table: str) -> Folder:
        folder = Folder(self.scratch / name)
        self.rewrite(folder, table)
        return folder

    def rewrite(self, folder: Folder, table: str) -> None:
        defaults = f'[defaults]\nbase = "{self.base}"\npython = "{PYTHON}"\nwithout-gpu = "cpu"'
        folder.write("matrix.toml", f"{defaults}\n[[matrix]]\n{table}")
        folder.harness("lock")

    def build_peer(self, name: str, cells: Sequence[LockedCell]) -> None:
        """As many at a time as the harness builds, in its order, and on the same pins."""

        def build(locked: LockedCell) -> None:
            with tempfile.TemporaryDirectory() as scratch:
                context = Folder(Path(scratch, Path(scratch).name))
                heavy = [pin for pin in locked.pins if pin.name.startswith(("torch", "triton", "nvidia-"))]
                context.write("torch.txt", "".join(f"{pin.name}=={pin.version}\n" for pin in heavy))
                context.write("rest.txt", "".join(f"{p.name}=={p.version}\n" for p in locked.pins if p not in heavy))
                words = [
                    "--network=host",
                    f"--tag={_NAME}:{name}-{locked.cell.id}",
                    f"--file={_PEERS / name}.Dockerfile",
                ]
                words += [f"--build-arg=BASE={self.start}", f"--build-arg=CACHE={self._unique}"]
                secrets = write_secrets(Layer("", "", ""), self.network, Path(scratch))
                words += [f"--secret=id={secret},src={path}" for secret, path in secrets.items()]
                call([find_buildkit_client(), "build", *words, context.path], env={"DOCKER_BUILDKIT": "1"})

        by_id = {locked.cell.id: locked for locked in cells}
        with ThreadPoolExecutor(count_builders()) as pool:
            list(pool.map(build, [by_id[cell.id] for cell in order_for_building([locked.cell for locked in cells])]))

    def disk(self) -> "Disk":
        usage = self.engine.api.df()
        records = usage.get("BuildCache") or []
        return Disk(usage["LayersSize"], sum(record["Size"] for record in records if not record["Shared"]))

    @contextlib.contextmanager
    def leaving_nothing(self) -> Iterator[None]:
        """Removes the images, and BuildKit's records, that the block made. Nothing else may be building meanwhile."""
        api = self.engine.api
        tags, records = self._tags(), self._records()
        try:
            yield
        finally:
            for tag in self._tags() - tags:
                api.remove_image(tag)
            # A record goes only once those on top of it have gone.
            while made := self._records() - records:
                api.prune_builds(filters={"id": "|".join(made)}, all=True)  # type: ignore[arg-type]
                if self._records() - records == made:
                    break

    def _tags(self) -> set[str]:
        images = (image for name in ("dlc-matrix", _NAME) for image in self.engine.api.images(name))
        return {tag for image in images for tag in image["RepoTags"] if tag.startswith("dlc-matrix")}

    def _records(self) -> set[str]:
        return {record["ID"] for record in self.engine.api.df().get("BuildCache") or []}

    def _extend(self, parent: str, name: str, command: str) -> str:
        layer = Layer("setup", name, "setup", files={"setup.sh": command})
        build_layer(self.engine, layer, parent, f"{_NAME}:{name}", self.network, Cancellation(), _ignore)
        return f"{_NAME}:{name}"


@dataclasses.dataclass(frozen=True)
class Disk:
    images: int
    caches: int


def locked_cells(folder: Folder) -> list[LockedCell]:
    plan = Project(folder.path / "matrix.toml", Cancellation()).plan(Selection(), UpdatePolicy.NOTHING)
    return [plan.locker.lock(cell) for cell in plan.cells]


def _ignore(line: str) -> None:
    pass
