"""Finds the range of a package's releases on which a cell's tests pass."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlc_matrix.analysis.release_range import RangeSearch, Verdict, build_specifier
from dlc_matrix.errors import HostError, UsageError
from dlc_matrix.locking.bounds import applies_to, find_bounds
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.projects import pyproject
from dlc_matrix.projects.assembly import split_project
from dlc_matrix.projects.editing import RequirementEditor
from dlc_matrix.projects.model import Dependency
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import NameChange, Outcome, Status
from dlc_matrix.util.text import abbreviate_names, first_line, pluralize, suggest_choice
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.release_locks import ReleaseLocks
from dlc_matrix.workflows.trials import (
    Trial,
    TrialOptions,
    Trials,
    load_last_results,
    require_index_package,
    require_own_packages,
)

# A release has one of these statuses if it does not have that of its cell.
SKIPPED, FLAKY = "skipped", "flaky"
# These stop one release of a framework on this host, and not the others.
_RELEASE_REASONS = (ReasonCode.GPU_UNSUPPORTED, ReasonCode.DRIVER_TOO_OLD)
_PARALLEL_LOCKS = 4
_RUNS_BEFORE_WARNING = 3


@dataclass(frozen=True)
class SupportRequest:
    package: str  # The canonical name.
    within: SpecifierSet
    checks: int | None  # How many passing releases to run inside the range. None means every release.
    allow_skips: bool = False
    strict: bool = False


@dataclass(frozen=True)
class TestedRelease:
    version: Version
    status: str
    reason: str  # Why it is not supported, or "".
    reports: Path


@dataclass(frozen=True)
class Support:
    package: str
    cell: str
    specifier: str | None  # None if no release passed.
    supported: tuple[Version, ...]
    tested: tuple[TestedRelease, ...]
    assumed: tuple[Version, ...]  # The supported releases that were not run.
    untestable: Mapping[Version, str]
    published: tuple[Version, ...]
    deviations: tuple[str, ...]
    replacements: tuple[str, ...]  # The arguments of --with for other packages.
    runs: int


def choose_start(plan: Plan, package: str, out: Path, progress: Progress) -> LockedCell:
    """Return the cell to search with, as the matrix has it."""
    require_index_package(package)
    cell = _choose_cell(plan, package, out, progress)
    require_own_packages(cell)
    start = plan.locker.lock(cell)
    if package not in start.versions:
        raise UsageError(f"{cell.id} does not install {package}; {suggest_choice(package, start.versions, limit=12)}")
    if cell.baselines:
        progress.warn("the gates that compare with another cell are left out, because only one cell runs")
    return start


def _choose_cell(plan: Plan, package: str, out: Path, progress: Progress) -> Cell:
    cells = {cell.id: cell for cell in plan.cells if package not in cell.absent} or {plan.cells[0].id: plan.cells[0]}
    passed = [result for result in load_last_results(out) if result.id in cells and result.status.passing]
    others = {
        (cell.table_number, cell.entry, *(cell.axes.get(axis) for axis in cell.named if axis != package))
        for cell in cells.values()
    }
    if len(cells) > 1 and passed:
        quickest = min(passed, key=lambda result: (result.status is Status.PARTIAL, result.seconds))
        progress.note(f"taking {quickest.id}, the quickest cell that passed in the last run")
        return cells[quickest.id]
    if len(others) == 1:
        return list(cells.values())[-1]
    head = f"support takes one cell, and {len(cells)} match, of which none passed in the last run; name one"
    raise UsageError("\n".join([head, *(f"  {name}" for name in list(cells)[:20])]))


def open_editor(project: Project, start: LockedCell, package: str) -> RequirementEditor:
    """Return the editor for the pyproject.toml of the cell's project."""
    directory = split_project(start.cell.settings.project)[0] or "."
    declared = (*start.declared.dependencies, *start.declared.ignored)
    return RequirementEditor(
        project.file.parent / directory / pyproject.FILE,
        package,
        lambda requirement: applies_to(Dependency(requirement, pyproject.FILE), start.target),
        [dependency.requirement for dependency in declared if dependency.requirement.name == package],
    )


