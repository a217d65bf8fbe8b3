"""The two search algorithms behind `bisect`. They run each trial through a callback."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Boundary(Generic[T]):
    last_good: T
    first_bad: T
    untested: tuple[T, ...]  # the steps in between that could not be tested


def find_boundary(steps: Sequence[T], passes: Callable[[T], bool | None], suspect: int | None = None) -> Boundary[T]:
    """Find the first failing step, given that the first step passes and the last one fails.

    `passes` returns None for a step that cannot be tested. `suspect` is the index of a step that is expected to
    be the first failing one, so it and the step before it are tested first.
    """
    good, bad = 0, len(steps) - 1
    expected = () if suspect is None else (suspect - 1, suspect)
    untried = list(range(1, bad))
    while untried := [index for index in untried if good < index < bad]:
        # Untestable steps tend to be adjacent. Taking the middle of the remaining steps moves away from them.
        index = next((place for place in expected if place in untried), untried[len(untried) // 2])
        untried.remove(index)
        verdict = passes(steps[index])
        if verdict is not None:
            good, bad = (index, bad) if verdict else (good, index)
    return Boundary(steps[good], steps[bad], tuple(steps[good + 1 : bad]))


def find_minimal_subset(candidates: Sequence[T], suffices: Callable[[frozenset[T]], bool]) -> list[T]:
    """Return a subset that suffices and from which no member can be removed.

    The caller guarantees that the full set suffices and the empty set does not. The search is fastest when the most
    likely candidates come first.
    """
    needed: list[T] = []
    while candidates and not (needed and suffices(frozenset(needed))):
        too_few, enough = 0, len(candidates)
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            too_few, enough = (
                (too_few, middle) if suffices(frozenset([*needed, *candidates[:middle]])) else (middle, enough)
            )
        needed.append(candidates[enough - 1])
        candidates = candidates[: enough - 1]
    # `suffices` may not be monotonic, so check that each member is really needed.
    while redundant := [member for member in needed if len(needed) > 1 and suffices(frozenset(needed) - {member})][:1]:
        needed.remove(redundant[0])
    return needed[::-1]
