"""A cell's image as its registry has it, worked out with no engine."""

import dataclasses

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network
from dlc_matrix.images import adoption, notes
from dlc_matrix.images.bootstrap import DESCRIPTION, tag_for
from dlc_matrix.images.image import Image, adopted_image, built_image, tags_of
from dlc_matrix.images.inspection import Facts
from dlc_matrix.images.layers import layers_of, wanted_base
from dlc_matrix.images.registry import remote_name
from dlc_matrix.images.registry_api import RegistryApi
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Deviation


def name_to_pull(image: Image) -> str:
    if image.layers:
        return remote_name(str(image.locked.cell.settings.registry), image.tag, image.locked.target.platform)
    # An existing image, to which nothing was added. A name alone may mean another image to the node.
    if not image.published:
        raise HostError("no-image", f"only this engine has {image.base}; push it, and name it with its registry")
    return f"{image.base.partition('@')[0]}@{image.digest}"


def is_plain(locked: LockedCell) -> bool:
    """Whether the lock alone says what the image is."""
    return not (locked.cell.image or locked.cell.spec or locked.cell.settings.base)


def plain_image(locked: LockedCell) -> Image:
    return built_image(locked, wanted_base(locked), wanted_base(locked), ())


class Pushed:
    def __init__(self, locked: LockedCell, network: Network) -> None:
        self._locked = locked
        self._registry = str(locked.cell.settings.registry)
        self._api = RegistryApi(self._registry, network.certificates)

    def image(self) -> Image:
        """Raises HostError if it is not there, or the registry cannot be read."""
        locked, cell = self._locked, self._locked.cell
        if cell.image:
            before = self._facts(cell.image)
            tags = tags_of(adoption.additions(adoption.adopted(locked, before), before), before.id)
            if tags and not self.has(tags[-1]):
                raise self._absent()
            return adopted_image(locked, before, self._facts(tags[-1]) if tags else before, tags)
        for base, identity, substituted in self._bases():
            if self.has(tag := tags_of(layers_of(locked), identity)[-1]):
                return built_image(locked, base, identity, substituted, self._facts(tag) if cell.spec else None)
        raise self._absent()

    def has(self, tag: str) -> bool:
        return self._api.has(self._remote(tag))

    def note(self, tag: str) -> notes.Note | None:
        return notes.read_note(self._api.first_layer(self._remote(tag)))

    def _bases(self) -> list[tuple[str, str, tuple[Deviation, ...]]]:
        """What a build may have stood on, the best first."""
        settings, wanted = self._locked.cell.settings, wanted_base(self._locked)
        note = self.note(notes.tag_for_id(wanted)) if settings.base else {"id": wanted}
        substitute = tag_for(self._locked.target.platform)
        return [
            *([(wanted, note["id"], ())] if note else []),
            *[(substitute, substitute, (Deviation("base", wanted, DESCRIPTION),))] * settings.substitutes,
        ]

    def _facts(self, reference: str) -> Facts:
        note = self.note(notes.tag_for_facts(reference))
        if not note or note.keys() != {field.name for field in dataclasses.fields(Facts)}:
            raise self._absent()
        return Facts(**note)

    def _remote(self, tag: str) -> str:
        return remote_name(self._registry, tag, self._locked.target.platform).rpartition(":")[2]

    def _absent(self) -> HostError:
        return HostError("no-image", f"{self._registry} does not have the cell's image; {how_to_push(self._locked)}")


def how_to_push(locked: LockedCell) -> str:
    where = f"on an {locked.target.platform} machine with Docker"
    also = ", and the same --with" if locked.cell.replaced else ""
    return f"run `dlc-matrix build {locked.cell.id}` {where}, with this matrix and its lock{also}"
