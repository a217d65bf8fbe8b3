"""Applies the catalog's known limits to a resolution.

Limits affect the result of a request, but they are not part of the request that the lock stores. A lock therefore stays
fresh when the catalog gains a limit, and its pins change only with `lock --upgrade`.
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
    """Return the versions that the catalog applies to. Commits, archives and nightly builds are left out."""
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
    request, pins = _resolve_with_initial_limits(request, resolve, trusted)
    handled: set[Limit] = set()
    while pending := [limit for limit in find_broken_limits(pins) if limit not in handled]:
        limit, versions = pending[0], get_released_versions(pins)
        handled.add(limit)
        if not all(trusted.get(name) == versions[name] for name in (limit.package, limit.limited)):
            keep_package = limit.package in request.lowest or trusted.get(limit.package) == versions[limit.package]
            request, pins = _satisfy_limit(limit, request, pins, resolve, keep_package=keep_package)
    return pins


def _resolve_with_initial_limits(
    request: ResolveRequest, resolve: Callable[[ResolveRequest], Pins], trusted: Mapping[str, str]
) -> tuple[ResolveRequest, Pins]:
    """Apply the limits of exactly pinned packages at once. They are known in advance, so this saves several rounds."""
    required = [Requirement(text) for text in request.requires]
    pinned = {
        requirement.name: str(requirement.specifier)[2:].partition("+")[0]
        for requirement in required
        if is_exact(requirement) and not requirement.marker
    }
    # If a trusted version breaks a limit, the later rounds deal with it.
    exempt = {*pinned, *trusted, *(requirement.name for requirement in required if requirement.url)}
    limits = find_limits({name: version for name, version in pinned.items() if ".dev" not in version})
    if constraints := [limit.requirement for limit in limits if limit.limited not in exempt]:
        narrowed = dataclasses.replace(request, constraints=(*request.constraints, *constraints))
        with contextlib.suppress(UnsatisfiableError, BuildError):
            return narrowed, resolve(narrowed)
    return request, resolve(request)


def _satisfy_limit(
    limit: Limit, request: ResolveRequest, pins: Pins, resolve: Callable[[ResolveRequest], Pins], *, keep_package: bool
) -> tuple[ResolveRequest, Pins]:
    """Constrain one of the limit's two packages and resolve again. If neither works, return the inputs unchanged."""
    required = [Requirement(text) for text in request.requires]
    pinned = {requirement.name for requirement in required if is_exact(requirement)}

    def try_constraint(name: str, constraint: str) -> tuple[ResolveRequest, Pins] | None:
        narrowed = dataclasses.replace(request, constraints=(*request.constraints, constraint))
        with contextlib.suppress(UnsatisfiableError, BuildError):
            return None if name in pinned else (narrowed, resolve(narrowed))
        return None

    def avoid_limit() -> tuple[ResolveRequest, Pins] | None:
        return try_constraint(limit.package, limit.avoidance)

    # uv sometimes picks a very old release of one package to keep a minor dependency at its newest. In that case, the
    # best fix is to upgrade the old package.
    if not (keep_package or limit.companion) and (upgraded := avoid_limit()):
        before, after = get_released_versions(pins), get_released_versions(upgraded[1])
        names = {requirement.name for requirement in required} & before.keys() & after.keys()
        if all(Version(after[name]) >= Version(before[name]) for name in names):
            return upgraded
    return try_constraint(limit.limited, limit.requirement) or avoid_limit() or (request, pins)
