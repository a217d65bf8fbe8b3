"""Makes sure that a cell's image exists, building only the layers that the engine lacks."""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from filelock import FileLock

from dlc_matrix.host.engine import Engine
from dlc_matrix.host.network import Network
from dlc_matrix.images import bootstrap
from dlc_matrix.images.bases import NoRegistry, pull
from dlc_matrix.images.buildkit import build_layer
from dlc_matrix.images.layers import Layer, layers_of, wanted_base
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.files import cache_folder
from dlc_matrix.support.once import Once
from dlc_matrix.support.text import digest

Log = Callable[[str], None]


class Step(Protocol):
    """Shows one piece of work for as long as the context is open, and takes its output."""

    def __call__(self, title: str) -> contextlib.AbstractContextManager[Log]: ...


@dataclass(frozen=True)
class Image:
    tag: str
    base: str
    # The layer that holds the framework and, below it, the compiler.
    framework_tag: str
    deviations: tuple[Deviation, ...]


class Builder:
    """Safe to share between threads: cells that need the same layer wait for one build of it."""

    def __init__(self, engine: Engine, network: Network, cancellation: Cancellation) -> None:
        self._engine = engine
        self._network = network
        self._cancellation = cancellation
        self._made: Once[None] = Once()

    def image_for(self, locked: LockedCell, step: Step) -> Image:
        layers = layers_of(locked)
        base, identity, deviations = self._base(locked, layers, step)
        tags = _tags(layers, identity)
        network = self._network.with_indexes(locked.cell.settings.indexes)
        # From the top down, so that a finished image costs one question.
        built = next((n for n in range(len(tags), 0, -1) if self._engine.image_id(tags[n - 1])), 0)
        if not built and deviations:
            self._make(base, "Debian base", step, partial(bootstrap.bootstrap, self._engine, self._cancellation))
        for layer, parent, tag in list(zip(layers, [base, *tags], tags, strict=False))[built:]:
            self._make(tag, layer.title, step, partial(build_layer, layer, parent, tag, network, self._cancellation))
        by_kind = {layer.kind: tag for layer, tag in zip(layers, tags, strict=True)}
        name = bootstrap.DESCRIPTION if deviations else base
        return Image(tags[-1], name, by_kind.get("framework", by_kind["python"]), deviations)

    def _base(self, locked: LockedCell, layers: list[Layer], step: Step) -> tuple[str, str, tuple[Deviation, ...]]:
        """The image to build on, what identifies it, and how it differs from the one wanted."""
        wanted = wanted_base(locked)
        own = locked.cell.settings.base is not None
        if not own and self._engine.image_id(_tags(layers, wanted)[-1]):
            return wanted, wanted, ()
        try:
            self._make(wanted, f"base {wanted}", step, partial(pull, self._engine, wanted, self._cancellation))
        except NoRegistry:
            if not locked.cell.settings.substitutes:
                raise
            substitute = bootstrap.bootstrap_tag(self._engine)
            return substitute, substitute, (Deviation("base", wanted, bootstrap.DESCRIPTION),)
        # A user's own image may be rebuilt under the same name, and then so must everything on it.
        return wanted, (self._engine.image_id(wanted) or wanted) if own else wanted, ()

    def _make(self, tag: str, title: str, step: Step, work: Callable[[Log], None]) -> None:
        def make() -> None:
            # The file lock keeps another run on this machine from building the same gigabytes at once.
            with FileLock(cache_folder("locks") / digest(tag)):
                self._cancellation.check()
                if not self._engine.image_id(tag):
                    with step(title) as log:
                        work(log)

        self._made.get(tag, make)


def _tags(layers: list[Layer], base_identity: str) -> list[str]:
    return list(itertools.accumulate(layers, lambda parent, layer: layer.tag_on(parent), initial=base_identity))[1:]
