"""Collects the traits that distinguish cells: their installed versions and the values of their other axes."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cache

from packaging.version import InvalidVersion, Version

from dlc_matrix.catalog.frameworks import DEFAULT_OS
from dlc_matrix.matrix.axes import ENV_PREFIX, IMAGE_AXES, is_package, sort_axes
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.versions import NONE, parse_version_spec
from dlc_matrix.results.model import CellResult

# Maps a trait's name to its value. None means unknown, as for "latest" in a cell that was never locked.
Traits = dict[str, str | None]
ABSENT = NONE
_PLATFORM_VERSIONS = ("python", "cuda")
# These axes determine other traits, which are more specific.
_INDIRECT_AXES = (*IMAGE_AXES, "resolution")
_DEFAULTS = {"os": DEFAULT_OS, "resolution": "highest"}


def collect_traits(results: Sequence[CellResult]) -> tuple[dict[str, Traits], list[str]]:
    """Return the traits of each cell, and the names of the primary traits.

    The primary traits are the axes of the matrix. The others are mostly packages that were installed as dependencies.
    """
    axes = sort_axes({axis for result in results for axis in result.axes} | {*_PLATFORM_VERSIONS, "gpus"})
    primary = [axis for axis in axes if axis not in _INDIRECT_AXES]
    others = sorted({name for result in results for name in (*result.versions, *result.pins)} - set(primary))
    names = [*primary, *others, *(axis for axis in axes if axis in _INDIRECT_AXES)]
    return {result.id: {name: _get_value(result, name) for name in names} for result in results}, primary


def make_comparable(traits: Mapping[str, Traits], compared: Sequence[CellResult]) -> dict[str, Traits]:
    """Return the traits in a form in which a value that the compared cells share never looks different.

    If one of the cells never had its packages installed, all of them are compared by the versions that they requested.
    """
    comparable = {**traits, **{result.id: dict(traits[result.id]) for result in compared}}
    installed = all(result.versions for result in compared)
    for name in traits[compared[0].id]:
        values = [traits[result.id][name] for result in compared] if installed else _list_requested(compared, name)
        if len(set(values)) > 1:
            values = _unify_spellings(name, values)
        for result, value in zip(compared, values, strict=True):
            comparable[result.id][name] = value
    return comparable


def _list_requested(results: Sequence[CellResult], name: str) -> list[str | None]:
    requested = [result.axes.get(name) for result in results]
    if name in (*_PLATFORM_VERSIONS, "gpus"):
        return [value or _get_value(result, name) for value, result in zip(requested, results, strict=True)]
    if not is_package(name):
        return [value or _describe_default(name) for value in requested]
    locked = [_get_locked(result, name) for result in results]
    return requested if None in locked else locked


def _get_locked(result: CellResult, name: str) -> str | None:
    """Return the locked version. The installed packages include some that are not locked, such as the project."""
    if result.pins:
        return result.pins.get(name, ABSENT).partition("+")[0]
    return _get_version(result, name)


def _unify_spellings(name: str, values: list[str | None]) -> list[str | None]:
    """Give equivalent values one spelling: Python 3.11 and 3.11.7, 1.0 and 1.0.0, or a default and its value."""
    if not is_version(name):
        return [
            _describe_default(name) if value == _DEFAULTS.get(name) and _describe_default(name) in values else value
            for value in values
        ]

    def shortest_spelling(value: str) -> str:
        version = parse_ordered_value(name, value)
        same = [
            other
            for other in set(values)
            if other
            and (
                (version and parse_ordered_value(name, other) == version)
                or (name in _PLATFORM_VERSIONS and value.startswith(f"{other}."))
            )
        ]
        return min(same, key=len, default=value)

    spellings = {value: shortest_spelling(value) for value in set(values) if value}
    return [spellings[value] if value else None for value in values]


def is_version(name: str) -> bool:
    return name in _PLATFORM_VERSIONS or is_package(name)


@cache
def parse_ordered_value(name: str, value: str | None) -> Version | None:
    """Return the value as a sortable version, or None if the trait's values have no order."""
    with contextlib.suppress(InvalidVersion):
        return Version(value) if value and (is_version(name) or name == "gpus") else None
    return None


def _get_value(result: CellResult, name: str) -> str | None:
    if is_version(name):
        return _get_version(result, name)
    if name == "gpus":
        return str(len(result.gpus)) if result.cases else None
    if name in ("os", "toolkit-cuda") and any(deviation.kind in ("base", "runtime") for deviation in result.deviations):
        return "a substitute"
    return result.axes.get(name, _describe_default(name))


def _describe_default(name: str) -> str:
    return "unset" if name.startswith(ENV_PREFIX) else "the default"


def _get_version(result: CellResult, name: str) -> str | None:
    known = result.versions or result.pins
    if name in known:
        commit = result.pins.get(name, "")
        # A local label such as +cu126 only repeats `cuda`. A commit is kept, because two commits can share a version.
        return commit if "@" in commit else known[name].partition("+")[0]
    requested = result.axes.get(name)
    if name in _PLATFORM_VERSIONS:
        # Python and CUDA are not among the locked packages, so only the installed versions can show their absence.
        return requested if requested or not result.versions else ABSENT
    if known:
        return ABSENT
    with contextlib.suppress(InvalidValueError):
        return exact.partition("+")[0] if requested and (exact := parse_version_spec(requested).exact) else None
    return None
