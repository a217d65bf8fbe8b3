"""The simplest rule over the cells' traits that is true of every failing cell and of no passing one."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from dlc_matrix.analysis.traits import ABSENT, Traits, is_version, rank
from dlc_matrix.matrix.axes import ENV_PREFIX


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


def rules_for(failing: Sequence[Traits], passing: Sequence[Traits], named: Sequence[str]) -> list[Rule]:
    """All that are simplest, each over other traits: the cells cannot tell these apart. The matrix's own go first."""
    if not (failing and passing):
        return []
    everyone = (1 << len(passing)) - 1

    def separating(names: Sequence[str], most: int) -> list[Rule]:
        # Each term with the passing cells that it rules out, as bits.
        terms = {
            term: bits
            for name in names
            for term in _terms(name, failing, passing)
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


def _terms(name: str, failing: Sequence[Traits], passing: Sequence[Traits]) -> Iterator[Term]:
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
