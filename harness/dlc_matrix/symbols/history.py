"""Turns the findings of single releases into the spans of releases that have a symbol."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from packaging.version import Version

from dlc_matrix.symbols.model import Doubt, Finding, State, Symbol

Readings = Sequence[tuple[Version, Finding]]


@dataclass(frozen=True)
class Span:
    """Consecutive releases with the same answer."""

    first: Version
    last: Version
    state: State  # Never UNLISTED.
    reason: str = ""  # Why it is unknown, or what casts doubt on an absence.

    def __str__(self) -> str:
        return str(self.first) if self.first == self.last else f"{self.first} to {self.last}"


@dataclass(frozen=True)
class History:
    symbol: Symbol
    spans: tuple[Span, ...]  # Oldest first.
    read: int
    total: int
    passed_over: tuple[Version, ...] = ()  # They have no wheel, and their source archives gave no answer.

    @property
    def present(self) -> list[Span]:
        return [span for span in self.spans if span.state is State.PRESENT]

    @property
    def added_in(self) -> Version | None:
        """Where the latest span begins, if the release before it is known to lack the symbol."""
        before = self.get_neighbour(self.present[-1], -1) if self.present else None
        return self.present[-1].first if before and before.state is State.ABSENT else None

    @property
    def removed_in(self) -> Version | None:
        after = self.get_neighbour(self.present[-1], 1) if self.present else None
        return after.first if after and after.state is State.ABSENT else None

    @property
    def unknown(self) -> str | None:
        """Why the latest span, or one of its ends, cannot be told."""
        start = max(self.spans.index(self.present[-1]) - 1, 0) if self.present else 0
        undecided = [span for span in self.spans[start:] if span.state is State.UNKNOWN]
        return f"in {undecided[-1]}, {undecided[-1].reason}" if undecided else None

    def find_span(self, version: Version) -> Span | None:
        return next((span for span in self.spans if span.first <= version <= span.last), None)

    def get_neighbour(self, span: Span, step: int) -> Span | None:
        place = self.spans.index(span) + step
        return self.spans[place] if 0 <= place < len(self.spans) else None


def list_doubted_neighbours(readings: Readings) -> Iterator[Version]:
    """Yield each release that has the symbol and is next to one that merely does not list it."""
    for one, other in itertools.pairwise(readings):
        if {one[1].state, other[1].state} == {State.PRESENT, State.UNLISTED}:
            yield one[0] if one[1].state is State.PRESENT else other[0]


def summarize(
    symbol: Symbol, readings: Readings, made_up: Mapping[Version, Finding], total: int, passed_over: Sequence[Version]
) -> History:
    """`made_up` has the findings for a name that does not exist, in the releases of `list_doubted_neighbours`."""
    runs = [list(run) for _, run in itertools.groupby(readings, key=lambda reading: reading[1].state)]
    is_ever_present = any(finding.state is State.PRESENT for _, finding in readings)
    spans: list[Span] = []
    for place, run in enumerate(runs):
        state = run[0][1].state
        if state is State.UNLISTED:
            edges = [(runs[place - 1][-1], run[0][1])] if place else []
            edges += [(later[0], run[-1][1]) for later in runs[place + 1 : place + 2]]
            votes = [_shows_absence(*neighbour, own, made_up) for neighbour, own in edges]
            # Between two spans, a stub that also lacks the name makes up for the lack of evidence on one side.
            is_gap_in_stubs = all(one.state is State.PRESENT and own.from_stub for (_, one), own in edges)
            is_absent = is_ever_present and (any(votes) if is_gap_in_stubs else all(votes))
            state = State.ABSENT if is_absent else State.UNKNOWN
        span = Span(run[0][0], run[-1][0], state, run[-1][1].reason)
        if spans and spans[-1].state is state:
            span = replace(span, first=spans[-1].first, reason=span.reason or spans[-1].reason)
            spans.pop()
        spans.append(span)
    return History(symbol, tuple(spans), len(readings), total, tuple(passed_over))


def _shows_absence(version: Version, neighbour: Finding, own: Finding, made_up: Mapping[Version, Finding]) -> bool:
    """Decide whether a release that does not list the symbol lacks it, from the release next to it.

    A class with `__getattr__`, or a module that fills `globals()`, could have any name. If the neighbour was just as
    open and still had to define the name, then that code is not where the name comes from. If the code appears just as
    the definition disappears, the name may have moved into it.
    """
    if neighbour.state is not State.PRESENT:
        return neighbour.state is State.ABSENT
    if neighbour.from_stub:
        return own.from_stub
    control = made_up[version]
    # A stub accounts for what is compiled into a module or written to its globals.
    doubts = own.doubts - {Doubt.COMPILED, Doubt.GLOBALS} if own.from_stub and control.from_stub else own.doubts
    return control.state is State.UNLISTED and doubts <= control.doubts
