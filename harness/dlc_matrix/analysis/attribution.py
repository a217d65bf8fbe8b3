"""The simplest rule over the cells' traits that is true of every failing cell and of no passing one."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dlc_matrix.analysis.traits import ABSENT, Traits, is_version, rank
from dlc_matrix.catalog.frameworks import FRAMEWORKS
from dlc_matrix.catalog.modules import list_modules
from dlc_matrix.matrix.axes import ENV_PREFIX, is_package
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import explain_drop
from dlc_matrix.util.text import first_line, join_names, pluralize


@dataclass(frozen=True)
class Term:
    name: str
    sign: Literal["==", "!=", ">=", "<="]
    value: str

    def holds(self, traits: Traits) -> bool:
        found = traits[self.name]
        if self.sign in ("==", "!="):
            return (found == self.value) == (self.sign == "==")
        mine, limit = rank(self.name, found), rank(self.name, self.value)
        return mine is not None and limit is not None and (mine >= limit if self.sign == ">=" else mine <= limit)

    def __str__(self) -> str:
        name = self.name.removeprefix(ENV_PREFIX)
        if self.value == ABSENT and is_version(self.name):
            return f"{name} is {'not ' * (self.sign == '==')}installed"
        ends = ("more", "fewer") if self.name == "gpus" else ("later", "earlier")
        more = {">=": f" or {ends[0]}", "<=": f" or {ends[1]}"}.get(self.sign, "")
        return f"{name} is {'not ' * (self.sign == '!=')}{self.value}{more}"


Rule = tuple[Term, ...]


def holds(rule: Rule, traits: Traits) -> bool:
    return all(term.holds(traits) for term in rule)


def find_rules(failing: Sequence[Traits], passing: Sequence[Traits], named: Sequence[str]) -> list[Rule]:
    """All that are simplest, each over other traits: the cells cannot tell these apart. The matrix's own go first."""
    if not (failing and passing):
        return []
    everyone = (1 << len(passing)) - 1

    def separating(names: Sequence[str], most: int) -> list[Rule]:
        # Each term with the passing cells that it rules out, as bits.
        terms = {
            term: bits
            for name in names
            for term in _list_terms(name, failing, passing)
            if (bits := sum(1 << n for n, traits in enumerate(passing) if not term.holds(traits)))
        }
        rules: list[Rule] = [(term,) for term, bits in terms.items() if bits == everyone]
        if not rules and most > 1:
            rules = [(a, b) for a, b in itertools.combinations(terms, 2) if terms[a] | terms[b] == everyone]
        first: dict[frozenset[str], Rule] = {}
        for rule in sorted(rules, key=lambda rule: len({term.name for term in rule})):
            first.setdefault(frozenset(term.name for term in rule), rule)
        return list(first.values())

    # Among a hundred packages some pair fits by chance, so those get one term.
    return separating(named, 2) or separating([name for name in failing[0] if name not in named], 1)


def _list_terms(name: str, failing: Sequence[Traits], passing: Sequence[Traits]) -> Iterator[Term]:
    """The tightest that are true of every failing cell, from the one that claims least."""
    if any(traits[name] is None for traits in (*failing, *passing)):
        return
    values = sorted({str(traits[name]) for traits in failing})
    if len(values) == 1:
        yield Term(name, "==", values[0])
        return
    if is_version(name) and ABSENT not in values:
        yield Term(name, "!=", ABSENT)
    ranked = [(place, value) for value in values if (place := rank(name, value)) is not None]
    if len(ranked) == len(values):
        yield Term(name, ">=", min(ranked)[1])
        yield Term(name, "<=", max(ranked)[1])
    if len(spared := {str(traits[name]) for traits in passing}.difference(values)) == 1:
        yield Term(name, "!=", spared.pop())


_MAX_ALTERNATIVES = 3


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


def find_suspects(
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
    rules = find_rules(red, green, named)
    if not rules:
        why = (
            "some have the same versions, so look at their settings, or for chance"
            if any(one in green and None not in one.values() for one in red)
            else "no value, threshold or pair of them separates those from the rest"
        )
        return Suspects(f"in {pluralize(len(red), 'cell')} and not in {len(green)}: {why}", why_not=why)
    rule, *rivals = sorted(rules, key=lambda rule: mentioned.isdisjoint(term.name for term in rule))
    untried = {cell: found for cell, found in traits.items() if cell not in failing and cell not in passing}
    doubt = _describe_alternatives(rule, rivals, red, green, untried) if rivals else ""
    gap = _find_gap(rule, dict(zip(failing, red, strict=True)), green)
    return Suspects(f"exactly when {_describe_rule(rule)}", rule, tuple(rivals), doubt, gap)


def find_mentioned_packages(message: str, names: Sequence[str]) -> frozenset[str]:
    """Return the packages among these whose modules the first line of an error names."""
    words = set(re.findall(r"(?<![\w.])\w+", first_line(message)))
    return frozenset(name for name in names if is_package(name) and words.intersection(list_modules(name)))


def _describe_rule(rule: Rule) -> str:
    if len(rule) > 1 and rule[0].name == rule[1].name and (rule[0].sign, rule[1].sign) == (">=", "<="):
        return f"{rule[0].name} is from {rule[0].value} to {rule[1].value}"
    return " and ".join(map(str, rule))


def _describe_alternatives(
    rule: Rule, rivals: list[Rule], red: list[Traits], green: list[Traits], untried: dict[str, Traits]
) -> str:
    shown = [f'"{_describe_rule(rival)}"' for rival in rivals[:_MAX_ALTERNATIVES]]
    more = [f"{len(rivals) - _MAX_ALTERNATIVES} more"] * (len(rivals) > _MAX_ALTERNATIVES)
    deciders = [
        found
        for rival in rivals[:_MAX_ALTERNATIVES]
        if (found := _find_deciding_cell(rule, rival, red, green, untried))
    ]
    way_out = (
        f"{join_names(dict.fromkeys(deciders))} would decide"
        if deciders
        else "no published build has one without the other"
    )
    return f"These cells cannot tell that from {join_names([*shown, *more])}; {way_out}."


def _find_deciding_cell(
    rule: Rule, rival: Rule, red: list[Traits], green: list[Traits], untried: dict[str, Traits]
) -> str | None:
    """A cell of which just one of the two is true: one that the matrix has, or else one that could exist."""
    names = list(dict.fromkeys(term.name for term in (*rule, *rival)))
    for cell, traits in untried.items():
        if all(traits[name] for name in names) and holds(rule, traits) != holds(rival, traits):
            return f"a result from {cell}"
    for name, start, other in itertools.product(reversed(names), red[:8], green[:8]):
        mixed = {**start, name: other[name]}
        if holds(rule, mixed) != holds(rival, mixed) and _could_exist(mixed):
            return "a cell with " + " and ".join(_describe_value(one, mixed[one]) for one in names)
    return None


def _describe_value(name: str, value: str | None) -> str:
    return f"no {name}" if value == ABSENT else f"{name.removeprefix(ENV_PREFIX)} {value}"


def _could_exist(traits: Traits) -> bool:
    names = (*FRAMEWORKS, "cuda", "python", "transformers")
    axes = {name: str(traits[name]) for name in names if rank(name, traits.get(name))}
    axes |= {name: ".".join(axes[name].split(".")[:2]) for name in ("python", "cuda") if name in axes}
    return explain_drop(Cell("", axes)) is None


def _find_gap(rule: Rule, red: dict[str, Traits], green: list[Traits]) -> Gap | None:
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
