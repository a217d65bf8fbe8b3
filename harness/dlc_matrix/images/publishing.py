"""Publishes cells' images to their registry, and finds published images without a container engine."""

import contextlib
import dataclasses
from functools import partial

from filelock import FileLock

from dlc_matrix.engines.base import ContainerEngine, find_image_id
from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network
from dlc_matrix.images.bases import BOOTSTRAP_DESCRIPTION, bootstrap_tag_for
from dlc_matrix.images.builder import Step
from dlc_matrix.images.extension import describe_existing_image, plan_extension_layers
from dlc_matrix.images.image import Image, compute_tags, describe_built_image, describe_extended_image
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import choose_base, plan_layers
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
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.util.concurrency import Cancellation, Once, with_retries
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import digest


class ImagePublisher:
    """Safe to share between threads: a layer that cells have in common is pushed once."""

    def __init__(self, engine: ContainerEngine, network: Network, cancellation: Cancellation) -> None:
        self._engine = engine
        self._network = network
        self._cancellation = cancellation
        self._pushed: Once[None] = Once()

    def publish(self, image: Image, step: Step) -> None:
        """Push what the cell's registry lacks. Every layer gets its tag, so that another cell can build on it."""
        repository = image.locked.cell.settings.registry
        if not repository:
            return
        registry = Registry(repository, self._engine, self._cancellation)

        def push(tag: str) -> None:
            if find_image_id(self._engine, tag) and not registry.has(tag):
                with step(registry.remote_name_for(tag), "push") as log:
                    with_retries(partial(registry.push, tag, log), self._cancellation, log)

        if image.layers and not registry.has(image.tag):
            for tag in image.layers:  # the top one last, since it stands for them all
                self._pushed.get((repository, tag), partial(push, tag))

    def publish_metadata(self, image: Image) -> None:
        """After `share`. With these, a machine with no engine can find the image."""
        repository = image.locked.cell.settings.registry
        if not repository:
            return
        registry, pushed = (
            Registry(repository, self._engine, self._cancellation),
            PublishedImageFinder(image.locked, self._network),
        )

        def push(tag: str) -> None:
            with contextlib.suppress(HostError):  # the engine may reach a registry that this process cannot
                if pushed.note(tag) == image.notes[tag]:
                    return
            with FileLock(cache_directory("locks") / digest(tag)):
                work = partial(push_metadata, self._engine, registry, tag, image.notes[tag])
                with_retries(work, self._cancellation, lambda text: None)

        for tag in image.notes:
            self._pushed.get((repository, tag), partial(push, tag))


def pull_reference(image: Image) -> str:
    if image.layers:
        return remote_name(str(image.locked.cell.settings.registry), image.tag, image.locked.target.platform)
    # An existing image, to which nothing was added. A name alone may mean another image to the node.
    if not image.published:
        raise HostError("no-image", f"only this engine has {image.base}; push it, and name it with its registry")
    return f"{image.base.partition('@')[0]}@{image.digest}"


def is_determined_by_lock(locked: LockedCell) -> bool:
    """Whether the lock alone says what the image is."""
    return not (locked.cell.image or locked.cell.spec or locked.cell.settings.base)


def describe_locked_image(locked: LockedCell) -> Image:
    return describe_built_image(locked, choose_base(locked), choose_base(locked), ())


class PublishedImageFinder:
    def __init__(self, locked: LockedCell, network: Network) -> None:
        self._locked = locked
        self._registry = str(locked.cell.settings.registry)
        self._api = RegistryClient(self._registry, network.certificates)

    def image(self) -> Image:
        """Raises HostError if it is not there, or the registry cannot be read."""
        locked, cell = self._locked, self._locked.cell
        if cell.image:
            before = self._facts(cell.image)
            tags = compute_tags(plan_extension_layers(describe_existing_image(locked, before), before), before.id)
            if tags and not self.has(tags[-1]):
                raise self._absent()
            return describe_extended_image(locked, before, self._facts(tags[-1]) if tags else before, tags)
        for base, identity, substituted in self._bases():
            if self.has(tag := compute_tags(plan_layers(locked), identity)[-1]):
                return describe_built_image(
                    locked, base, identity, substituted, self._facts(tag) if cell.spec else None
                )
        raise self._absent()

    def has(self, tag: str) -> bool:
        return self._api.has(self._remote(tag))

    def note(self, tag: str) -> ImageMetadata | None:
        return parse_metadata(self._api.first_layer(self._remote(tag)))

    def _bases(self) -> list[tuple[str, str, tuple[Deviation, ...]]]:
        """What a build may have stood on, the best first."""
        settings, wanted = self._locked.cell.settings, choose_base(self._locked)
        note = self.note(id_metadata_tag(wanted)) if settings.base else {"id": wanted}
        substitute = bootstrap_tag_for(self._locked.target.platform)
        return [
            *([(wanted, note["id"], ())] if note else []),
            *[(substitute, substitute, (Deviation("base", wanted, BOOTSTRAP_DESCRIPTION),))] * settings.substitutes,
        ]

    def _facts(self, reference: str) -> ImageInfo:
        note = self.note(info_metadata_tag(reference))
        if not note or note.keys() != {field.name for field in dataclasses.fields(ImageInfo)}:
            raise self._absent()
        return ImageInfo(**note)

    def _remote(self, tag: str) -> str:
        return remote_name(self._registry, tag, self._locked.target.platform).rpartition(":")[2]

    def _absent(self) -> HostError:
        return HostError(
            "no-image", f"{self._registry} does not have the cell's image; {format_push_hint(self._locked)}"
        )


def format_push_hint(locked: LockedCell) -> str:
    where = f"on an {locked.target.platform} machine with Docker"
    also = ", and the same --with" if locked.cell.replaced else ""
    return f"run `dlc-matrix build {locked.cell.id}` {where}, with this matrix and its lock{also}"
