"""Finds the first bad release of a package, or the packages that broke a cell."""

import dataclasses
import datetime
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from dlc_matrix.analysis.searches import Boundary, find_boundary, find_minimal_subset
from dlc_matrix.errors import BuildError, UsageError
from dlc_matrix.locking.index import IndexListing
from dlc_matrix.locking.model import LockedCell, list_index_releases
from dlc_matrix.locking.variations import Variations
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.text import first_line, join_names, pluralize
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.trials import (
    Trial,
    TrialOptions,
    Trials,
    load_last_results,
    require_index_package,
    require_own_packages,
)


@dataclass(frozen=True)
class BisectRequest:
    package: str | None
    good: str | None
    bad: str | None


@dataclass(frozen=True)
class Culprit:
    package: str
    last_good: str
    first_bad: str
    # The releases between the two that did not install, or on which the tests gave no answer.
    untested: tuple[str, ...] = ()
    # Other packages that differ between the two, because one of the releases requires them to.
    with_it: tuple[str, ...] = ()

    @property
    def specifier(self) -> str:
        sign = "<" if Version(self.last_good) < Version(self.first_bad) else ">"
        return f"{sign}={self.last_good}" if self.untested else f"{sign}{self.first_bad}"


class InconclusiveError(Exception):
    """The search cannot blame a release. The message says why."""


@dataclass(frozen=True)
class Bisection:
    cell: str
    trials: tuple[Trial, ...]
    culprits: tuple[Culprit, ...] = ()
    problem: str | None = None  # why there is no answer, or only part of one


def bisect(
    project: Project, plan: Plan, request: BisectRequest, options: TrialOptions, progress: Progress
) -> Bisection:
    package, good = request.package, request.good
    if good is None:
        cell, package, good = _propose_search(plan, package, options.out, progress)
    else:
        cell = _choose_cell(plan, options.out, progress)
    require_own_packages(cell)
    search = Search(project, plan.locker.lock(cell), Trials(project, options, progress), progress)
    problem = None
    try:
        with search.trials.locked():
            if package:
                search.search_releases(canonicalize_name(package), good, request.bad)
            else:
                search.search_packages(good, request.bad)
    except InconclusiveError as cause:
        problem = str(cause)
    return Bisection(cell.id, tuple(search.trials.done), tuple(search.culprits), problem)


def _choose_cell(plan: Plan, out: Path, progress: Progress) -> Cell:
    if len(plan.cells) == 1:
        return plan.cells[0]
    failed = [result for result in load_last_results(out) if result.status.failing and result.cases]
    cells = {cell.id: cell for cell in plan.cells}
    for result in sorted(failed, key=lambda result: (result.allowed, result.seconds)):
        if result.id in cells:
            progress.note(f"taking {result.id}, the quickest cell that failed in the last run")
            return cells[result.id]
    head = f"bisect takes one cell, and {len(cells)} match, of which none failed a test in the last run; name one"
    raise UsageError("\n".join([head, *(f"  {name}" for name in list(cells)[:20])]))


def _propose_search(plan: Plan, package: str | None, out: Path, progress: Progress) -> tuple[Cell, str, str]:
    """Return a cell, a package and a good release, from a name that the cell lacked in the last run."""
    cells = {cell.id: cell for cell in plan.cells}
    results = (result for result in load_last_results(out) if result.id in cells)
    for result in sorted(results, key=lambda result: (result.allowed, result.seconds)):
        for change in result.name_changes:
            good = change.last_present or change.added_in
            if good and canonicalize_name(package or change.package) == change.package:
                progress.note(f"taking {result.id}, which lacked {change.symbol}, and {change.package} {good} as good")
                return cells[result.id], change.package, good
    raise UsageError(
        "give --good a release that passes, or a date or lock file without --package; "
        "it can be left out only if the last run's report says when a missing name was removed or added"
    )


