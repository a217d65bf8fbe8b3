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
    list_releases: Callable[[], Sequence[Version]]
    # The other requirements of the cell.
    other_requirements: Sequence[str]

    def find_closest(self, first_choice: str) -> Fit:
        """Return the compatible release that is closest to the first choice.

        If there is none, return the first choice, so that locking the cell reports the conflict.
        """
        found, explanation = self._try_resolve(f"=={first_choice}")
        if found:
            return Fit(first_choice)
        start = Version(first_choice)
        if self.oldest:
            candidates = [version for version in self.list_releases() if version > start]
        else:
            candidates = [version for version in reversed(self.list_releases()) if version < start]
        best = self._find_first_compatible(candidates)
        if best is None:
            return Fit(first_choice)
        mentioned = set(re.findall(r"[\w.-]*\w", explanation)) - {self.name}
        return Fit(str(best), tuple(text for text in self.other_requirements if Requirement(text).name in mentioned))

    def _find_first_compatible(self, candidates: list[Version]) -> Version | None:
        """Bisect over ranges that start at the first candidate.

        If a range has no compatible release, neither has a part.
        """
        best = None
        count = len(candidates)
        while count:
            low, high = sorted((candidates[0], candidates[count - 1]))
            found, _ = self._try_resolve(f">={low},<={high}")
            if found is None:
                candidates = candidates[count:]
            else:
                best = found
                candidates = [
                    version for version in candidates if (version < found if self.oldest else version > found)
                ]
            # uv prefers new releases, so when searching for the newest, one more attempt usually confirms its result.
            count = (len(candidates) + 1) // 2 if self.oldest else len(candidates)
        return best

    def _try_resolve(self, specifier: str) -> tuple[Version | None, str]:
        """Return the release that was resolved, or else uv's explanation."""
        try:
            pins = self.resolve(specifier)
        except UnsatisfiableError as error:
            return None, str(error)
        except BuildError:  # uv fell back to a release of another package that is too old to build.
            return None, ""
        if any(self.name in (limit.package, limit.limited) for limit in find_broken_limits(pins)):
            return None, ""
        return next(Version(Version(pin.version).public) for pin in pins if pin.name == self.name), ""