class SupportSearch:
    def __init__(
        self,
        project: Project,
        plan: Plan,
        start: LockedCell,
        request: SupportRequest,
        options: TrialOptions,
        progress: Progress,
    ) -> None:
        self._project = project
        self._start = start
        self._request = request
        self._progress = progress
        self._locks = ReleaseLocks(project, plan, start, request.package, strict=request.strict)
        self._trials = Trials(project, options, progress, "support")
        self._releases = [release for release in self._locks.published if release in request.within]
        if not self._releases:
            published = self._locks.published
            fix = f"it has {published[0]} to {published[-1]}" if published else "pre-releases are not searched"
            raise UsageError(f"the index has no release of {request.package}{request.within}; {fix}")
        self._untestable = {
            release: reason for release, reason in self._locks.find_unusable().items() if release in request.within
        }
        # The search passes over these, so that a release for another Python is never taken for an end of the range.
        self._candidates = [release for release in self._releases if release not in self._untestable]
        self._done: dict[Version, Trial] = {}
        self._repeats: dict[Version, Trial] = {}
        # The tests that a supported release must pass, without their parameters.
        self._required: frozenset[str] = frozenset()
        passed = (result for result in load_last_results(options.out) if result.status.passing)
        known = {result.versions.get(request.package, "").partition("+")[0] for result in passed}
        self._known_passes = [release for release in reversed(self._candidates) if str(release) in known]

    def run(self) -> Support:
        with self._trials.locked():
            self._find_edges()
            self._check_inside()
            if self._request.checks is None:
                for release in reversed(self._candidates):
                    self._try(release)
            self._rule_out_conflicts()
            self._repeat_lone_failures()
        return self._summarize()

    @property
    def _search(self) -> RangeSearch:
        verdicts = dict.fromkeys(self._untestable, Verdict.UNTESTABLE)
        for release, trial in self._done.items():
            verdicts[release] = Verdict.PASSES if trial.passed and not self._list_lost(trial) else Verdict.FAILS
        return RangeSearch(self._candidates, verdicts)

    def _find_edges(self) -> None:
        while release := self._choose_next():
            self._try(release)

    def _choose_next(self) -> Version | None:
        search = self._search
        if not search.passing:
            return search.choose_start(self._suggest_starts())
        if edge := search.find_open_edge():
            gap, failing = edge
            return search.choose_at_edge(gap, self._suggest_edges(failing) if len(gap) > 2 else ())
        return search.choose_beyond()

    def _check_inside(self) -> None:
        """A check that finds a broken release is not counted, because others may be broken too."""
        remaining = self._request.checks or 0
        while remaining and (release := self._search.choose_inside()):
            self._try(release)
            remaining -= release in self._search.passing
            self._find_edges()

    def _rule_out_conflicts(self) -> None:
        """Resolve every release that would be claimed without a run. That takes far less time than running it."""
        if not (assumed := self._search.list_assumed()):
            return
        title = f"resolving {pluralize(len(assumed), 'release')} inside the range"
        with self._progress.task(title), ThreadPoolExecutor(_PARALLEL_LOCKS) as pool:
            for release, locked in zip(assumed, pool.map(self._locks.lock, assumed), strict=True):
                if isinstance(locked, str):
                    self._untestable[release] = locked

    def _repeat_lone_failures(self) -> None:
        """Run a failed release again if no release next to it failed, because that is how a flaky test looks."""
        failed = {release for release, trial in self._done.items() if not trial.passed}
        passing = self._search.passing
        for place, release in enumerate(self._candidates):
            neighbours = {*self._candidates[max(place - 1, 0) : place + 2]} - {release}
            if release in failed and self._done[release].built and neighbours and neighbours <= set(passing):
                self._repeats[release] = self._trials.repeat(
                    self._done[release], self._locks.format_replacements(release)
                )

    def _try(self, release: Version) -> None:
        if release in self._done or release in self._untestable:
            return
        self._project.cancellation.check()
        label = f"{self._request.package} {release}"
        with self._progress.task(f"resolving {label}"):
            locked = self._locks.lock(release)
        outcome = locked if isinstance(locked, str) else self._run(label, release, locked)
        if isinstance(outcome, str):
            self._untestable[release] = outcome
            self._progress.note(f"{label} cannot be tested in this cell: {outcome}")
            return
        self._done[release] = outcome
        if len(self._done) == _RUNS_BEFORE_WARNING and (tests := self._list_constant_failures()):
            self._progress.warn(
                f"no release has passed {abbreviate_names(tests, 3)} so far; if {self._request.package} is not the "
                "cause, stop the search and leave such tests out, as with -- --deselect TEST"
            )
        # The first release to pass may itself skip tests, so one that passes those too takes its place.
        if outcome.passed and (passed := _list_passed_functions(outcome)) > self._required:
            self._required = passed

    def _run(self, label: str, release: Version, locked: LockedCell) -> Trial | str:
        try:
            return self._trials.run(label, locked, self._locks.format_replacements(release))
        except HostError as error:
            if error.code not in _RELEASE_REASONS:
                raise
            return first_line(error.message)

    def _list_constant_failures(self) -> list[str]:
        """Return the tests that failed on several releases and passed on none."""
        trials = self._done.values()
        failures = Counter(case.id for trial in trials for case in trial.failures)
        repeated = (test for test, count in failures.items() if count > 1)
        return [test for test in repeated if not any(trial.passed or trial.has_passed(test) for trial in trials)]

    def _list_lost(self, trial: Trial) -> list[str]:
        """Return the required tests that this release skips or lacks, as after a failed pytest.importorskip."""
        return [] if self._request.allow_skips else sorted(self._required - _list_passed_functions(trial))

    def _suggest_starts(self) -> Iterator[Version]:
        yield Version(self._start.versions[self._request.package].partition("+")[0])
        yield from self._known_passes
        for release in list(self._done):
            yield from self._list_releases_around_names(release)[::2]
        yield from self._list_declared_ends()[::2]

    def _suggest_edges(self, failing: Version | None) -> Iterator[Version]:
        yield from self._list_declared_ends()
        if failing and failing in self._done:
            yield from self._list_releases_around_names(failing)

    def _list_declared_ends(self) -> list[Version]:
        """Return the newest and the oldest release that the project allows, each followed by its outer neighbour."""
        bounds = SpecifierSet(find_bounds(self._start.declared, self._request.package, self._start.target).specifier)
        places = [place for place, release in enumerate(self._candidates) if release in bounds]
        if not (bounds and places):
            return []
        ends = (places[-1], min(places[-1] + 1, len(self._candidates) - 1), places[0], max(places[0] - 1, 0))
        return [self._candidates[place] for place in ends]

    def _list_releases_around_names(self, failing: Version) -> list[Version]:
        """For each name that the release lacked, return the nearest release that has it, and the one next to that."""
        found: list[Version] = []
        for change in self._find_name_changes(failing):
            if change.last_present and change.removed_in:
                found += [Version(change.last_present), Version(change.removed_in)]
            if change.added_in:
                added = Version(change.added_in)
                found += [added, max((release for release in self._candidates if release < added), default=added)]
        return found

    def _find_name_changes(self, release: Version) -> Sequence[NameChange]:
        trial = self._done[release]
        changes = self._trials.find_name_changes(trial) if trial.failures else ()
        return [change for change in changes if change.package == self._request.package]

    def _summarize(self) -> Support:
        search = self._search
        assumed = search.list_assumed()
        supported = sorted([*search.passing, *assumed])
        deviations = (str(one) for release in search.passing for one in self._done[release].result.deviations)
        return Support(
            self._request.package,
            self._start.cell.id,
            build_specifier(self._locks.published, set(supported)) if supported else None,
            tuple(supported),
            tuple(map(self._describe, sorted(self._done))),
            tuple(assumed),
            dict(sorted(self._untestable.items())),
            tuple(self._locks.published),
            tuple(dict.fromkeys(deviations)),
            tuple(map(str, self._locks.replacements)),
            len(self._trials.done),
        )

    def _describe(self, release: Version) -> TestedRelease:
        trial = self._done[release]
        status, reason = str(trial.result.status), first_line(trial.result.reason.message)
        if trial.failures:
            reason = f"{trial.failures[0].id}: {first_line(trial.failures[0].message)}"
        if release in self._repeats and self._repeats[release].passed:
            status, reason = FLAKY, f"it passed when it was repeated, after {reason}"
        elif trial.passed and (lost := self._list_lost(trial)):
            others = f" and {pluralize(len(lost) - 1, 'other test')}" if len(lost) > 1 else ""
            status, reason = SKIPPED, f"nothing failed, but it skips or lacks {lost[0]}{others}"
        elif trial.passed:
            status, reason = str(Status.PARTIAL if trial.result.deviations else Status.PASSED), ""
        return TestedRelease(release, status, reason, trial.directory)


def _list_passed_functions(trial: Trial) -> frozenset[str]:
    """The parameters are left out, because they may depend on the release, as a list of its models does."""
    return frozenset(case.id.partition("[")[0] for case in trial.result.cases if case.outcome is Outcome.PASSED)