class Search:
    def __init__(self, project: Project, current: LockedCell, trials: Trials, progress: Progress) -> None:
        self._network = project.network().with_indexes(current.cell.indexes)
        self._variations = Variations(project.lock, project.declarations, project.network, project.cancellation)
        self._current = current
        self._progress = progress
        self.trials = trials
        self.culprits: list[Culprit] = []

    def search_releases(self, package: str, good: str, bad: str | None) -> None:
        require_index_package(package)
        if bad is None and package not in self._current.releases:
            raise UsageError(f"{self._current.cell.id} has no release of {package}; check the name, or give --bad too")
        listing = self._load_listing(package, self._current)
        good, bad = (
            _resolve_release(listing, package, good),
            _resolve_release(listing, package, bad or self._current.releases[package]),
        )
        if good == bad:
            raise UsageError(f"good and bad are both {package} {good}; give --bad a release that fails")
        ends = [self._lock_end(f"{package} {v}", self._variations.of, self._current, {package: v}) for v in (good, bad)]
        self._find_first_bad(package, (good, bad), self._check_ends(*ends), self._current, {})

    def search_packages(self, good: str, bad: str | None) -> None:
        old, new = (
            self._parse_end(good),
            self._parse_end(bad) if bad else (f"the lock of {self._current.cell.id}", self._current),
        )
        (_, good_lock), (_, bad_lock) = old, new
        before, after = list_index_releases(good_lock.pins), list_index_releases(bad_lock.pins)
        changed = {name: before[name] for name in before if after.get(name, before[name]) != before[name]}
        if good_lock.identities == bad_lock.identities:
            raise InconclusiveError(f"{old[0]} and {new[0]} have the same packages, so no release is to blame")
        failure = self._check_ends(old, new)

        def try_old_versions(names: frozenset[str]) -> Trial | None:
            versions = {name: changed[name] for name in changed if name in names}
            return self._try(
                f"the old {join_names(versions)}" if len(names) < 5 else f"{len(names)} old packages",
                bad_lock,
                versions,
            )

        def restores_pass(names: frozenset[str]) -> bool:
            return bool((trial := try_old_versions(names)) and trial.passed and trial.is_free_of(failure))

        suspects = _sort_by_suspicion(changed, failure, bad_lock.cell)
        owners = [change.package for change in self.trials.find_name_changes(failure) if change.package in changed][:1]
        is_enough = owners and restores_pass(frozenset(owners))
        responsible = owners if is_enough else find_minimal_subset(suspects, restores_pass)
        if not (responsible and restores_pass(frozenset(responsible))):
            others = [
                name
                for name in good_lock.identities
                if name not in changed and good_lock.identities[name] != bad_lock.identities.get(name)
            ]
            rest = f"; what else differs is {join_names(others)}" if others else ""
            raise InconclusiveError(f"old releases alone do not restore the pass{rest}")
        for package in sorted(responsible):
            without = try_old_versions(frozenset(responsible) - {package}) if len(responsible) > 1 else failure
            bad_end = without.result.pins.get(package, after[package]) if without else after[package]
            held = {name: changed[name] for name in responsible if name != package}
            bad_trial = without if without and not without.passed else failure
            self._find_first_bad(package, (changed[package], bad_end.partition("+")[0]), bad_trial, bad_lock, held)
        self._confirm_together(bad_lock, failure)

    def _parse_end(self, text: str) -> tuple[str, LockedCell]:
        if Path(text).is_file():
            return text, self._variations.in_file(self._current, Path(text))
        try:
            day = text if text == "now" else datetime.date.fromisoformat(text).isoformat()
        except ValueError:
            fix = "a release needs --package NAME" if re.fullmatch(r"v?[\d.]+", text) else "check the path"
            raise UsageError(f'"{text}" is neither a date such as 2024-01-15 nor a lock file; {fix}') from None
        return self._lock_end(f"the lock as of {day}", self._variations.as_of, self._current.cell, day)

    def _lock_end(self, label: str, lock: Callable[..., LockedCell], *arguments: object) -> tuple[str, LockedCell]:
        try:
            return label, lock(*arguments)
        except BuildError as error:
            raise InconclusiveError(
                f"{label} cannot be installed in this cell, so choose another end: {error.message}"
            ) from None

    def _check_ends(self, good: tuple[str, LockedCell], bad: tuple[str, LockedCell]) -> Trial:
        """Return the bad end's trial, keeping only the failures of tests that pass at the good end."""
        if not (first := self.trials.run(*good)).passed:
            cause = (
                f"{first.failures[0].id}: {first.failures[0].message}"
                if first.failures
                else first.result.reason.message
            )
            raise InconclusiveError(
                f"the good end, {first.label}, does not pass ({first_line(cause)[:300]}); "
                f"choose another, or choose tests after --. Its reports are in {first.directory}"
            )
        last = self.trials.run(*bad)
        if last.passed or not last.built:
            state = "passes" if last.passed else f"does not build ({first_line(last.result.reason.message)})"
            raise InconclusiveError(f"the bad end, {last.label}, {state}; give --bad one whose tests fail")
        if last.result.reason.code == ReasonCode.NO_TEST_PASSED:
            raise InconclusiveError(
                f"at the bad end, {last.label}, {last.result.reason.message}; give --bad one whose tests fail"
            )
        known = tuple(case for case in last.failures if first.has_passed(case.id))
        if unknown := [case.id for case in last.failures if case not in known]:
            gap = f"{unknown[0]} fails at the bad end, but the good end, {first.label}, skips or lacks it"
            if not known:
                raise InconclusiveError(f"{gap}; give --good one on which it passes")
            self._progress.warn(f"{gap}; the search leaves out {pluralize(len(unknown), 'such test')}")
        return dataclasses.replace(last, failures=known)

    def _find_first_bad(
        self, package: str, ends: tuple[str, str], bad: Trial, start: LockedCell, held: Mapping[str, str]
    ) -> None:
        low, high = sorted(map(Version, ends))
        listing = self._load_listing(package, start)
        between = [
            str(v)
            for v in listing.versions(f">{low},<{high}", as_of=None, python=start.target.python)
            if not v.is_prerelease
        ]
        steps = [ends[0], *(between if Version(ends[0]) == low else reversed(between)), ends[1]]

        def passes(version: str) -> bool | None:
            trial = self._try(f"{package} {version}", start, {**held, package: version})
            verdict = trial.is_free_of(bad) if trial else None
            if trial and trial.built and verdict is None:
                self._progress.note(f"stepping over {trial.label}, on which the failing tests gave no answer")
            return verdict

        found = find_boundary(steps, passes, self._find_suspect(package, steps, bad) if between else None)
        self._repeat_ends(package, found, bad, start, held)
        sides = [self._lock(start, {**held, package: version}) for version in (found.last_good, found.first_bad)]
        one, other = (side.versions if side else {} for side in sides)
        moved = (f"{n} {one[n]} -> {other[n]}" for n in one if n != package and other.get(n, one[n]) != one[n])
        self.culprits.append(Culprit(package, found.last_good, found.first_bad, found.untested, tuple(moved)))

    def _find_suspect(self, package: str, steps: Sequence[str], bad: Trial) -> int | None:
        """Return the place of the first step that lacks a name which the bad end failed on."""
        versions = list(map(Version, steps))
        is_upgrade = versions[0] < versions[-1]
        suspects = []
        for change in self.trials.find_name_changes(bad):
            edge = change.removed_in if is_upgrade else change.added_in
            if edge and change.package == package:
                lacking = [(version >= Version(edge)) is is_upgrade for version in versions]
                if not lacking[0] and lacking[-1]:
                    suspects.append((lacking.index(True), change.symbol))
        if not suspects:
            return None
        place, symbol = min(suspects)
        self._progress.note(f"trying {steps[place - 1]} and {steps[place]} first, because only one has {symbol}")
        return place

    def _repeat_ends(
        self, package: str, found: Boundary[str], bad: Trial, start: LockedCell, held: Mapping[str, str]
    ) -> None:
        """Run both sides of the boundary again, because one flaky result would blame the wrong release."""
        for version, expected in ((found.last_good, True), (found.first_bad, False)):
            locked = self._lock(start, {**held, package: version})
            # If packages must be upgraded together, the bad release cannot be installed with the others held back.
            trial = self.trials.run(f"{package} {version}", locked) if locked else bad
            if trial.is_free_of(bad) is not expected:
                raise InconclusiveError(
                    f"{package} {version} does not {'pass' if expected else 'fail'} as the search assumed, so no "
                    f"release is blamed; its reports are in {trial.directory}"
                )
            again = self.trials.repeat(trial)
            if again.is_free_of(bad) is not expected:
                raise InconclusiveError(
                    f"{package} {version} {'passed' if expected else 'failed'} once and not when it was repeated, so "
                    f"the failure is flaky and no release is blamed; compare {trial.directory} with {again.directory}"
                )

    def _confirm_together(self, start: LockedCell, failure: Trial) -> None:
        """Test the last good releases together, because each was found with the others at their old releases."""
        if len(self.culprits) > 1:
            versions = {culprit.package: culprit.last_good for culprit in self.culprits}
            trial = self._try("the last good releases together", start, versions)
            if not (trial and trial.passed and trial.is_free_of(failure)):
                raise InconclusiveError(
                    "the last good releases do not pass together; pin the good end's releases instead"
                )

    def _try(self, label: str, start: LockedCell, versions: Mapping[str, str]) -> Trial | None:
        if locked := self._lock(start, versions):
            return self.trials.run(label, locked)
        self._progress.note(f"stepping over {label}, which cannot be installed in this cell")
        return None

    def _lock(self, start: LockedCell, versions: Mapping[str, str]) -> LockedCell | None:
        try:
            return self._variations.of(start, versions)
        except BuildError:
            return None

    def _load_listing(self, package: str, start: LockedCell) -> IndexListing:
        index = start.cell.get_options(package).index
        return IndexListing(package, self._network, None if index == "pytorch" else index)


