"""What tells cells apart: the versions that really ran, and the rest of their axes."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cache

from packaging.version import InvalidVersion, Version

from dlc_matrix.catalog.frameworks import DEFAULT_OS
from dlc_matrix.matrix.axes import ENV_PREFIX, IMAGE_AXES, is_package, sort_axes
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.versions import NONE, parse_version_spec
from dlc_matrix.results.model import CellResult

# By name. None is a value that is not known, as for "latest" in a cell that was never locked.
Traits = dict[str, str | None]
ABSENT = NONE
_VERSIONS = ("python", "cuda")
# These stand for other traits, which say more.
_INDIRECT = (*IMAGE_AXES, "resolution")
_DEFAULTS = {"os": DEFAULT_OS, "resolution": "highest"}


def collect_traits(results: Sequence[CellResult]) -> tuple[dict[str, Traits], list[str]]:
    """Each cell's, and the names that the matrix is about. The rest are packages that came along."""
    axes = sort_axes({axis for result in results for axis in result.axes} | {*_VERSIONS, "gpus"})
    named = [axis for axis in axes if axis not in _INDIRECT]
    others = sorted({name for result in results for name in (*result.versions, *result.pins)} - set(named))
    names = [*named, *others, *(axis for axis in axes if axis in _INDIRECT)]
    return {result.id: {name: _get_value(result, name) for name in names} for result in results}, named


def make_comparable(traits: Mapping[str, Traits], compared: Sequence[CellResult]) -> dict[str, Traits]:
    """Return the traits in terms that hold for all of the compared cells, so that no shared value looks different.

    Where one of them never had its packages installed, all are compared by what they asked for.
    """
    found = {**traits, **{result.id: dict(traits[result.id]) for result in compared}}
    installed = all(result.versions for result in compared)
    for name in traits[compared[0].id]:
        values = [traits[result.id][name] for result in compared] if installed else _list_requested(compared, name)
        if len(set(values)) > 1:
            values = _unify_spellings(name, values)
        for result, value in zip(compared, values, strict=True):
            found[result.id][name] = value
    return found


def _list_requested(results: Sequence[CellResult], name: str) -> list[str | None]:
    typed = [result.axes.get(name) for result in results]
    if name in (*_VERSIONS, "gpus"):
        return [value or _get_value(result, name) for value, result in zip(typed, results, strict=True)]
    if not is_package(name):
        return [value or _describe_default(name) for value in typed]
    locked = [_get_locked(result, name) for result in results]
    return typed if None in locked else locked


def _get_locked(result: CellResult, name: str) -> str | None:
    """What is installed includes more than what is locked, such as the project itself."""
    if result.pins:
        return result.pins.get(name, ABSENT).partition("+")[0]
    return _get_version(result, name)


def _unify_spellings(name: str, values: list[str | None]) -> list[str | None]:
    """Make Python 3.11 and 3.11.7 one value, and so too 1.0 and 1.0.0, or a default and the same value when typed."""
    if not is_version(name):
        return [
            _describe_default(name) if value == _DEFAULTS.get(name) and _describe_default(name) in values else value
            for value in values
        ]

    def spelled(value: str) -> str:
        place = rank(name, value)
        same = [
            other
            for other in set(values)
            if other
            and ((place and rank(name, other) == place) or (name in _VERSIONS and value.startswith(f"{other}.")))
        ]
        return min(same, key=len, default=value)

    spellings = {value: spelled(value) for value in set(values) if value}
    return [spellings[value] if value else None for value in values]


def is_version(name: str) -> bool:
    return name in _VERSIONS or is_package(name)


@cache
def rank(name: str, value: str | None) -> Version | None:
    """Where the value stands among others, if they have an order."""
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
        # A build's label says no more than `cuda` does. Two commits may well have one version.
        return commit if "@" in commit else known[name].partition("+")[0]
    typed = result.axes.get(name)
    if name in _VERSIONS:
        return typed if typed or not result.versions else ABSENT  # the lock's packages say nothing of these
    if known:
        return ABSENT
    with contextlib.suppress(InvalidValueError):
        return exact.partition("+")[0] if typed and (exact := parse_version_spec(typed).exact) else None
    return None
