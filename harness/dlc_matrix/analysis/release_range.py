"""Chooses the releases that `support` runs, and turns their verdicts into a specifier. It runs nothing itself."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum

from packaging.version import Version

# The search gives up if none of this many releases passes.
MAX_RUNS_WITHOUT_PASS = 16
_MAX_UNTESTABLE_BEYOND = 16


class Verdict(Enum):
    PASSES = "passes"
    # The release was run and did not pass. Its neighbours may have the same fault, so the search looks at them.
    FAILS = "fails"
    # The release was ruled out without a run, which says nothing about how the tests do on its neighbours.
    UNTESTABLE = "untestable"


@dataclass(frozen=True)
class RangeSearch:
    """The state of a search. Each answer depends only on the verdicts so far, so a verdict may be revised."""

    releases: Sequence[Version]  # oldest first
    verdicts: Mapping[Version, Verdict]

    @property
    def passing(self) -> list[Version]:
        return [release for release in self.releases if self.verdicts.get(release) is Verdict.PASSES]

    def choose_start(self, hints: Iterable[Version]) -> Version | None:
        """Return the next release to try while none has passed."""
        if sum(verdict is Verdict.FAILS for verdict in self.verdicts.values()) >= MAX_RUNS_WITHOUT_PASS:
            return None
        gaps = [gap for _, gap, _ in self._list_gaps()]
        untried = {release for gap in gaps for release in gap}
        # Of two equal gaps the newer one is taken, because projects more often work with recent releases.
        widest = max(reversed(gaps), key=len, default=[])
        candidates = itertools.chain(hints, self.releases[-1:], widest[len(widest) // 2 :])
        return next((release for release in candidates if release in untried), None)

    def find_open_edge(self) -> tuple[list[Version], Version | None] | None:
        """Return the untried releases between a passing one and one that is not, and that other release.

        The other release is None if the untried ones reach the first or the last release.
        """
        for below, gap, above in reversed(list(self._list_gaps())):
            if self._passes(below) != self._passes(above):
                return gap, above if self._passes(below) else below
        return None

    def choose_at_edge(self, gap: Sequence[Version], hints: Iterable[Version]) -> Version:
        candidates = itertools.chain(hints, (self.releases[-1], self.releases[0]))
        return next((release for release in candidates if release in gap), gap[len(gap) // 2])

    def choose_beyond(self) -> Version | None:
        """Return a release past an end of the range, in case that end is only one broken release or series."""
        passing = self.passing
        newer = [release for release in self.releases if release > passing[-1]]
        older = [release for release in reversed(self.releases) if release < passing[0]]
        for outside in filter(None, map(self._skip_untestable, (newer, older))):
            other_series = [release for release in outside if _get_series(release) != _get_series(outside[0])]
            for release in (*outside[:2], *other_series[:1], outside[-1]):
                if release not in self.verdicts:
                    return release
        return None

    def choose_inside(self) -> Version | None:
        """Return a release from the longest stretch of the range that has not been run."""
        gaps = self._list_inner_gaps()
        if not gaps:
            return None
        gap = max(reversed(gaps), key=len)
        central = gap[len(gap) // 4 : len(gap) - len(gap) // 4]
        # The first release of a series is the most likely to be broken, if a patch release followed it.
        patched = {_get_series(release) for release in self.releases if release.micro}
        suspects = [release for release in central if not release.micro and _get_series(release) in patched] or central
        return suspects[len(suspects) // 2]

    def list_assumed(self) -> list[Version]:
        """Return the releases that were not run, and whose nearest neighbours that were run both pass."""
        return [release for gap in self._list_inner_gaps() for release in gap]

    def _list_inner_gaps(self) -> list[list[Version]]:
        return [gap for below, gap, above in self._list_gaps() if self._passes(below) and self._passes(above)]

    def _skip_untestable(self, releases: list[Version]) -> list[Version]:
        """Look past a few untestable releases. After many, the older or newer ones are probably untestable too."""
        others = [release for release in releases if self.verdicts.get(release) is not Verdict.UNTESTABLE]
        return others if len(releases) - len(others) < _MAX_UNTESTABLE_BEYOND else []

    def _passes(self, release: Version | None) -> bool:
        return release is not None and self.verdicts[release] is Verdict.PASSES

    def _list_gaps(self) -> Iterator[tuple[Version | None, list[Version], Version | None]]:
        """Yield each stretch of untried releases with its two neighbours.

        An untestable release between two passing ones does not end a stretch.
        """
        passing = self.passing
        below: Version | None = None
        gap: list[Version] = []
        for release in self.releases:
            verdict = self.verdicts.get(release)
            if verdict is None:
                gap.append(release)
            elif not (verdict is Verdict.UNTESTABLE and passing and passing[0] < release < passing[-1]):
                if gap:
                    yield below, gap, release
                below, gap = release, []
        if gap:
            yield below, gap, None


def build_specifier(published: Sequence[Version], supported: Collection[Version]) -> str:
    """Return a specifier that allows exactly the supported releases among the published ones.

    It has no upper bound if the newest release is supported.
    """
    oldest, newest = min(supported), max(supported)
    supported_series = set(map(_get_series, supported))
    clauses = [f">={oldest}"]
    for _, members in itertools.groupby(published, _get_series):
        series = list(members)
        excluded = [release for release in series if oldest < release < newest and release not in supported]
        if len(excluded) > 1 and _get_series(excluded[0]) not in supported_series:
            clauses.append(f"!={_get_series(excluded[0])}.*")
        else:
            clauses += [f"!={release}" for release in excluded]
    clauses += [f"<{release}" for release in published if release > newest][:1]
    return ",".join(clauses)


def _get_series(release: Version) -> str:
    return f"{f'{release.epoch}!' if release.epoch else ''}{release.major}.{release.minor}"