def _resolve_release(listing: IndexListing, package: str, text: str) -> str:
    """Return the release that the user means. As in the matrix, a series such as 4.57 means its newest release."""
    try:
        version = Version(Version(text.removeprefix("==")).public)
    except InvalidVersion:
        raise UsageError(f'"{text}" is not a release of {package}; a date or a lock goes without --package') from None
    series = listing.versions(f"=={version}.*", as_of=None) if re.fullmatch(r"v?\d+(\.\d+)?", text) else []
    if not (found := series or listing.releases_equal_to(version)):
        known = listing.versions("", as_of=None)
        nearest = [*[v for v in known if v < version][-1:], *[v for v in known if v > version][:1]]
        fix = f"the nearest are {join_names(map(str, nearest))}" if nearest else "check the package's name"
        raise UsageError(f"the index has no {package} {text}; {fix}")
    return str(found[-1])


def _sort_by_suspicion(changed: Mapping[str, str], failure: Trial, cell: Cell) -> list[str]:
    """Put the packages that the failure mentions first, and then those that the matrix names."""
    texts = [failure.result.reason.message, *(f"{c.message}\n{c.text}\n{c.output}" for c in failure.failures[:20])]
    # pytest and pluggy appear in every traceback.
    words = set(re.findall(r"[a-z0-9_]+", "\n".join(texts).lower())) - {"pytest", "pluggy"}
    return sorted(changed, key=lambda name: (name.replace("-", "_") not in words, name not in cell.packages, name))
