"""Applies the catalogue's known limits to a resolution.

Limits change how a question is answered and are never part of the question. A lock therefore stays fresh when the
tables grow, and its pins move only with `lock --upgrade`.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from packaging.requirements import Requirement
from packaging.version import Version

from dlc_matrix.catalog.limits import Limit, find_limits
from dlc_matrix.errors import BuildError
from dlc_matrix.locking.model import Pins, ResolveRequest
from dlc_matrix.locking.uv import UnsatisfiableError, is_exact


def get_released_versions(pins: Pins) -> dict[str, str]:
    """Return the versions that the tables can speak for, which leaves out commits, archives and nightly builds."""
    return {pin.name: pin.version.partition("+")[0] for pin in pins if not pin.url and ".dev" not in pin.version}


def find_active_limits(pins: Pins) -> list[Limit]:
    """Return the limits whose two packages are both among the pins."""
    versions = get_released_versions(pins)
    return [limit for limit in find_limits(versions) if limit.limited in versions]


def find_broken_limits(pins: Pins) -> list[Limit]:
    versions = get_released_versions(pins)
    return [limit for limit in find_active_limits(pins) if not limit.allows(versions[limit.limited])]


def resolve_within_limits(
    request: ResolveRequest, resolve: Callable[[ResolveRequest], Pins], trusted: Mapping[str, str]
) -> Pins:
    """Resolve, and then add a constraint for each broken limit until none is left that can be met.

    A limit stays broken if the requirements allow no way around it, or if both packages are at `trusted` versions.
    """
    request, pins = _within_foreseen_limits(request, resolve, trusted)
    handled: set[Limit] = set()
    while pending := [limit for limit in find_broken_limits(pins) if limit not in handled]:
        limit, versions = pending[0], get_released_versions(pins)
        handled.add(limit)
        if not all(trusted.get(name) == versions[name] for name in (limit.package, limit.limited)):
            keep_package = limit.package in request.lowest or trusted.get(limit.package) == versions[limit.package]
            request, pins = _meet(limit, request, pins, resolve, keep_package=keep_package)
    return pins


def _within_foreseen_limits(
    request: ResolveRequest, resolve: Callable[[ResolveRequest], Pins], trusted: Mapping[str, str]
) -> tuple[ResolveRequest, Pins]:
    """The limits of exactly pinned packages are known in advance, and applying them at once saves several rounds."""
    required = [Requirement(text) for text in request.requires]
    pinned = {
        one.name: str(one.specifier)[2:].partition("+")[0] for one in required if is_exact(one) and not one.marker
    }
    # A trusted version that no longer fits is left to the rounds that follow.
    left_alone = {*pinned, *trusted, *(one.name for one in required if one.url)}
    limits = find_limits({name: version for name, version in pinned.items() if ".dev" not in version})
    if foreseen := [limit.requirement for limit in limits if limit.limited not in left_alone]:
        narrowed = dataclasses.replace(request, constraints=(*request.constraints, *foreseen))
        with contextlib.suppress(UnsatisfiableError, BuildError):
            return narrowed, resolve(narrowed)
    return request, resolve(request)


def _meet(
    limit: Limit, request: ResolveRequest, pins: Pins, resolve: Callable[[ResolveRequest], Pins], *, keep_package: bool
) -> tuple[ResolveRequest, Pins]:
    required = [Requirement(text) for text in request.requires]
    pinned = {one.name for one in required if is_exact(one)}

    def with_constraint(name: str, constraint: str) -> tuple[ResolveRequest, Pins] | None:
        narrowed = dataclasses.replace(request, constraints=(*request.constraints, constraint))
        with contextlib.suppress(UnsatisfiableError, BuildError):
            return None if name in pinned else (narrowed, resolve(narrowed))
        return None

    def avoid() -> tuple[ResolveRequest, Pins] | None:
        return with_constraint(limit.package, limit.avoidance)

    # uv sometimes goes far back in one package to keep an unimportant one at its newest. Upgrading is then best.
    if not (keep_package or limit.companion) and (upgraded := avoid()):
        before, after = get_released_versions(pins), get_released_versions(upgraded[1])
        names = {one.name for one in required} & before.keys() & after.keys()
        if all(Version(after[name]) >= Version(before[name]) for name in names):
            return upgraded
    return with_constraint(limit.limited, limit.requirement) or avoid() or (request, pins)
