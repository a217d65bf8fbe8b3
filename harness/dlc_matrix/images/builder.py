"""Makes sure that a cell's image exists, building only the layers that the engine lacks."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Literal, Protocol

from filelock import FileLock

from dlc_matrix.engines.base import ContainerEngine, find_image_id
from dlc_matrix.errors import CancelledError, CellError, HostError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.disk import require_disk_space
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.network import Network
from dlc_matrix.images.assembly import Assembler, PendingParent
from dlc_matrix.images.bases import (
    BOOTSTRAP_DESCRIPTION,
    RegistryUnreachableError,
    bootstrap_base,
    bootstrap_tag,
    pull_image,
)
from dlc_matrix.images.extension import describe_existing_image, plan_extension_layers
from dlc_matrix.images.image import Image, compute_tags, describe_built_image, describe_extended_image
from dlc_matrix.images.inspection import ImageInfo, probe_image
from dlc_matrix.images.layer_build import build_layer
from dlc_matrix.images.layers import Layer, choose_base, plan_layers
from dlc_matrix.images.registry import Registry
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.util.concurrency import Cancellation, Once, with_retries
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import digest

Log = Callable[[str], None]
Action = Literal["build", "install", "pull", "push"]


class Step(Protocol):
    """Shows one piece of work for as long as the context is open, and takes its output.

    `waited` gives the seconds that the work spent waiting for other steps, which do not count as its own time.
    """

    def __call__(
        self, title: str, action: Action = "build", waited: Callable[[], float] = float
    ) -> contextlib.AbstractContextManager[Log]: ...


class ImageBuilder:
    """Safe to share between threads: cells that need the same layer wait for one build of it."""

    def __init__(self, engine: ContainerEngine, network: Network, cancellation: Cancellation) -> None:
        self._engine = engine
        self._network = network
        self._cancellation = cancellation
        self._assembler = Assembler(engine, cancellation)
        self._made: Once[None] = Once()

    def prepare_image(self, locked: LockedCell, step: Step, *, verify: bool = False) -> Image:
        """A DLC or an existing image is always verified; any other only if asked."""
        if locked.cell.image:
            return self._adopt(locked, locked.cell.image, step)
        layers = plan_layers(locked)
        base, identity, substituted = self._base(locked, layers, step)
        tags = compute_tags(layers, identity)
        self._build(locked.cell, base, layers, tags, step, substituted=bool(substituted))
        facts = self._facts(tags[-1]) if verify or locked.cell.spec else None
        return describe_built_image(locked, base, identity, substituted, facts)

    def _adopt(self, unseen: LockedCell, reference: str, step: Step) -> Image:
        try:
            self._pull(reference, step)
        except RegistryUnreachableError as problem:
            message = f"no registry answers for {reference}; load or mirror that image\n{problem.detail}"
            raise HostError(problem.code, message) from None
        details = self._engine.inspect_image(reference)
        built_for = details.architecture if details else host_architecture()
        if built_for != self._engine.info.architecture:
            raise HostError("wrong-processor", f"{reference} is for {built_for}; use a host of that kind")
        before = self._facts(reference)
        locked = describe_existing_image(unseen, before)
        layers = plan_extension_layers(locked, before)
        tags = compute_tags(layers, before.id)
        self._build(unseen.cell, reference, layers, tags, step)
        return describe_extended_image(unseen, before, self._facts(tags[-1] if tags else before.id), tags)

    def _base(self, locked: LockedCell, layers: list[Layer], step: Step) -> tuple[str, str, tuple[Deviation, ...]]:
        """The image to build on, what identifies it, and how it differs from the one wanted."""
        wanted = choose_base(locked)
        own = locked.cell.settings.base is not None
        if not own and self._held(locked.cell, layers, compute_tags(layers, wanted), step):
            return wanted, wanted, ()
        try:
            self._pull(wanted, step)
        except RegistryUnreachableError:
            if not locked.cell.settings.substitutes:
                raise
            substitute = bootstrap_tag(self._engine)
            return substitute, substitute, (Deviation("base", wanted, BOOTSTRAP_DESCRIPTION),)
        # A user's own image may be rebuilt under the same name, and then so must everything on it.
        return wanted, (find_image_id(self._engine, wanted) or wanted) if own else wanted, ()

    def _build(
        self, cell: Cell, base: str, layers: list[Layer], tags: list[str], step: Step, *, substituted: bool = False
    ) -> None:
        """A thread for each missing layer, since one of wheels can begin before the layer below is there."""
        this_run().uses(base, *tags)
        built = self._held(cell, layers, tags, step)
        if built == len(layers):
            return
        require_disk_space(self._engine.info.storage_directory, [layer.kind for layer in layers[built:]])
        network = self._network.with_indexes(cell.indexes)
        assembles = self._assembler.suits(layers[built:], None if substituted else cell.settings.base)

        def bottom() -> str:
            if substituted and not built:
                work = partial(bootstrap_base, self._engine, self._cancellation)
                self._make(base, "Debian base", step, work)
            return [base, *tags][built]

        def add(layer: Layer, tag: str, future: Future[str]) -> str:
            below = PendingParent(future)

            def from_dockerfile(log: Log) -> None:
                build_layer(self._engine, layer, below.result(), tag, network, self._cancellation, log)

            if assembles and layer.wheels_for:
                shortcut = partial(self._assembler.assemble, layer, layer.wheels_for, below, tag, network)
                self._make(tag, layer.title, step, from_dockerfile, shortcut=shortcut, waited=lambda: below.waited)
            else:
                below.result()
                self._make(tag, layer.title, step, from_dockerfile)
            return tag

        with ThreadPoolExecutor(1 + len(layers)) as pool:
            top = pool.submit(bottom)
            for layer, tag in zip(layers[built:], tags[built:], strict=True):
                top = pool.submit(add, layer, tag, top)
            top.result()

    def _held(self, cell: Cell, layers: list[Layer], tags: list[str], step: Step) -> int:
        """How many of the layers the engine has, once it has pulled the highest that the cell's registry has."""
        repository = cell.settings.registry
        registry = Registry(repository, self._engine, self._cancellation) if repository else None
        # From the top down, so that a finished image costs one question.
        for count, tag in reversed(list(enumerate(tags, 1))):
            if find_image_id(self._engine, tag):
                return count
            try:
                if registry and registry.has(tag):
                    require_disk_space(self._engine.info.storage_directory, [layer.kind for layer in layers[:count]])
                    self._make(tag, registry.remote_name_for(tag), step, partial(registry.pull, tag), "pull")
                    return count
            except CancelledError:
                raise
            except CellError:
                registry = None  # what cannot be pulled can be built; `share` tells the user of the registry
        return 0

    def _pull(self, reference: str, step: Step) -> None:
        work = partial(pull_image, self._engine, reference, self._cancellation)
        self._make(reference, f"base {reference}", step, work, "pull")

    def _facts(self, reference: str) -> ImageInfo:
        return probe_image(self._engine, reference, self._cancellation)

    def _make(
        self,
        tag: str,
        title: str,
        step: Step,
        work: Callable[[Log], None],
        action: Action = "build",
        shortcut: Callable[[Log], bool] = lambda log: False,
        waited: Callable[[], float] = float,
    ) -> None:
        def make() -> None:
            # The file lock keeps another run on this machine from building the same gigabytes at once.
            with FileLock(cache_directory("locks") / digest(tag)):
                self._cancellation.check()
                if not find_image_id(self._engine, tag):
                    with step(title, action, waited) as log:
                        if not shortcut(log):
                            with_retries(partial(work, log), self._cancellation, log)

        self._made.get((tag, action), make)
