"""Finds the newest or oldest release of a package that can be installed with the rest of a cell."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import Version

from dlc_matrix.errors import BuildError
from dlc_matrix.locking.limits import find_broken_limits
from dlc_matrix.locking.model import Pins
from dlc_matrix.locking.uv import UnsatisfiableError


@dataclass(frozen=True)
class Fit:
    version: str
    # The requirements that ruled out the first choice.
    obstacles: tuple[str, ...] = ()


@dataclass(frozen=True)
class Search:
    name: str
    oldest: bool
    # Resolves the whole cell, with this specifier on the package.
    resolve: Callable[[str], Pins]
    # Lists the releases that the matrix and the project allow, oldest first.
    releases: Callable[[], Sequence[Version]]
    # The other requirements of the cell.
    others: Sequence[str]

    def closest_to(self, first_choice: str) -> Fit:
        """If no release fits, the first choice stays, so that locking the cell reports the conflict."""
        found, explanation = self._try(f"=={first_choice}")
        if found:
            return Fit(first_choice)
        start = Version(first_choice)
        if self.oldest:
            candidates = [version for version in self.releases() if version > start]
        else:
            candidates = [version for version in reversed(self.releases()) if version < start]
        best = self._first_that_fits(candidates)
        if best is None:
            return Fit(first_choice)
        mentioned = set(re.findall(r"[\w.-]*\w", explanation)) - {self.name}
        return Fit(str(best), tuple(text for text in self.others if Requirement(text).name in mentioned))

    def _first_that_fits(self, candidates: list[Version]) -> Version | None:
        """Bisect on ranges that start at the first candidate. If no release in one fits, none in a shorter one does."""
        best = None
        count = len(candidates)
        while count:
            low, high = sorted((candidates[0], candidates[count - 1]))
            found, _ = self._try(f">={low},<={high}")
            if found is None:
                candidates = candidates[count:]
            else:
                best = found
                candidates = [one for one in candidates if (one < found if self.oldest else one > found)]
            # uv prefers new releases, so its answer for the newest is usually final and one more try proves that.
            count = (len(candidates) + 1) // 2 if self.oldest else len(candidates)
        return best

    def _try(self, specifier: str) -> tuple[Version | None, str]:
        """Return the release that was resolved, or else uv's explanation."""
        try:
            pins = self.resolve(specifier)
        except UnsatisfiableError as error:
            return None, str(error)
        except BuildError:  # uv went back to a release of another package that is too old to build
            return None, ""
        if any(self.name in (limit.package, limit.limited) for limit in find_broken_limits(pins)):
            return None, ""
        return next(Version(Version(pin.version).public) for pin in pins if pin.name == self.name), ""
