"""Finds the simplest rule over the cells' traits that is true for every failing cell and for no passing cell."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from dlc_matrix.analysis.traits import ABSENT, Traits, is_version, parse_ordered_value
from dlc_matrix.catalog.frameworks import FRAMEWORKS, find_release
from dlc_matrix.catalog.modules import list_modules
from dlc_matrix.matrix.axes import ENV_PREFIX, is_package
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import explain_drop
from dlc_matrix.results.model import Diagnosis
from dlc_matrix.util.text import abbreviate_names, first_line, pluralize

_MAX_ALTERNATIVES = 3


@dataclass(frozen=True)
class Term:
    """A condition on one trait, such as `torch >= 2.4`. The field names are keys of results.json."""

    name: str
    sign: Literal["==", "!=", ">=", "<="]
    value: str

    def holds(self, traits: Traits) -> bool:
        found = traits[self.name]
        if self.sign in ("==", "!="):
            return (found == self.value) == (self.sign == "==")
        actual, limit = parse_ordered_value(self.name, found), parse_ordered_value(self.name, self.value)
        return actual is not None and limit is not None and (actual >= limit if self.sign == ">=" else actual <= limit)

    def __str__(self) -> str:
        name = self.name.removeprefix(ENV_PREFIX)
        if self.value == ABSENT and is_version(self.name):
            return f"{name} is not installed" if self.sign == "==" else f"{name} is installed"
        if self.sign == "!=":
            return f"{name} is not {self.value}"
        above, below = ("more", "fewer") if self.name == "gpus" else ("later", "earlier")
        suffix = {">=": f" or {above}", "<=": f" or {below}"}.get(self.sign, "")
        return f"{name} is {self.value}{suffix}"


Rule = tuple[Term, ...]


def holds(rule: Rule, traits: Traits) -> bool:
    return all(term.holds(traits) for term in rule)


def find_rules(failing: Sequence[Traits], passing: Sequence[Traits], primary: Sequence[str]) -> list[Rule]:
    """Return the simplest rules that separate the failing cells from the passing ones, one for each set of traits.

    The results support all of the returned rules equally. Other traits are tried only if no rule over the `primary`
    traits fits.
    """
    if not (failing and passing):
        return []
    all_passing = (1 << len(passing)) - 1

    def find_separating(names: Sequence[str], max_terms: int) -> list[Rule]:
        # Map each term to a bit mask of the passing cells that it excludes.
        terms = {
            term: bits
            for name in names
            for term in _list_terms(name, failing, passing)
            if (bits := sum(1 << n for n, traits in enumerate(passing) if not term.holds(traits)))
        }
        rules: list[Rule] = [(term,) for term, bits in terms.items() if bits == all_passing]
        if not rules and max_terms > 1:
            rules = [(a, b) for a, b in itertools.combinations(terms, 2) if terms[a] | terms[b] == all_passing]
        rule_by_traits: dict[frozenset[str], Rule] = {}
        for rule in sorted(rules, key=lambda rule: len({term.name for term in rule})):
            rule_by_traits.setdefault(frozenset(term.name for term in rule), rule)
        return list(rule_by_traits.values())

    # Among a hundred dependencies, some pair would fit by chance, so a rule over them may have only one term.
    return find_separating(primary, 2) or find_separating([name for name in failing[0] if name not in primary], 1)


def _list_terms(name: str, failing: Sequence[Traits], passing: Sequence[Traits]) -> Iterator[Term]:
    """Yield the tightest terms that are true for every failing cell, starting with the weakest claim."""
    if any(traits[name] is None for traits in (*failing, *passing)):
        return
    values = sorted({str(traits[name]) for traits in failing})
    if len(values) == 1:
        yield Term(name, "==", values[0])
        return
    if is_version(name) and ABSENT not in values:
        yield Term(name, "!=", ABSENT)
    ranked = [(version, value) for value in values if (version := parse_ordered_value(name, value)) is not None]
    if len(ranked) == len(values):
        yield Term(name, ">=", min(ranked)[1])
        yield Term(name, "<=", max(ranked)[1])
    if len(passing_only := {str(traits[name]) for traits in passing}.difference(values)) == 1:
        yield Term(name, "!=", passing_only.pop())


@dataclass(frozen=True)
class BisectRange:
    """The two releases of a package between which `bisect` should search."""

    cell: str
    package: str
    good: str
    bad: str


@dataclass(frozen=True)
class Attribution:
    """The conditions under which a failure occurs."""

    when: str  # completes the sentence "It fails …"
    rule: Rule = ()
    alternatives: tuple[Rule, ...] = ()  # other rules that fit the results equally well
    caveat: str = ""  # a sentence that names the alternatives, and a cell that would decide between them
    bisect_range: BisectRange | None = None
    no_rule_reason: str = ""  # set if some cells pass but no rule fits


def attribute_failure(
    failing: Sequence[str],
    passing: Sequence[str],
    traits: Mapping[str, Traits],
    primary: Sequence[str],
    suspects: Sequence[str],
) -> Attribution:
    """Find the rule that explains which cells fail. If several fit, prefer one about the first of `suspects`."""
    failing_traits, passing_traits = [traits[cell] for cell in failing], [traits[cell] for cell in passing]
    if not passing_traits:
        cells = {1: "the only cell", 2: "both cells"}.get(len(failing), f"all {len(failing)} cells")
        return Attribution(f"in {cells} with a result for it")
    rules = find_rules(failing_traits, passing_traits, primary)
    if not rules:
        reason = (
            "some passing and failing cells have the same versions, so check their settings or look for flakiness"
            if any(failed in passing_traits and None not in failed.values() for failed in failing_traits)
            else "no value, threshold or pair of them separates the failing cells from the passing ones"
        )
        return Attribution(
            f"in {pluralize(len(failing_traits), 'cell')} and not in {len(passing_traits)}: {reason}",
            no_rule_reason=reason,
        )
    rule, *alternatives = sorted(rules, key=lambda rule: [all(t.name != name for t in rule) for name in suspects])
    untried = {cell: found for cell, found in traits.items() if cell not in failing and cell not in passing}
    caveat = _describe_alternatives(rule, alternatives, failing_traits, passing_traits, untried) if alternatives else ""
    bisect_range = _find_bisect_range(rule, dict(zip(failing, failing_traits, strict=True)), passing_traits)
    return Attribution(f"exactly when {_describe_rule(rule)}", rule, tuple(alternatives), caveat, bisect_range)


def list_suspects(message: str, diagnosis: Diagnosis | None, names: Sequence[str]) -> tuple[str, ...]:
    """Return those of the packages `names` that an error points to, the most likely first.

    These are the one that lacks a name, those that the message's first line names, and the others in the diagnosis.
    """
    words = set(re.findall(r"(?<![\w.])\w+", first_line(message)))
    mentioned = (name for name in names if is_package(name) and words.intersection(list_modules(name)))
    suspects = (get_lacking_package(diagnosis), *mentioned, *(diagnosis.packages if diagnosis else ()))
    return tuple(dict.fromkeys(name for name in suspects if name and name in names))


def get_lacking_package(diagnosis: Diagnosis | None) -> str | None:
    return diagnosis.missing.package if diagnosis and diagnosis.missing else None


def _describe_rule(rule: Rule) -> str:
    if len(rule) > 1 and rule[0].name == rule[1].name and (rule[0].sign, rule[1].sign) == (">=", "<="):
        return f"{rule[0].name} is from {rule[0].value} to {rule[1].value}"
    return " and ".join(map(str, rule))


def _describe_alternatives(
    rule: Rule,
    alternatives: list[Rule],
    failing_traits: list[Traits],
    passing_traits: list[Traits],
    untried: dict[str, Traits],
) -> str:
    shown = abbreviate_names((f'"{_describe_rule(alternative)}"' for alternative in alternatives), _MAX_ALTERNATIVES)
    deciding_cells = [
        found
        for alternative in alternatives[:_MAX_ALTERNATIVES]
        if (found := _find_deciding_cell(rule, alternative, failing_traits, passing_traits, untried))
    ]
    advice = (
        f"{', and '.join(dict.fromkeys(deciding_cells))} would decide"
        if deciding_cells
        else "no known build has one without the other"
    )
    return f"The results also fit {shown}; {advice}."


def _find_deciding_cell(
    rule: Rule,
    alternative: Rule,
    failing_traits: list[Traits],
    passing_traits: list[Traits],
    untried: dict[str, Traits],
) -> str | None:
    """Describe a cell for which only one of the two rules is true. Prefer a cell that the matrix already has."""
    names = list(dict.fromkeys(term.name for term in (*rule, *alternative)))
    for cell, traits in untried.items():
        if all(traits[name] for name in names) and holds(rule, traits) != holds(alternative, traits):
            return f"a result from {cell}"
    for name, start, other in itertools.product(reversed(names), failing_traits[:8], passing_traits[:8]):
        mixed = {**start, name: other[name]}
        if holds(rule, mixed) != holds(alternative, mixed) and _could_exist(mixed, (start, other)):
            return "a cell with " + " and ".join(_describe_value(trait, mixed[trait]) for trait in names)
    return None


def _describe_value(name: str, value: str | None) -> str:
    return f"no {name}" if value == ABSENT else f"{name.removeprefix(ENV_PREFIX)} {value}"


def _could_exist(traits: Traits, existing: Sequence[Traits]) -> bool:
    names = (*FRAMEWORKS, "cuda", "python", "transformers")
    axes = {name: str(traits[name]) for name in names if parse_ordered_value(name, traits.get(name))}
    axes |= {name: ".".join(axes[name].split(".")[:2]) for name in ("python", "cuda") if name in axes}
    for framework in axes.keys() & FRAMEWORKS if "cuda" in axes else ():
        # `explain_drop` accepts any CUDA version for a release whose builds the tables do not list.
        is_new_pair = all((cell[framework], cell["cuda"]) != (traits[framework], traits["cuda"]) for cell in existing)
        release = find_release(framework, axes[framework])
        if is_new_pair and not (release and release.cudas):
            return False
    return explain_drop(Cell("", axes)) is None


def _find_bisect_range(
    rule: Rule, failing_traits: dict[str, Traits], passing_traits: list[Traits]
) -> BisectRange | None:
    """Return the range from the newest passing release to the oldest failing one, where the other terms are true."""
    for term in reversed(rule):
        limit = parse_ordered_value(term.name, term.value)
        if is_package(term.name) and term.sign in ("==", ">=") and limit is not None:
            others = tuple(other for other in rule if other is not term)
            older = [
                (version, str(traits[term.name]))
                for traits in passing_traits
                if holds(others, traits)
                and (version := parse_ordered_value(term.name, traits[term.name]))
                and version < limit
            ]
            if older:
                cell = next(cell for cell, traits in failing_traits.items() if traits[term.name] == term.value)
                return BisectRange(cell, term.name, max(older)[1], term.value)
    return None
