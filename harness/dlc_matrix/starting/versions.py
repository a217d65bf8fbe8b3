"""Chooses the cells of a first matrix, by locking candidates until they work."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from dlc_matrix.catalog.frameworks import FRAMEWORKS
from dlc_matrix.catalog.tables import split_version
from dlc_matrix.locking.bounds import join_specifiers
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.request import TOOLS
from dlc_matrix.matrix.versions import LATEST, OLDEST, parse_version_spec
from dlc_matrix.starting import pythons
from dlc_matrix.starting.draft import Axes, Draft
from dlc_matrix.starting.key_packages import (
    KeyPackage,
    choose_key_packages,
    describe_key_package,
    find_framework,
    is_pinned,
)
from dlc_matrix.starting.survey import Survey
from dlc_matrix.starting.trial import Trial
from dlc_matrix.starting.undeclared import add_groups, add_packages, describe_unknown_imports
from dlc_matrix.util.text import abbreviate_names, first_line, join_names

_MAX_PYTHONS_TRIED = 4
_MAX_GROUPS_LISTED = 6
# These let the tests download models with the same mirror and credentials as outside the cell.
_HUB_VARIABLES = ["HF_HUB_*", "HF_ENDPOINT", "HF_TOKEN"]
# Packages that depend on torch. This list is used only when the index is unreachable.
_BRINGS_TORCH = re.compile(r"accelerate|deepspeed|lightning|peft|sentence-transformers|timm|trl|.*torch.*")


@dataclass(frozen=True)
class _Candidate:
    axes: Axes
    locked: LockedCell | None
    error: str = ""


def draft_matrix(survey: Survey, trial: Trial) -> tuple[Draft, list[str]]:
    """Return the matrix, and warnings about what it lacks."""
    survey, installed = _add_test_dependencies(survey, trial)
    framework = find_framework(survey, installed)
    planner = _Planner(survey, trial, framework)
    names = choose_key_packages(survey, framework)
    shared = {name: value for name, value in planner.base.items() if name not in names}
    entries, comments = planner.entries(names)
    settings = {**survey.settings, **({"pass-env": _HUB_VARIABLES} if "huggingface-hub" in installed else {})}
    warnings = [*survey.warnings, *([] if trial.offline else describe_unknown_imports(survey, installed))]
    if len(entries) < 2:
        warnings.append("the project allows only one set of versions, so the matrix has one cell")
    if unused := _list_unused_groups(survey, installed):
        comments.append(
            f"Also declared, and not installed in the cells: {abbreviate_names(unused, _MAX_GROUPS_LISTED)}."
        )
    return Draft(settings, shared, entries, tuple(comments)), warnings


def _list_unused_groups(survey: Survey, installed: set[str]) -> list[str]:
    """Return the groups that would add a package. A chosen group may include others, as a tox environment does."""
    packages = installed | {dependency.requirement.name for dependency in survey.dependencies}
    return [group.label for group in survey.groups if group.name and not group.packages <= packages]


def _add_test_dependencies(survey: Survey, trial: Trial) -> tuple[Survey, set[str]]:
    """Add what the tests need. Return the new survey, and the packages that its cells install."""
    newest = _Planner(survey, trial).newest()
    if not (newest.locked or trial.offline):
        # An extra and a group may be alternatives that cannot be installed together.
        for group in reversed([group for group in survey.chosen if group.name]):
            fewer = dataclasses.replace(survey, chosen=tuple(one for one in survey.chosen if one != group))
            if (candidate := _Planner(fewer, trial).newest()).locked:
                warning = f"{group.label} is left out, since no cell can be locked with it: {newest.error}"
                survey = dataclasses.replace(fewer, rejected=(group,), warnings=(*survey.warnings, warning))
                newest = candidate
                break
    for add in (add_groups, add_packages):
        more = add(survey, _list_installed(survey, newest))
        if more != survey and ((candidate := _Planner(more, trial).newest()).locked or not newest.locked):
            survey, newest = more, candidate
    return survey, _list_installed(survey, newest)


def _list_installed(survey: Survey, newest: _Candidate) -> set[str]:
    if newest.locked:
        return set(newest.locked.versions)
    asked = [one.requirement for one in survey.dependencies if not one.constraint]
    names = {*TOOLS, *survey.packages, *(requirement.name for requirement in asked)}
    brings_torch = any(map(_BRINGS_TORCH.fullmatch, names)) or any(
        "torch" in requirement.extras for requirement in asked
    )
    return names | ({"torch"} if brings_torch else set())


class _Planner:
    def __init__(self, survey: Survey, trial: Trial, framework: str | None = None) -> None:
        self._survey = survey
        self._trial = trial
        self._pythons = pythons.list_allowed(survey)
        declared = {one.requirement.name for one in survey.dependencies if not one.constraint}
        self._framework = framework or find_framework(survey, {*declared, *survey.packages})
        # What every cell has, unless it is varied. A cell has one framework, and any other comes as a dependency.
        self.base: Axes = {self._framework: LATEST} if self._framework else {}
        self.base |= {"cuda": survey.cuda} if survey.cuda and self._framework == "torch" else {}
        self.base |= {
            name: value
            for name, value in survey.packages.items()
            if name == self._framework or name not in ("torch", "tensorflow")
        }

    def newest(self) -> _Candidate:
        return self._lock_on_best_python({}, pythons.sort_nearest_first(self._filter_with_wheels(self._pythons)))

    def entries(self, names: Sequence[str]) -> tuple[dict[str, Axes], list[str]]:
        newest = self.newest()
        python = newest.axes["python"]
        with ThreadPoolExecutor() as pool:
            keys = list(
                pool.map(
                    lambda name: describe_key_package(name, self._survey, self._trial, newest.locked, python), names
                )
            )
            older = {
                name: pool.submit(self._lock_older, name, axes, keys, newest)
                for name, axes in _choose_older_versions(keys).items()
            }
            latest = self._lock_on_best_python({key.name: key.latest for key in keys}, [python])
        cells = {**{name: future.result() for name, future in older.items()}, "latest": latest}
        if "recent" in cells and not _differs_from_all(cells["recent"], [cells["oldest"], cells["latest"]], names):
            del cells["recent"]
        if not _differs_from_all(cells["oldest"], [cells["latest"]], names, by_python=True):
            cells = self._spread_over_pythons(cells["oldest"], cells["latest"])
        entries = {name: cell.axes for name, cell in cells.items()}
        return entries, _write_comments(entries, keys)

    def _lock_older(self, name: str, axes: Axes, keys: Sequence[KeyPackage], newest: _Candidate) -> _Candidate:
        """If the old releases of several packages conflict, use the latest of the least important ones instead."""
        candidates = self._filter_with_wheels(self._pythons, axes)
        if name == "oldest":
            earlier = [python for python in candidates if split_version(python) <= split_version(newest.axes["python"])]
            order = pythons.sort_oldest_first(earlier or candidates)
        else:
            order = pythons.sort_nearest_first(candidates, newest.axes["python"])
        latest = {key.name: key.latest for key in keys}
        attempts = [dict(list(axes.items())[:count]) for count in range(len(axes), 0, -1)] or [{}]
        first = None
        for attempt in attempts if newest.locked else attempts[:1]:
            candidate = self._lock_on_best_python({**latest, **attempt}, order)
            if candidate.locked:
                return candidate
            first = first or candidate
        return first or newest

    def _spread_over_pythons(self, oldest: _Candidate, latest: _Candidate) -> dict[str, _Candidate]:
        """The two cells would have the same packages, so move one of them to another Python version that works."""
        python = latest.axes["python"]
        others = [one for one in self._filter_with_wheels(pythons.list_supported(self._survey)) if one != python]
        newer = [one for one in others if split_version(one) > split_version(python)]
        for candidates in filter(None, (newer, pythons.sort_nearest_first(others, python))):
            axes = {key: value for key, value in latest.axes.items() if key != "python"}
            other = self._lock_on_best_python(axes, candidates[:2])
            if not latest.locked or (other.locked and not self._trial.find_missing_wheels(other.locked)):
                if other.axes["python"] in newer:
                    return {"oldest": oldest, "latest": other}
                return {"oldest": _Candidate({**oldest.axes, "python": other.axes["python"]}, None), "latest": latest}
        return {"latest": latest}

    def _lock_on_best_python(self, axes: Axes, candidates: Sequence[str]) -> _Candidate:
        """Take the first Python on which the cell locks and has wheels, or else the one that comes closest."""
        attempts: list[tuple[float, _Candidate]] = []
        remaining = list(candidates)
        while remaining and len(attempts) < _MAX_PYTHONS_TRIED:
            own = {"python": remaining.pop(0), **axes}
            chosen = [*axes, self._framework or ""] if axes else []
            outcome = self._trial.lock_one(self._survey.settings, {**self.base, **own}, chosen)
            if not isinstance(outcome, LockedCell):
                attempts.append((float("inf"), _Candidate(own, None, first_line(outcome.message))))
            elif lacking := self._trial.find_missing_wheels(outcome):
                attempts.append((len(lacking), _Candidate(own, outcome)))
                remaining = [python for python in remaining if any(python in others for others in lacking)]
                # Compiling one package is better than holding the framework back on an unmaintained Python.
                if self._framework and not is_pinned(self._survey, self._framework):
                    remaining = pythons.filter_maintained(remaining)
            else:
                return _Candidate(own, outcome)
        return min(attempts, key=lambda attempt: attempt[0])[1]

    def _filter_with_wheels(self, candidates: list[str], axes: Axes | None = None) -> list[str]:
        if not self._framework:
            return candidates
        value = parse_version_spec({**self.base, **(axes or {})}[self._framework])
        needs = [one.requirement for one in self._survey.dependencies if one.requirement.name == self._framework]
        specifier = join_specifiers([value.specifier, *(str(one.specifier) for one in needs if not one.marker)])
        return pythons.filter_with_wheels(candidates, self._framework, specifier, for_oldest=value.oldest)


def _choose_older_versions(keys: Sequence[KeyPackage]) -> dict[str, Axes]:
    """Return the package versions of the cells that come before the latest."""
    if not any(key.stated_long_ago for key in keys):
        return {"oldest": {key.name: value for key in keys if (value := key.stated or key.guess)}}
    # A library from last year may not fit beside a lower bound from long ago, so it is the latest that does fit.
    oldest = {key.name: key.stated or (key.guess if key.name in FRAMEWORKS else None) for key in keys}
    return {
        "oldest": {name: value for name, value in oldest.items() if value},
        "recent": {key.name: value for key in keys if (value := key.guess or key.stated)},
    }


def _differs_from_all(
    cell: _Candidate, others: Iterable[_Candidate], names: Sequence[str], *, by_python: bool = False
) -> bool:
    def contents(one: _Candidate) -> list[str | None]:
        versions = one.locked.versions if one.locked else one.axes
        return [one.axes["python"] if by_python else None, *(versions.get(name) for name in names)]

    return all(contents(cell) != contents(other) for other in others)


def _write_comments(entries: dict[str, Axes], keys: Sequence[KeyPackage]) -> list[str]:
    comments = []
    used = {(name, value) for axes in entries.values() for name, value in axes.items()}
    if any(value == OLDEST for _, value in used):
        comments.append('"oldest" and "latest" are the ends of what the project allows, and follow its bounds.')
    if guessed := [f"{key.name} {key.recent}" for key in keys if not key.stated and (key.name, key.guess) in used]:
        comments.append(
            f"The project states no lower bound for these, so each is a guess from a year ago: {join_names(guessed)}. "
            'Once its dependencies state one, write "oldest" here.'
        )
    if "recent" in entries:
        comments.append('"recent" is a guess at what users still run, since a lower bound is over two years old.')
    return comments
