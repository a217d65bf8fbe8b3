"""Which of a release's files a target can install."""

from collections.abc import Mapping
from functools import cache

from packaging import tags

from dlc_matrix.catalog.tables import numbers
from dlc_matrix.locking.model import SOURCE, Target

_LEGACY = {17: "manylinux2014", 12: "manylinux2010", 5: "manylinux1"}


def usable_files(files: Mapping[str, str], target: Target) -> dict[str, str]:
    """The wheels that fit, or else the source archive."""
    wheels = {label: sha for label, sha in files.items() if label != SOURCE and _fits(label, target)}
    return wheels or {label: sha for label, sha in files.items() if label == SOURCE}


def wheel_label(filename: str) -> str:
    """What follows the name and version: the tags, after any build number."""
    return filename.removesuffix(".whl").split("-", 2)[2]


def uv_platform(target: Target) -> str:
    return f"{target.platform}-manylinux_2_{_glibc_minor(target)}"


def _glibc_minor(target: Target) -> int:
    """The newest glibc that uv has a name for and the target satisfies."""
    minor = numbers(target.glibc)[1]
    return minor if minor >= 31 else 28 if minor >= 28 else 17


@cache
def _fits(label: str, target: Target) -> bool:
    return not _supported(target).isdisjoint(tags.parse_tag("-".join(label.split("-")[-3:])))


@cache
def _supported(target: Target) -> frozenset[tags.Tag]:
    minors = range(_glibc_minor(target), 4, -1)
    names = [
        *(f"manylinux_2_{minor}" for minor in minors),
        *(_LEGACY[m] for m in minors if m in _LEGACY),
        "linux",
    ]
    platforms = [f"{name}_{target.platform}" for name in names]
    python = numbers(target.python)[:2]
    interpreter = f"cp{python[0]}{python[1]}"
    abi = interpreter + ("m" if python < (3, 8) else "")
    return frozenset(
        [*tags.cpython_tags(python, [abi], platforms), *tags.compatible_tags(python, interpreter, platforms)]
    )
