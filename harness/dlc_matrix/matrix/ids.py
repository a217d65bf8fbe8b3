"""A cell's id: readable, and safe as an image tag, a file name and an artifact name."""

import re
from collections.abc import Mapping
from functools import cache

from dlc_matrix.catalog.frameworks import CPU
from dlc_matrix.matrix.axes import ENV, ORIGINS, in_order, is_package
from dlc_matrix.matrix.versions import OLDEST, wanted
from dlc_matrix.util.text import digest

LONGEST = 128  # Docker's limit for a tag
_OPERATORS = {">=": "ge", "<=": "le", "==": "eq", "!=": "ne", "~=": "like", ">": "gt", "<": "lt", ",": "-"}


def cell_id(prefix: str | None, axes: Mapping[str, str]) -> str:
    parts = [_part(axis, axes[axis]) for axis in in_order(axes)]
    return _shortened("-".join([prefix, *parts] if prefix else parts) or "default")


def with_suffix(identifier: str, suffix: str) -> str:
    return _shortened(f"{identifier}-{suffix}")


def _shortened(whole: str) -> str:
    return whole if len(whole) <= LONGEST else f"{whole[: LONGEST - 9]}-{digest(whole, length=8)}"


@cache
def _part(axis: str, value: str) -> str:
    if axis in ("os", "platform") or (axis, value) == ("cuda", CPU):
        return value
    if axis in ORIGINS:
        return _origin(axis, value)
    if axis.startswith(ENV):
        # Lower case only, or two ids could be one folder on a disk that ignores case.
        return f"{axis.removeprefix(ENV)}-{_safe(value)}"
    if axis in ("gpu-model", "resolution"):
        return _safe(value.lower().replace(" ", "-"))
    if git := is_package(axis) and wanted(value).git:
        revision = re.sub(r"[^a-z0-9.]+", "_", (git.revision or "head").lower())[:20]
        return f"{axis}-git-{revision}-{digest(value, length=6)}"
    name = "py" if axis == "python" else axis
    if value != OLDEST:
        value = value.replace(OLDEST, f"{OLDEST}-")
    spelled = _safe(re.sub("|".join(_OPERATORS), lambda sign: _OPERATORS[sign[0]], value).replace("*", "x"))
    return f"{name}{spelled}" if spelled[0].isdigit() and not name[-1].isdigit() else f"{name}-{spelled}"


def _origin(axis: str, reference: str) -> str:
    """Without the registry, so that a move to another region or a mirror renames nothing."""
    name, _, sha = reference.partition("@sha256:")
    if axis == "dlc":
        return _safe(name.rpartition("/")[2].replace(":", "-"))
    path = re.sub(r"^(localhost|[^/]*[.:][^/]*)/", "", name)
    return _safe("-".join(filter(None, [axis, *re.split("[/:]", path), sha[:12]])))


def _safe(value: str) -> str:
    """The value itself where it can be; else what is left of it, with a hash to keep it distinct."""
    kept = re.sub(r"[^a-z0-9._-]+", "_", value.lower()).strip("._-")
    return value if kept and kept == value else f"{kept[:24]}_{digest(value, length=6)}"
