"""Chooses the releases to read, so that every change of a symbol is pinned to two neighbouring releases.

A name can leave and come back, so one binary search is not enough. The search reads the first release of every minor
series, and then the releases between any two that disagree.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from packaging.version import Version

from dlc_matrix.symbols.history import History, list_doubted_neighbours, summarize
from dlc_matrix.symbols.model import Finding, State, Symbol
from dlc_matrix.symbols.releases import Releases
from dlc_matrix.util.text import pluralize

# Every release is read if there are no more than this.
_FEW_RELEASES = 40
# At most this many releases in a row are left unread.
_MAX_GAP = 10
# How many releases on either side are searched first for the change nearest to a release.
_FIRST_REACH = 12


def find_histories(
    releases: Releases, symbols: Sequence[Symbol], *, every_release: bool, report: Callable[[str], None]
) -> dict[Symbol, History]:
    """`report` is given a line of progress for each round of reading."""
    versions = releases.versions
    samples = versions if every_release or len(versions) <= _FEW_RELEASES else _choose_samples(releases, versions)
    return _run(_Search(releases, report), symbols, samples, in_full=versions if every_release else ())


def find_history_around(releases: Releases, symbol: Symbol, version: Version) -> History | None:
    """Read only as far from a release as it takes to find another one that has the symbol.

    The history covers only those releases. It is None if the package has no releases.
    """
    versions, search = releases.versions, _Search(releases, lambda _: None)
    place, reach = bisect.bisect_left(versions, version), _FIRST_REACH
    own = [version] if version in versions else []
    while window := versions[max(place - reach, 0) : place + reach]:
        history = _run(search, [symbol], [*own, *_choose_samples(releases, window)], in_full=own)[symbol]
        if history.present or window == versions:
            return history
        reach *= 3
    return None


def _run(
    search: "_Search", symbols: Sequence[Symbol], samples: Sequence[Version], in_full: Collection[Version]
) -> dict[Symbol, History]:
    pending = list(symbols)
    while pending:
        search.read((version, one) for one in pending for version in samples if version not in search.get(one))
        while search.read((version, one) for one in pending for version in search.list_midpoints(one)):
            pass
        pending = search.check_skimmed(pending, in_full)
    search.read(
        (version, symbol.with_made_up_name())
        for symbol in symbols
        for version in list_doubted_neighbours(search.list_usable(symbol))
    )
    return {symbol: search.summarize(symbol) for symbol in symbols}


def _choose_samples(releases: Releases, versions: Sequence[Version]) -> list[Version]:
    samples = {versions[0], versions[-1]}
    series, gap = None, 0
    for version in versions:
        # A source archive has to be downloaded whole, so fewer of them are read.
        is_new_series = releases.has_wheel(version) and version.release[:2] != series
        gap += 1
        if is_new_series or gap > _MAX_GAP:
            samples.add(version)
            series, gap = version.release[:2] if releases.has_wheel(version) else None, 0
    return sorted(samples)


class _Search:
    def __init__(self, releases: Releases, report: Callable[[str], None]) -> None:
        self._releases = releases
        self._report = report
        self._places = {version: place for place, version in enumerate(releases.versions)}
        self._findings: dict[Symbol, dict[Version, Finding]] = {}

    def get(self, symbol: Symbol) -> dict[Version, Finding]:
        return self._findings.setdefault(symbol, {})

    def read(self, questions: Iterable[tuple[Version, Symbol]], *, in_full: bool = False) -> bool:
        """Return whether there was anything to read."""
        by_version: dict[Version, list[Symbol]] = {}
        for version, symbol in dict.fromkeys(questions):
            by_version.setdefault(version, []).append(symbol)
        if by_version:
            self._report(f"reading {pluralize(len(by_version), 'release')}")
        for version, findings in self._releases.read(by_version, in_full=in_full).items():
            for symbol, finding in findings.items():
                self.get(symbol)[version] = finding
        return bool(by_version)

    def summarize(self, symbol: Symbol) -> History:
        made_up, total = self.get(symbol.with_made_up_name()), len(self._releases.versions)
        return summarize(symbol, self.list_usable(symbol), made_up, total, self.list_passed_over(symbol))

    def list_passed_over(self, symbol: Symbol) -> list[Version]:
        """Return the releases whose source archive gave no answer. It lacks whatever the build generates."""
        findings = self.get(symbol)
        undecided = (one for one in findings if findings[one].state in (State.UNKNOWN, State.UNLISTED))
        if not any(map(self._releases.has_wheel, findings)):
            return []
        return sorted(version for version in undecided if not self._releases.has_wheel(version))

    def list_usable(self, symbol: Symbol) -> list[tuple[Version, Finding]]:
        passed_over = set(self.list_passed_over(symbol))
        findings = self.get(symbol)
        return [(version, findings[version]) for version in sorted(findings) if version not in passed_over]

    def list_midpoints(self, symbol: Symbol) -> Iterator[Version]:
        for (low, first), (high, second) in itertools.pairwise(self.list_usable(symbol)):
            if first.state is not second.state:
                between = self._releases.versions[self._places[low] + 1 : self._places[high]]
                unread = [version for version in between if version not in self.get(symbol)]
                # Most changes come with a new series, so the release just before it is the best one to try.
                if unread:
                    yield (
                        unread[-1]
                        if high.release[:2] != low.release[:2] and unread == between
                        else unread[len(unread) // 2]
                    )

    def check_skimmed(self, symbols: list[Symbol], in_full: Collection[Version]) -> list[Symbol]:
        """Read in full the skimmed releases that an answer depends on, and return the symbols that were found."""
        questions = []
        for symbol in symbols:
            usable = self.list_usable(symbol)
            for place, (version, finding) in enumerate(usable):
                is_next_to_name = any(one.state is State.PRESENT for _, one in usable[max(place - 1, 0) : place + 2])
                if finding.skimmed and (is_next_to_name or place == len(usable) - 1 or version in in_full):
                    questions.append((version, symbol))
        self.read(questions, in_full=True)
        found = {symbol: None for version, symbol in questions if self.get(symbol)[version].state is State.PRESENT}
        for symbol in found:  # Now that the file is known, the other skimmed releases are worth reading again.
            self._findings[symbol] = {version: one for version, one in self.get(symbol).items() if not one.skimmed}
        return list(found)
