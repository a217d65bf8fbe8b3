"""Turns a range with `pick` into the versions that become cells."""

import re

from dlc_matrix.errors import BuildError
from dlc_matrix.locking.bounds import find_bounds, join_specifiers
from dlc_matrix.locking.model import Conflict
from dlc_matrix.locking.resolver import Resolver
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.versions import parse_version_spec, satisfies
from dlc_matrix.projects.model import Declared


def pick_versions(cell: Cell, name: str, declared: Declared, resolver: Resolver, earlier: Declared | None) -> list[str]:
    """The values that `pick` stands for. A series keeps its cell's id when a patch comes out.

    `earlier` is what release 0.1.0 read, if the lock is from that release.
    """
    options = cell.get_options(name)
    bounds = find_bounds(declared, name, None).specifier
    allowed = join_specifiers([options.within, bounds])

    def ask() -> str | Conflict:
        index = None if options.index == "pytorch" else options.index or dict(declared.sources).get(name)
        found = resolver.listing(name, cell, index).versions(allowed, as_of=cell.as_of)
        texts = [str(v) if options.pick == "all" else f"{v.major}.{v.minor}" for v in found]
        return " ".join(dict.fromkeys(texts)) or Conflict((name + allowed,), "")

    def allows(text: str, specifier: str) -> bool:
        if options.pick == "all":
            return satisfies(text, specifier)
        # The versions in the specifier are tried too, since a patch number may be large.
        named = re.findall(rf"(?<![\d.]){re.escape(text)}\.(\d+)", specifier)
        patches = {*range(2), *(int(patch) + step for patch in named for step in (0, 1))}
        return any(satisfies(f"{text}.{patch}", specifier) for patch in patches)

    question = f"{options.pick} of {name} {options.within}"
    if options.index:
        question += f", from {options.index}"
    if cell.as_of:
        question += f", as of {cell.as_of}"
    # A list that was locked without the bounds is kept, and only filtered.
    bounded = f"{question}, within {bounds}"
    if bounds and (resolver.stored_choice(bounded) or not isinstance(resolver.stored_choice(question), str)):
        question = bounded
    elif earlier:
        bounds = find_bounds(earlier, name, None).specifier
    answer = resolver.choice(
        question, cell, ask, lambda stored: all(allows(text, options.within) for text in stored.split())
    )
    texts = [] if isinstance(answer, Conflict) else answer.split()
    values = [
        parse_version_spec(f"=={text}").text if options.pick == "all" else text
        for text in texts
        if allows(text, bounds)
    ]
    if not values:
        raise BuildError("conflict", f"{name} has no release in {allowed} ({cell.places[name]}); check both")
    return values
