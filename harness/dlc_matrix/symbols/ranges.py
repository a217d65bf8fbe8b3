"""Finds the releases that have everything that a project uses, and the symbols that set each end."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from dlc_matrix.symbols.history import History
from dlc_matrix.symbols.model import State, Symbol
from dlc_matrix.symbols.usage import Use


@dataclass(frozen=True)
class UsedSymbol:
    history: History
    locations: tuple[str, ...]


@dataclass(frozen=True)
class Range:
    first: Version
    last: Version
    # The neighbouring releases, if there are any, and the symbols that they lack.
    before: Version | None
    after: Version | None
    missing_before: tuple[UsedSymbol, ...]
    missing_after: tuple[UsedSymbol, ...]

    @property
    def specifier(self) -> str:
        return f">={self.first},<{self.after}" if self.after else f">={self.first}"


@dataclass(frozen=True)
class UsageReport:
    used: tuple[UsedSymbol, ...]  # Every symbol that the project cannot do without.
    guarded: tuple[Use, ...]
    ranges: tuple[Range, ...]  # Oldest first.
    # If there is no range: symbols that no single release has together.
    conflict: tuple[UsedSymbol, ...]
    # These two are left out of the ranges.
    not_found: tuple[UsedSymbol, ...]
    undecided: tuple[UsedSymbol, ...]


def list_required(uses: Sequence[Use]) -> list[Symbol]:
    return list(dict.fromkeys(use.symbol for use in uses if not use.is_guarded))


def find_ranges(uses: Sequence[Use], histories: Mapping[Symbol, History], versions: Sequence[Version]) -> UsageReport:
    locations: dict[Symbol, dict[str, None]] = {}
    for use in uses:
        if not use.is_guarded:
            locations.setdefault(use.symbol, {})[use.location] = None
    used = [UsedSymbol(histories[symbol], tuple(places)) for symbol, places in locations.items()]
    guarded = {use.symbol: use for use in reversed(uses) if use.symbol not in locations}
    # A name that no release has is a mistake, or one that the project adds. It would leave no range at all.
    not_found = [one for one in used if all(span.state is State.ABSENT for span in one.history.spans)]
    limiting = [one for one in used if any(span.state is not State.ABSENT for span in one.history.spans)]
    missing = {version: [one for one in limiting if _is(one, version, State.ABSENT)] for version in versions}
    ranges = []
    for is_blocked, run in itertools.groupby(range(len(versions)), key=lambda place: bool(missing[versions[place]])):
        if not is_blocked:
            places = list(run)
            before = versions[places[0] - 1] if places[0] else None
            after = next(iter(versions[places[-1] + 1 :]), None)
            ends = (_drop_members(missing[end]) if end else () for end in (before, after))
            ranges.append(Range(versions[places[0]], versions[places[-1]], before, after, *ends))
    newest = [one for one in versions if ranges and ranges[-1].first <= one <= ranges[-1].last]
    undecided = [one for one in limiting if any(_is(one, version, State.UNKNOWN) for version in newest)]
    return UsageReport(
        tuple(used),
        tuple(sorted(guarded.values(), key=lambda use: str(use.symbol))),
        tuple(ranges),
        () if ranges else _find_conflict(missing),
        _drop_members(not_found),
        _drop_members(undecided),
    )


def _is(used: UsedSymbol, version: Version, state: State) -> bool:
    if span := used.history.find_span(version):
        return span.state is state
    # The release was passed over. To be safe, it counts as lacking the symbol if a neighbour does.
    before = [one for one in used.history.spans if one.last < version][-1:]
    after = [one for one in used.history.spans if one.first > version][:1]
    return state is (State.ABSENT if any(one.state is State.ABSENT for one in before + after) else State.UNKNOWN)


def _drop_members(symbols: Sequence[UsedSymbol]) -> tuple[UsedSymbol, ...]:
    """When a class is missing, its attributes and keywords are not worth listing."""
    paths = {one.history.symbol.path for one in symbols if not one.history.symbol.keyword}

    def has_listed_parent(symbol: Symbol) -> bool:
        parts = symbol.path.split(".")
        return any(".".join(parts[:count]) in paths for count in range(1, len(parts) + bool(symbol.keyword)))

    kept = (one for one in symbols if not has_listed_parent(one.history.symbol))
    return tuple(sorted(kept, key=lambda one: str(one.history.symbol)))


def _find_conflict(missing: Mapping[Version, Sequence[UsedSymbol]]) -> tuple[UsedSymbol, ...]:
    """Choose a few symbols such that every release lacks one of them."""
    chosen: list[UsedSymbol] = []
    left = [_drop_members(symbols) for symbols in missing.values()]
    while left:
        candidates = {one.history.symbol: one for one in min(left, key=len)}
        lacking = [{one.history.symbol for one in symbols} for symbols in left]
        best = max(candidates, key=lambda symbol: sum(symbol in symbols for symbols in lacking))
        chosen.append(candidates[best])
        left = [symbols for symbols, names in zip(left, lacking, strict=True) if best not in names]
    return tuple(sorted(chosen, key=lambda one: one.history.present[-1].last if one.history.present else Version("0")))
