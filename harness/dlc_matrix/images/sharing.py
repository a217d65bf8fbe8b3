"""Pushes cells' images to their registry."""

import contextlib
from functools import partial

from filelock import FileLock

from dlc_matrix.engines.base import ContainerEngine, find_image_id
from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.images.notes import push_note
from dlc_matrix.images.pushed import Pushed
from dlc_matrix.images.registry import Registry
from dlc_matrix.util.concurrency import Cancellation, Once, with_retries
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import digest


class Sharer:
    """Safe to share between threads: a layer that cells have in common is pushed once."""

    def __init__(self, engine: ContainerEngine, network: Network, cancellation: Cancellation) -> None:
        self._engine = engine
        self._network = network
        self._cancellation = cancellation
        self._pushed: Once[None] = Once()

    def share(self, image: Image, step: Step) -> None:
        """Push what the cell's registry lacks. Every layer gets its tag, so that another cell can build on it."""
        repository = image.locked.cell.settings.registry
        if not repository:
            return
        registry = Registry(repository, self._engine, self._cancellation)

        def push(tag: str) -> None:
            if find_image_id(self._engine, tag) and not registry.has(tag):
                with step(registry.name_of(tag), "push") as log:
                    with_retries(partial(registry.push, tag, log), self._cancellation, log)

        if image.layers and not registry.has(image.tag):
            for tag in image.layers:  # the top one last, since it stands for them all
                self._pushed.get((repository, tag), partial(push, tag))

    def share_notes(self, image: Image) -> None:
        """After `share`. With these, a machine with no engine can find the image."""
        repository = image.locked.cell.settings.registry
        if not repository:
            return
        registry, pushed = Registry(repository, self._engine, self._cancellation), Pushed(image.locked, self._network)

        def push(tag: str) -> None:
            with contextlib.suppress(HostError):  # the engine may reach a registry that this process cannot
                if pushed.note(tag) == image.notes[tag]:
                    return
            with FileLock(cache_directory("locks") / digest(tag)):
                work = partial(push_note, self._engine, registry, tag, image.notes[tag])
                with_retries(work, self._cancellation, lambda text: None)

        for tag in image.notes:
            self._pushed.get((repository, tag), partial(push, tag))
