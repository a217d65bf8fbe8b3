"""Expands a range with `pick` into the versions that become cells."""

import re

from dlc_matrix.errors import BuildError
from dlc_matrix.locking.bounds import find_bounds, join_specifiers
from dlc_matrix.locking.model import Conflict
from dlc_matrix.locking.resolver import Resolver
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.versions import parse_version_spec, satisfies
from dlc_matrix.projects.model import DeclaredDependencies
from dlc_matrix.reasons import ReasonCode


def pick_versions(
    cell: Cell, name: str, declared: DeclaredDependencies, resolver: Resolver, earlier: DeclaredDependencies | None
) -> list[str]:
    """Return the axis values that a package's `pick` expands to.

    "minors" gives values such as "4.40", so that a new patch release does not change a cell's id. If the lock is from
    release 0.1.0, `earlier` is the project as that release read it.
    """
    options = cell.get_options(name)
    bounds = find_bounds(declared, name, None).specifier
    allowed = join_specifiers([options.within, bounds])

    def list_versions() -> str | Conflict:
        index = None if options.index == "pytorch" else options.index or dict(declared.sources).get(name)
        found = resolver.get_listing(name, cell, index).versions(allowed, as_of=cell.as_of)
        texts = [str(version) if options.pick == "all" else f"{version.major}.{version.minor}" for version in found]
        return " ".join(dict.fromkeys(texts)) or Conflict((name + allowed,), "")

    def allows(text: str, specifier: str) -> bool:
        if options.pick == "all":
            return satisfies(text, specifier)
        # A series matches if any patch does. Try patches 0 and 1, and those around each one that the specifier names.
        named = re.findall(rf"(?<![\d.]){re.escape(text)}\.(\d+)", specifier)
        patches = {*range(2), *(int(patch) + step for patch in named for step in (0, 1))}
        return any(satisfies(f"{text}.{patch}", specifier) for patch in patches)

    # The wording of these keys is part of the lock's format.
    lock_key = f"{options.pick} of {name} {options.within}"
    if options.index:
        lock_key += f", from {options.index}"
    if cell.as_of:
        lock_key += f", as of {cell.as_of}"
    # If the lock has a list that was made without the project's bounds, keep that list and filter it below.
    bounded_key = f"{lock_key}, within {bounds}"
    if bounds and (resolver.peek_choice(bounded_key) or not isinstance(resolver.peek_choice(lock_key), str)):
        lock_key = bounded_key
    elif earlier:
        bounds = find_bounds(earlier, name, None).specifier
    choice = resolver.get_choice(
        lock_key, cell, list_versions, lambda stored: all(allows(text, options.within) for text in stored.split())
    )
    texts = [] if isinstance(choice, Conflict) else choice.split()
    values = [
        parse_version_spec(f"=={text}").text if options.pick == "all" else text
        for text in texts
        if allows(text, bounds)
    ]
    if not values:
        raise BuildError(
            ReasonCode.CONFLICT, f"{name} has no release in {allowed} ({cell.places[name]}); check its name and range"
        )
    return values
