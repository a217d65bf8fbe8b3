"""Describes the environment that a cell runs in, from its lock and from what was found inside the image."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace

from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError
from dlc_matrix.images.bases import BOOTSTRAP_DESCRIPTION
from dlc_matrix.images.extension import describe_existing_image
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.images.registry import ImageMetadata, id_metadata_tag, info_metadata_tag
from dlc_matrix.images.verification import Check, check_built_image, check_extended_image
from dlc_matrix.locking.bases import describe_base_choice, find_base_deviations
from dlc_matrix.locking.conda import PREFIX
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reasons import ReasonCode

# The value of `Image.base` for an environment that is not in a container.
THIS_MACHINE = "this machine"
# The checks that are bound to fail on a substitute base.
_FORCED_BY_BASE = ("os", "nvcc")


@dataclass(frozen=True)
class Image:
    """A container image or, if `on_host` is true, a Python environment on this machine."""

    locked: LockedCell
    tag: str
    base: str
    # The tag of the layer that has the framework, and the compiler below it.
    framework_tag: str
    substitutions: tuple[Deviation, ...] = ()
    checks: tuple[Check, ...] = ()
    python: str = f"{PREFIX}/bin/python"
    digest: str | None = None  # of the existing image that the cell runs in
    layers: tuple[str, ...] = ()  # the tags of the layers, lowest first
    published: bool = False  # whether a registry has that existing image
    metadata: Mapping[str, ImageMetadata] = field(default_factory=dict)  # to publish, by tag

    @property
    def on_host(self) -> bool:
        return self.base == THIS_MACHINE

    @property
    def deviations(self) -> tuple[Deviation, ...]:
        differences = [check.deviation for check in self.checks if not check.ok]
        return tuple({deviation.kind: deviation for deviation in (*self.substitutions, *differences)}.values())

    def require_spec(self) -> None:
        """Raise BuildError if the image deviates from what the cell asks for and substitutes are not allowed."""
        if self.deviations and not self.locked.cell.settings.substitutes:
            raise BuildError(
                ReasonCode.OFF_SPEC,
                f"the image does not match its specification ({'; '.join(map(str, self.deviations))}); "
                f"run `dlc-matrix verify` for details, or {ALLOW_SUBSTITUTES} to use it anyway",
            )

    def is_forced(self, check: Check) -> bool:
        """Return whether a substitution explains why this check failed."""
        substituted = {deviation.kind for deviation in self.substitutions}
        return check.deviation in self.substitutions or ("base" in substituted and check.kind in _FORCED_BY_BASE)


def compute_tags(layers: list[Layer], base_identity: str) -> list[str]:
    """Return the tag of each layer, lowest first."""
    tags = []
    parent = base_identity
    for layer in layers:
        parent = layer.compute_tag(parent)
        tags.append(parent)
    return tags


def describe_built_image(
    locked: LockedCell, base: str, identity: str, substituted: tuple[Deviation, ...], info: ImageInfo | None = None
) -> Image:
    """Describe an image that was built from the lock. It is verified if `info` is given."""
    layers = plan_layers(locked)
    tags = compute_tags(layers, identity)
    by_kind = {layer.kind: tag for layer, tag in zip(layers, tags, strict=True)}
    metadata = {}
    if info:
        metadata[info_metadata_tag(tags[-1])] = asdict(info)
    if identity != base:
        metadata[id_metadata_tag(base)] = {"id": identity}
    return Image(
        locked=replace(locked, notes=(*locked.notes, *(() if substituted else describe_base_choice(locked)))),
        tag=tags[-1],
        base=BOOTSTRAP_DESCRIPTION if substituted else base,
        framework_tag=by_kind.get("framework", by_kind["python"]),
        substitutions=(*(substituted or find_base_deviations(locked)), *locked.deviations),
        checks=tuple(check_built_image(locked, info) if info else ()),
        layers=tuple(tags),
        metadata=metadata,
    )


def describe_extended_image(requested: LockedCell, before: ImageInfo, after: ImageInfo, tags: list[str]) -> Image:
    """Describe an existing image. `tags` are the layers that were added between `before` and `after`."""
    reference = str(requested.cell.image)
    tag = tags[-1] if tags else before.id
    locked = describe_existing_image(requested, after)
    # An image has one digest for each registry that has it. Prefer the registry that the cell names.
    digests = sorted(before.digests, key=lambda known: not reference.startswith(known.partition("@")[0]))
    probed = {reference: before}
    if tags:
        probed[tag] = after
    return Image(
        locked=locked,
        tag=tag,
        base=reference,
        framework_tag=tag,
        checks=tuple(check_extended_image(locked, before, after)),
        python=before.executable,
        digest=digests[0].partition("@")[2] if digests else before.id,
        layers=tuple(tags),
        published=bool(digests),
        metadata={info_metadata_tag(name): asdict(info) for name, info in probed.items()},
    )
