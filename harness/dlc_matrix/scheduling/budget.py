"""Chooses the cells that are likely to reveal the most within a budget of time."""

import heapq
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

from dlc_matrix.util.text import digest

# What each sign adds to a cell's value. Every cell is worth 1, and each run that it has waited adds 1 more.
_FAILURE_VALUE, _CHANGE_VALUE, _NEW_PAIRS_VALUE = 12, 4, 3
# A cell that has waited this many runs is always overdue. The history must keep more runs than this.
_MAX_PATIENCE = 20
_MIN_COST = 0.01


@dataclass(frozen=True)
class Candidate:
    """A cell that could run, with what is known about it."""

    id: str
    cost: float  # its expected seconds, multiplied by its number of GPUs if it has any
    pairs: frozenset[Hashable] = frozenset()  # its pairs of axis values
    failure: float = 0.0  # from 0 to 1: how much a recent failure calls for another run
    changed: bool = False  # whether it has never run with the versions that it has now
    waited: int = 0  # the number of runs since it last ran
    baselines: tuple[str, ...] = ()  # the cells that its drift gates compare it with


def choose_first(
    candidates: Sequence[Candidate], budget: float, covered: Collection[Hashable], salt: str = ""
) -> Candidate:
    """Return the cell that runs whatever it costs, so that repeated runs reach every cell.

    That is the cell that has waited longest, if it has waited for twice the number of runs that would visit them all.
    `salt` must differ from run to run, because it breaks the ties between cells that the history has forgotten.
    """
    rounds = math.ceil(sum(min(candidate.cost, budget) for candidate in candidates) / budget)
    longest = max(candidates, key=lambda candidate: (candidate.waited, digest(salt, candidate.id)))
    if longest.waited >= min(2 * rounds, _MAX_PATIENCE):
        return longest
    affordable = [candidate for candidate in candidates if candidate.cost <= budget]
    seen = set(covered)
    return max(affordable or candidates, key=lambda candidate: _rate(candidate, seen))


def fill_budget(
    candidates: Sequence[Candidate], budget: float, covered: Collection[Hashable], first: Candidate | None = None
) -> list[Candidate]:
    """Return `first` and then the cells that fit, in the order of their value for their cost.

    `covered` holds the pairs that have been tested already. A cell's baselines follow it, as far as they fit.
    """
    by_id = {candidate.id: candidate for candidate in candidates}
    chosen: dict[str, Candidate] = {}
    seen = set(covered)

    def take(candidate: Candidate) -> None:
        nonlocal budget
        chosen[candidate.id] = candidate
        seen.update(candidate.pairs)
        budget -= candidate.cost
        for baseline in candidate.baselines:
            if baseline in by_id and baseline not in chosen and by_id[baseline].cost <= budget:
                take(by_id[baseline])

    if first:
        take(first)
    # A cell's value only falls as other cells cover its pairs, so an old value is an upper bound.
    heap = sorted((-_rate(candidate, seen), index) for index, candidate in enumerate(candidates))
    while heap:
        bound, index = heapq.heappop(heap)
        candidate = candidates[index]
        if candidate.id in chosen or candidate.cost > budget:
            continue
        if (rate := _rate(candidate, seen)) < -bound:
            heapq.heappush(heap, (-rate, index))
        else:
            take(candidate)
    return list(chosen.values())


def _rate(candidate: Candidate, covered: set[Hashable]) -> float:
    new_pairs = len(candidate.pairs - covered) / max(1, len(candidate.pairs))
    value = (
        1
        + candidate.waited
        + _FAILURE_VALUE * candidate.failure
        + _CHANGE_VALUE * candidate.changed
        + _NEW_PAIRS_VALUE * new_pairs
    )
    return value / max(candidate.cost, _MIN_COST)
