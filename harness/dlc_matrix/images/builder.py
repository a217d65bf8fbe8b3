"""Ensures that a cell's image exists, building only the layers that the engine lacks."""

import contextlib
import dataclasses
import re
from collections.abc import Callable
from functools import partial
from typing import Literal, Protocol

from dlc_matrix.engines.base import ContainerEngine, Log, find_image_id
from dlc_matrix.engines.errors import RegistryError
from dlc_matrix.errors import CancelledError, CellError, HostError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.disk import require_disk_space
from dlc_matrix.host.locks import cache_lock, this_run
from dlc_matrix.host.network import UNREACHABLE, Network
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
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.images.registry import Registry
from dlc_matrix.images.registry_errors import suggest_fix_for_outage
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation, Once, with_retries

Action = Literal["build", "install", "pull", "push"]


class Step(Protocol):
    """Shows the progress of a piece of work while the context is open, and yields a function that logs its output."""

    def __call__(self, title: str, action: Action = "build") -> contextlib.AbstractContextManager[Log]: ...


class ImageBuilder:
    """Builds images. It is thread-safe: cells that need the same layer wait for a single build of it."""

    def __init__(self, engine: ContainerEngine, network: Network, cancellation: Cancellation) -> None:
        self._engine = engine
        self._network = network
        self._cancellation = cancellation
        self._created: Once[None] = Once()

    def prepare_image(self, locked: LockedCell, step: Step, *, verify: bool = False) -> Image:
        """Return the cell's image. DLCs and existing images are always verified, and others if `verify` is set."""
        if locked.cell.image:
            return self._extend_existing_image(locked, locked.cell.image, step)
        layers = plan_layers(locked)
        base, identity, substituted = self._resolve_base(locked, layers, step)
        tags = compute_tags(layers, identity)
        self._build_missing_layers(locked.cell, base, layers, tags, step, substituted=bool(substituted))
        info = self._probe(tags[-1]) if verify or locked.cell.spec else None
        return describe_built_image(locked, base, identity, substituted, info)

    def _extend_existing_image(self, requested: LockedCell, reference: str, step: Step) -> Image:
        try:
            self._pull_base(reference, step)
        except RegistryUnreachableError as error:
            message = f"cannot reach the registry for {reference}; load or mirror that image\n{error.detail}"
            raise HostError(error.code, message) from None
        details = self._engine.inspect_image(reference)
        built_for = details.architecture if details else host_architecture()
        if built_for != self._engine.info.architecture:
            raise HostError(
                ReasonCode.WRONG_PROCESSOR, f"{reference} is built for {built_for}; use a host of that architecture"
            )
        before = self._probe(reference)
        locked = describe_existing_image(requested, before)
        layers = plan_extension_layers(locked, before)
        tags = compute_tags(layers, before.content_id)
        self._build_missing_layers(requested.cell, reference, layers, tags, step)
        # A cluster pulls an image without additions by its digest. Every matrix for a cluster names a registry.
        if not tags and requested.cell.settings.registry and self._engine.info.has_local_digests:
            before = dataclasses.replace(before, digests=self._confirm_digests(reference, before.digests))
        return describe_extended_image(requested, before, self._probe(tags[-1] if tags else before.id), tags)

    def _confirm_digests(self, reference: str, digests: list[str]) -> list[str]:
        """Keep the digests that the reference's own repository has. The engine lists one for every local name."""
        repository = re.sub(r"^docker\.io/(library/)?|(:[^:/@]+)?(@.*)?$", "", reference)
        return [digest for digest in digests if digest.startswith(f"{repository}@") and self._may_be_published(digest)]

    def _may_be_published(self, digest: str) -> bool:
        """A registry that cannot be reached from here may still serve the cluster."""
        try:
            self._engine.check_remote_image(digest)
        except RegistryError as error:
            outage = suggest_fix_for_outage(digest, self._engine.info.command, error.detail)
            return bool(outage or UNREACHABLE.search(error.detail))
        return True

    def _resolve_base(
        self, locked: LockedCell, layers: list[Layer], step: Step
    ) -> tuple[str, str, tuple[Deviation, ...]]:
        """Return the base image, the identity from which layer tags are computed, and any substitution made."""
        wanted = choose_base(locked)
        is_user_base = locked.cell.settings.base is not None
        if not is_user_base and self._count_available_layers(locked.cell, layers, compute_tags(layers, wanted), step):
            return wanted, wanted, ()
        try:
            self._pull_base(wanted, step)
        except RegistryUnreachableError:
            if not locked.cell.settings.substitutes:
                raise
            substitute = bootstrap_tag(self._engine)
            return substitute, substitute, (Deviation("base", wanted, BOOTSTRAP_DESCRIPTION),)
        if is_user_base:
            # The user may rebuild it under the same name, and then every layer on it must be rebuilt too.
            details = self._engine.inspect_image(wanted)
            return wanted, details.content_id if details else wanted, ()
        return wanted, wanted, ()

    def _build_missing_layers(
        self, cell: Cell, base: str, layers: list[Layer], tags: list[str], step: Step, *, substituted: bool = False
    ) -> None:
        this_run().uses(base, *tags)
        built = self._count_available_layers(cell, layers, tags, step)
        if built == len(layers):
            return
        self._require_disk_space(layers[built:])
        network = self._network.with_indexes(cell.indexes)
        if substituted and not built:
            self._create_once(base, "Debian base", step, partial(bootstrap_base, self._engine, self._cancellation))
        parent = [base, *tags][built]
        for layer, tag in zip(layers[built:], tags[built:], strict=True):
            build = partial(build_layer, self._engine, layer, parent, tag, network, self._cancellation)
            self._create_once(tag, layer.title, step, build)
            parent = tag

    def _count_available_layers(self, cell: Cell, layers: list[Layer], tags: list[str], step: Step) -> int:
        """Return how many of the layers the engine has, after pulling the highest one that the registry has."""
        repository = cell.settings.registry
        registry = Registry(repository, self._engine, self._cancellation) if repository else None
        # Search from the top, so that a complete image needs only one lookup.
        for count, tag in reversed(list(enumerate(tags, 1))):
            if find_image_id(self._engine, tag):
                return count
            try:
                if registry and registry.contains(tag):
                    self._require_disk_space(layers[:count])
                    self._create_once(tag, registry.remote_name_for(tag), step, partial(registry.pull, tag), "pull")
                    return count
            except CancelledError:
                raise
            except CellError:
                # Build the layers instead. If the registry is at fault, the push will report that.
                registry = None
        return 0

    def _require_disk_space(self, layers: list[Layer]) -> None:
        info = self._engine.info
        if info.is_local:
            require_disk_space(info.storage_directory, [layer.kind for layer in layers], info.disk_factor)

    def _pull_base(self, reference: str, step: Step) -> None:
        work = partial(pull_image, self._engine, reference, self._cancellation)
        self._create_once(reference, f"base {reference}", step, work, "pull")

    def _probe(self, reference: str) -> ImageInfo:
        return probe_image(self._engine, reference, self._cancellation)

    def _create_once(
        self, tag: str, title: str, step: Step, work: Callable[[Log], None], action: Action = "build"
    ) -> None:
        """Create the image `tag` unless it exists."""

        def create() -> None:
            if find_image_id(self._engine, tag):  # A warm run then needs no lock, whose library is slow to import.
                return
            # The lock stops another run on this machine from building the same layer at the same time.
            with cache_lock(tag):
                self._cancellation.check()
                if not find_image_id(self._engine, tag):
                    with step(title, action) as log:
                        with_retries(partial(work, log), self._cancellation, log)

        self._created.get((tag, action), create)
