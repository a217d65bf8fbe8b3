"""Publishes cells' images to their registry, and finds published images without a container engine."""

import contextlib
import dataclasses
from functools import partial

from dlc_matrix.engines.base import ContainerEngine, find_image_id
from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import cache_lock
from dlc_matrix.host.network import Network
from dlc_matrix.images.bases import BOOTSTRAP_DESCRIPTION, bootstrap_tag_for
from dlc_matrix.images.builder import Step
from dlc_matrix.images.extension import describe_existing_image, plan_extension_layers
from dlc_matrix.images.image import Image, compute_tags, describe_built_image, describe_extended_image
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import plan_layers
from dlc_matrix.images.registry import (
    ImageMetadata,
    Registry,
    RegistryClient,
    id_metadata_tag,
    info_metadata_tag,
    parse_metadata,
    push_metadata,
    remote_name,
)
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation, Once, with_retries


class ImagePublisher:
    """Pushes images. It is thread-safe, and a layer that several cells share is pushed once."""

    def __init__(self, engine: ContainerEngine, network: Network, cancellation: Cancellation) -> None:
        self._engine = engine
        self._network = network
        self._cancellation = cancellation
        self._pushed: Once[None] = Once()

    def publish(self, image: Image, step: Step) -> None:
        """Push the layers that the cell's registry lacks. Each is tagged, so that other cells can build on it."""
        repository = image.locked.cell.settings.registry
        if not repository:
            return
        registry = Registry(repository, self._engine, self._cancellation)

        def push(tag: str) -> None:
            if find_image_id(self._engine, tag) and not registry.contains(tag):
                with step(registry.remote_name_for(tag), "push") as log:
                    try:
                        with_retries(partial(registry.push, tag, log), self._cancellation, log)
                    except HostError as error:
                        # Another machine pushed the same layer first, and this registry lets no tag be replaced.
                        if "immutable" not in error.message.lower():
                            raise

        if image.layers and not registry.contains(image.tag):
            # The top layer goes last, because its presence is taken to mean that the image is complete.
            for tag in image.layers:
                self._pushed.get((repository, tag), partial(push, tag))

    def publish_metadata(self, image: Image) -> None:
        """Push the metadata that a machine without an engine needs to find the image. Call `publish` first."""
        repository = image.locked.cell.settings.registry
        if not repository:
            return
        registry = Registry(repository, self._engine, self._cancellation)
        finder = PublishedImageFinder(image.locked, self._network)

        def push(tag: str) -> None:
            # The engine may be able to reach a registry that this process cannot.
            with contextlib.suppress(HostError):
                if finder.fetch_metadata(tag) == image.metadata[tag]:
                    return
            with cache_lock(tag):
                work = partial(push_metadata, self._engine, registry, tag, image.metadata[tag])
                with_retries(work, self._cancellation, lambda text: None)

        for tag in image.metadata:
            self._pushed.get((repository, tag), partial(push, tag))


def pull_reference(image: Image) -> str:
    """Return the name by which another machine can pull the image."""
    if image.layers:
        return remote_name(str(image.locked.cell.settings.registry), image.tag, image.locked.target.platform)
    # This is an existing image with nothing added. Use its digest, as its name may mean another image on the node.
    if not image.published:
        fix = "log in, push it with the registry in its name, and with Podman also pull it again"
        raise HostError(ReasonCode.NO_IMAGE, f"{image.base} was found only on this machine's engine; {fix}")
    return f"{image.base.partition('@')[0]}@{image.digest}"


def is_determined_by_lock(locked: LockedCell) -> bool:
    """Return whether the cell's image can be described from the lock alone, without inspecting any image."""
    return not (locked.cell.image or locked.cell.spec or locked.cell.settings.base)


def describe_locked_image(locked: LockedCell) -> Image:
    """Describe the image of a cell for which `is_determined_by_lock` is true."""
    return describe_built_image(locked, choose_base(locked), choose_base(locked), ())


class PublishedImageFinder:
    """Finds a cell's image in its registry, without a container engine."""

    def __init__(self, locked: LockedCell, network: Network) -> None:
        self._locked = locked
        self._registry = str(locked.cell.settings.registry)
        self._client = RegistryClient(self._registry, network.certificates)

    def find_image(self) -> Image:
        """Raise HostError if the image is not in the registry, or if the registry cannot be read."""
        locked, cell = self._locked, self._locked.cell
        if cell.image:
            before = self._fetch_info(cell.image)
            tags = compute_tags(
                plan_extension_layers(describe_existing_image(locked, before), before), before.content_id
            )
            if tags and not self.contains(tags[-1]):
                raise self._make_missing_error()
            return describe_extended_image(locked, before, self._fetch_info(tags[-1]) if tags else before, tags)
        for base, identity, substituted in self._list_possible_bases():
            if self.contains(tag := compute_tags(plan_layers(locked), identity)[-1]):
                return describe_built_image(
                    locked, base, identity, substituted, self._fetch_info(tag) if cell.spec else None
                )
        raise self._make_missing_error()

    def contains(self, tag: str) -> bool:
        return self._client.contains(self._remote_tag(tag))

    def fetch_metadata(self, tag: str) -> ImageMetadata | None:
        return parse_metadata(self._client.fetch_first_layer(self._remote_tag(tag)))

    def _list_possible_bases(self) -> list[tuple[str, str, tuple[Deviation, ...]]]:
        """Return the name, identity and substitutions of each base that a build may have used, preferred first."""
        settings, wanted = self._locked.cell.settings, choose_base(self._locked)
        bases: list[tuple[str, str, tuple[Deviation, ...]]] = []
        if not settings.base:
            bases.append((wanted, wanted, ()))
        elif metadata := self.fetch_metadata(id_metadata_tag(wanted)):
            bases.append((wanted, metadata["id"], ()))
        if settings.substitutes:
            substitute = bootstrap_tag_for(self._locked.target.platform)
            bases.append((substitute, substitute, (Deviation("base", wanted, BOOTSTRAP_DESCRIPTION),)))
        return bases

    def _fetch_info(self, reference: str) -> ImageInfo:
        metadata = self.fetch_metadata(info_metadata_tag(reference))
        if metadata:  # Release 0.1.0 computed the tags from the id.
            metadata.setdefault("content_id", metadata.get("id"))
        if not metadata or metadata.keys() != {field.name for field in dataclasses.fields(ImageInfo)}:
            raise self._make_missing_error()
        return ImageInfo(**metadata)

    def _remote_tag(self, tag: str) -> str:
        return remote_name(self._registry, tag, self._locked.target.platform).rpartition(":")[2]

    def _make_missing_error(self) -> HostError:
        return HostError(
            ReasonCode.NO_IMAGE, f"{self._registry} does not have the cell's image; {format_push_hint(self._locked)}"
        )


def format_push_hint(locked: LockedCell) -> str:
    where = f"on an {locked.target.platform} machine with Docker"
    options = ", and the same --with" if locked.cell.replaced else ""
    return f"run `dlc-matrix build {locked.cell.id}` {where}, with this matrix and its lock{options}"
