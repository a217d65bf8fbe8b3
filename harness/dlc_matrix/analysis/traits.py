"""What tells cells apart: the versions that really ran, and the rest of their axes."""

import contextlib
from collections.abc import Sequence
from functools import cache

from packaging.version import InvalidVersion, Version

from dlc_matrix.matrix.axes import ENV, ORIGINS, in_order, is_package
from dlc_matrix.matrix.document import Invalid
from dlc_matrix.matrix.versions import NONE, wanted
from dlc_matrix.results.model import CellResult

# By name. None is a value that is not known, as for "latest" in a cell that was never locked.
Traits = dict[str, str | None]
ABSENT = NONE
_VERSIONS = ("python", "cuda")
# These stand for other traits, which say more.
_INDIRECT = (*ORIGINS, "resolution")


def traits_of(results: Sequence[CellResult]) -> tuple[dict[str, Traits], list[str]]:
    """Each cell's, and the names that the matrix is about. The rest are packages that came along."""
    axes = in_order({axis for result in results for axis in result.axes} | {*_VERSIONS, "gpus"})
    named = [axis for axis in axes if axis not in _INDIRECT]
    others = sorted({name for result in results for name in (*result.versions, *result.pins)} - set(named))
    names = [*named, *others, *(axis for axis in axes if axis in _INDIRECT)]
    return {result.id: {name: _value(result, name) for name in names} for result in results}, named


def is_version(name: str) -> bool:
    return name in _VERSIONS or is_package(name)


@cache
def rank(name: str, value: str | None) -> Version | None:
    """Where the value stands among others, if they have an order."""
    with contextlib.suppress(InvalidVersion):
        return Version(value) if value and (is_version(name) or name == "gpus") else None
    return None


def _value(result: CellResult, name: str) -> str | None:
    if is_version(name):
        return _version(result, name)
    if name == "gpus":
        return str(len(result.gpus)) if result.cases else None
    if name in ("os", "toolkit-cuda") and any(deviation.kind in ("base", "runtime") for deviation in result.deviations):
        return "a substitute"
    return result.axes.get(name, "unset" if name.startswith(ENV) else "the default")


def _version(result: CellResult, name: str) -> str | None:
    known = result.versions or result.pins
    if name in known:
        commit = result.pins.get(name, "")
        # A build's label says no more than `cuda` does. Two commits may well have one version.
        return commit if "@" in commit else known[name].partition("+")[0]
    typed = result.axes.get(name)
    if name in _VERSIONS:
        return typed if typed or not known else ABSENT
    if known:
        return ABSENT
    with contextlib.suppress(Invalid):
        return wanted(typed).exact if typed else None
    return None
