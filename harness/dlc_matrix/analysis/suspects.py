"""What the cells show of one failure, in words, and what would show more."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dlc_matrix.analysis.attribution import Rule, holds, rules_for
from dlc_matrix.analysis.traits import ABSENT, Traits, rank
from dlc_matrix.catalog.frameworks import FRAMEWORKS
from dlc_matrix.catalog.modules import list_modules
from dlc_matrix.matrix.axes import ENV_PREFIX, is_package
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import explain_drop
from dlc_matrix.util.text import first_line, join_names, pluralize

_MOST_RIVALS = 3


@dataclass(frozen=True)
class Gap:
    """Between two releases of a package, where a bisection would look."""

    cell: str
    package: str
    good: str
    bad: str


@dataclass(frozen=True)
class Suspects:
    when: str  # completes "It fails …"
    rule: Rule = ()
    rivals: tuple[Rule, ...] = ()
    doubt: str = ""  # about the rivals, with the cell that would decide
    gap: Gap | None = None
    why_not: str = ""  # there is no rule, though some cells pass


def suspects_of(
    failing: Sequence[str],
    passing: Sequence[str],
    traits: Mapping[str, Traits],
    named: Sequence[str],
    mentioned: frozenset[str],
) -> Suspects:
    """Of the rules that the cells cannot tell apart, one about a package that the error `mentioned` comes first."""
    red, green = [traits[cell] for cell in failing], [traits[cell] for cell in passing]
    if not green:
        return Suspects(f"in {'the only cell' if len(red) == 1 else f'all {len(red)} cells'} with a result for it")
    rules = rules_for(red, green, named)
    if not rules:
        why = (
            "some have the same versions, so look at their settings, or for chance"
            if any(one in green and None not in one.values() for one in red)
            else "no value, threshold or pair of them separates those from the rest"
        )
        return Suspects(f"in {pluralize(len(red), 'cell')} and not in {len(green)}: {why}", why_not=why)
    rule, *rivals = sorted(rules, key=lambda rule: mentioned.isdisjoint(term.name for term in rule))
    untried = {cell: found for cell, found in traits.items() if cell not in failing and cell not in passing}
    doubt = _doubt(rule, rivals, red, green, untried) if rivals else ""
    gap = _gap(rule, dict(zip(failing, red, strict=True)), green)
    return Suspects(f"exactly when {_said(rule)}", rule, tuple(rivals), doubt, gap)


def find_mentioned_packages(message: str, names: Sequence[str]) -> frozenset[str]:
    """Return the packages among these whose modules the first line of an error names."""
    words = set(re.findall(r"(?<![\w.])\w+", first_line(message)))
    return frozenset(name for name in names if is_package(name) and words.intersection(list_modules(name)))


def _said(rule: Rule) -> str:
    if len(rule) > 1 and rule[0].name == rule[1].name and (rule[0].sign, rule[1].sign) == (">=", "<="):
        return f"{rule[0].name} is from {rule[0].value} to {rule[1].value}"
    return " and ".join(map(str, rule))


def _doubt(rule: Rule, rivals: list[Rule], red: list[Traits], green: list[Traits], untried: dict[str, Traits]) -> str:
    shown = [f'"{_said(rival)}"' for rival in rivals[:_MOST_RIVALS]]
    more = [f"{len(rivals) - _MOST_RIVALS} more"] * (len(rivals) > _MOST_RIVALS)
    deciders = [found for rival in rivals[:_MOST_RIVALS] if (found := _decider(rule, rival, red, green, untried))]
    way_out = (
        f"{join_names(dict.fromkeys(deciders))} would decide"
        if deciders
        else "no published build has one without the other"
    )
    return f"These cells cannot tell that from {join_names([*shown, *more])}; {way_out}."


def _decider(rule: Rule, rival: Rule, red: list[Traits], green: list[Traits], untried: dict[str, Traits]) -> str | None:
    """A cell of which just one of the two is true: one that the matrix has, or else one that could exist."""
    names = list(dict.fromkeys(term.name for term in (*rule, *rival)))
    for cell, traits in untried.items():
        if all(traits[name] for name in names) and holds(rule, traits) != holds(rival, traits):
            return f"a result from {cell}"
    for name, start, other in itertools.product(reversed(names), red[:8], green[:8]):
        mixed = {**start, name: other[name]}
        if holds(rule, mixed) != holds(rival, mixed) and _could_exist(mixed):
            return "a cell with " + " and ".join(_value(one, mixed[one]) for one in names)
    return None


def _value(name: str, value: str | None) -> str:
    return f"no {name}" if value == ABSENT else f"{name.removeprefix(ENV_PREFIX)} {value}"


def _could_exist(traits: Traits) -> bool:
    names = (*FRAMEWORKS, "cuda", "python", "transformers")
    axes = {name: str(traits[name]) for name in names if rank(name, traits.get(name))}
    axes |= {name: ".".join(axes[name].split(".")[:2]) for name in ("python", "cuda") if name in axes}
    return explain_drop(Cell("", axes)) is None


def _gap(rule: Rule, red: dict[str, Traits], green: list[Traits]) -> Gap | None:
    """From the newest release that passes, with all else of the rule true, to the oldest that fails."""
    for term in reversed(rule):
        limit = rank(term.name, term.value)
        if is_package(term.name) and term.sign in ("==", ">=") and limit is not None:
            others = tuple(other for other in rule if other is not term)
            older = [
                (place, str(traits[term.name]))
                for traits in green
                if holds(others, traits) and (place := rank(term.name, traits[term.name])) and place < limit
            ]
            if older:
                cell = next(cell for cell, traits in red.items() if traits[term.name] == term.value)
                return Gap(cell, term.name, max(older)[1], term.value)
    return None
