"""Chooses the base image of a locked cell."""

from dlc_matrix.catalog.base_images import (
    BaseImage,
    BaseNeeds,
    explain_missing_image,
    find_base_image,
    get_plain_image,
)
from dlc_matrix.catalog.tables import truncate_to_minor
from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.bases import describe_base_needs
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reasons import ReasonCode


def get_base_needs(locked: LockedCell) -> BaseNeeds:
    cell, versions = locked.cell, locked.versions
    framework = cell.framework or ""
    version = versions.get(framework) or (cell.packages[framework].minor if framework else None)
    return describe_base_needs(cell, locked.os, version, locked.cuda, has_deepspeed="deepspeed" in versions)


def find_published_base(locked: LockedCell) -> BaseImage | None:
    """Return the public image that suits the cell, or None if there is none or the cell names its own."""
    return None if locked.cell.settings.base or locked.cell.image else find_base_image(get_base_needs(locked))


def choose_base(locked: LockedCell) -> str:
    """Return the image to build the cell on. Raise BuildError if none has what it needs and substitutes are off."""
    if own := locked.cell.settings.base:
        return own
    if found := find_published_base(locked):
        return found.reference
    if locked.cell.settings.substitutes:
        return get_plain_image(locked.os).reference
    raise BuildError(
        ReasonCode.NO_SUCH_BASE,
        f"{explain_missing_image(get_base_needs(locked))}; set `base` to an image of your own, "
        f"or {ALLOW_SUBSTITUTES} to build without CUDA's libraries",
    )


def find_base_deviations(locked: LockedCell) -> tuple[Deviation, ...]:
    """Return a deviation if `choose_base` had to fall back to an image without CUDA."""
    if locked.cell.settings.base or find_published_base(locked):
        return ()
    needs = get_base_needs(locked)
    return (Deviation("base", f"CUDA {needs.cuda} on {needs.os}", get_plain_image(needs.os).reference),)


def describe_base_choice(locked: LockedCell) -> tuple[str, ...]:
    """Return a note if the base has another minor version of CUDA than the cell asks for."""
    needs, base = get_base_needs(locked), find_published_base(locked)
    if not (base and base.cuda and needs.cuda) or truncate_to_minor(base.cuda) == truncate_to_minor(needs.cuda):
        return ()
    return (
        f"the base is {base.reference}, because NVIDIA's images of CUDA {truncate_to_minor(needs.cuda)} "
        f"lack the cuDNN {needs.cudnn} that {locked.cell.framework} needs",
    )
