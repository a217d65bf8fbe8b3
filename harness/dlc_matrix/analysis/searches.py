"""The two searches of a bisection. They know nothing of packages, and ask for each trial."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Boundary(Generic[T]):
    last_good: T
    first_bad: T
    untested: tuple[T, ...]  # between the two


def find_boundary(steps: Sequence[T], passes: Callable[[T], bool | None]) -> Boundary[T]:
    """The first step is known to pass and the last to fail. `passes` is None for one that cannot be tried."""
    good, bad = 0, len(steps) - 1
    untried = list(range(1, bad))
    while untried := [place for place in untried if good < place < bad]:
        # Steps that cannot be tried come in runs, so the middle of the rest is further from one each time.
        place = untried.pop(len(untried) // 2)
        verdict = passes(steps[place])
        if verdict is not None:
            good, bad = (place, bad) if verdict else (good, place)
    return Boundary(steps[good], steps[bad], tuple(steps[good + 1 : bad]))


def find_minimal_subset(candidates: Sequence[T], suffices: Callable[[frozenset[T]], bool]) -> list[T]:
    """A set that suffices, and no longer does without any one member. All are known to suffice, and none not to.

    It is quickest when the likeliest candidates come first.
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
    # More is not always better, so each member is shown to be needed.
    while spare := [one for one in needed if len(needed) > 1 and suffices(frozenset(needed) - {one})][:1]:
        needed.remove(spare[0])
    return needed[::-1]
