"""What a cell runs in, and how that follows from its lock and from what was seen of its base."""

import itertools
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from dlc_matrix.errors import ALLOW_SUBSTITUTES, BuildError
from dlc_matrix.images.bases import BOOTSTRAP_DESCRIPTION
from dlc_matrix.images.extension import describe_existing_image
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.images.registry import ImageMetadata, id_metadata_tag, info_metadata_tag
from dlc_matrix.images.verification import Check, check_built_image, check_extended_image
from dlc_matrix.locking.conda import PREFIX
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Deviation

# The base of an environment that is not in a container.
THIS_MACHINE = "this machine"
# What a substitute base cannot help being or lacking.
_FORCED_BY_BASE = ("os", "nvcc")


@dataclass(frozen=True)
class Image:
    locked: LockedCell
    tag: str
    base: str
    # The layer that holds the framework and, below it, the compiler.
    framework_tag: str
    substitutions: tuple[Deviation, ...] = ()
    checks: tuple[Check, ...] = ()
    python: str = f"{PREFIX}/bin/python"
    digest: str | None = None  # of the existing image that the cell runs in
    layers: tuple[str, ...] = ()  # their tags, from the bottom
    published: bool = False  # whether a registry has that existing image
    notes: Mapping[str, ImageMetadata] = field(default_factory=dict)  # by their tags

    @property
    def on_host(self) -> bool:
        return self.base == THIS_MACHINE

    @property
    def deviations(self) -> tuple[Deviation, ...]:
        differences = [check.deviation for check in self.checks if not check.ok]
        return tuple({deviation.kind: deviation for deviation in (*self.substitutions, *differences)}.values())

    def require_spec(self) -> None:
        if self.deviations and not self.locked.cell.settings.substitutes:
            raise BuildError(
                "off-spec",
                f"the image is not to spec ({'; '.join(map(str, self.deviations))}); "
                f"see `dlc-matrix verify`, or {ALLOW_SUBSTITUTES} to run it as it is",
            )

    def is_forced(self, check: Check) -> bool:
        """Whether a substitute explains this difference."""
        substituted = {deviation.kind for deviation in self.substitutions}
        return check.deviation in self.substitutions or ("base" in substituted and check.kind in _FORCED_BY_BASE)


def compute_tags(layers: list[Layer], base_identity: str) -> list[str]:
    return list(itertools.accumulate(layers, lambda parent, layer: layer.compute_tag(parent), initial=base_identity))[
        1:
    ]


def describe_built_image(
    locked: LockedCell, base: str, identity: str, substituted: tuple[Deviation, ...], facts: ImageInfo | None = None
) -> Image:
    """It is verified if there are `facts` of it."""
    layers = plan_layers(locked)
    tags = compute_tags(layers, identity)
    by_kind = {layer.kind: tag for layer, tag in zip(layers, tags, strict=True)}
    notes = {info_metadata_tag(tags[-1]): asdict(facts)} if facts else {}
    return Image(
        locked,
        tags[-1],
        BOOTSTRAP_DESCRIPTION if substituted else base,
        by_kind.get("framework", by_kind["python"]),
        (*substituted, *locked.deviations),
        tuple(check_built_image(locked, facts) if facts else ()),
        layers=tuple(tags),
        notes=notes | ({id_metadata_tag(base): {"id": identity}} if identity != base else {}),
    )


def describe_extended_image(unseen: LockedCell, before: ImageInfo, after: ImageInfo, tags: list[str]) -> Image:
    """`tags` are of the layers between `before` and `after`."""
    reference, tag = str(unseen.cell.image), tags[-1] if tags else before.id
    locked = describe_existing_image(unseen, after)
    # One image may be known to several registries, each by its own digest.
    digests = sorted(before.digests, key=lambda known: not reference.startswith(known.partition("@")[0]))
    seen = {reference: before, **({tag: after} if tags else {})}
    return Image(
        locked,
        tag,
        reference,
        tag,
        checks=tuple(check_extended_image(locked, before, after)),
        python=before.executable,
        digest=digests[0].partition("@")[2] if digests else before.id,
        layers=tuple(tags),
        published=bool(digests),
        notes={info_metadata_tag(name): asdict(facts) for name, facts in seen.items()},
    )
