"""Chooses the packages whose versions a first matrix varies, and the oldest version of each."""

import contextlib
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

from packaging.version import Version

from dlc_matrix.catalog.frameworks import list_published
from dlc_matrix.catalog.modules import Role, list_modules, list_packages_with_role
from dlc_matrix.errors import HostError
from dlc_matrix.locking.bounds import Bounds, applies_to, join_specifiers
from dlc_matrix.locking.model import LockedCell, Target
from dlc_matrix.matrix.versions import LATEST, OLDEST, get_lower_bounds, parse_version_spec, satisfies
from dlc_matrix.starting.survey import Survey
from dlc_matrix.starting.trial import Trial

_MAX_OTHER_PACKAGES = 2
# If there is a framework, a numeric library is varied only if this fraction of the project's files import it.
_HEAVY_USE = 0.2
_RECENT = timedelta(days=365)
# A lower bound that is older than this may well be broken by now, so a recent cell is tested too.
_LONG_AGO = timedelta(days=2 * 365)
# If the index has no upload dates, the release that is this many minor versions back counts as recent.
_RECENT_RELEASES = 3


@dataclass(frozen=True)
class KeyPackage:
    name: str
    latest: str
    # The value for its oldest release, if the project states a lower bound.
    stated: str | None
    stated_long_ago: bool
    # A minor release from about a year ago, if there is one between the lower bound and the newest release.
    recent: str | None
    # Bounds that the project gives in a group which the cells do not install.
    within: str

    @property
    def guess(self) -> str | None:
        """The matrix value for the `recent` release, which is used if the project states no useful lower bound."""
        caps = [clause for clause in self.within.split(",") if clause.startswith(("<", "!="))]
        return self.recent and OLDEST + join_specifiers([f">={self.recent}", *caps])


def find_framework(survey: Survey, installed: Collection[str]) -> str | None:
    present = [name for name in ("torch", "tensorflow") if name in installed]
    return max(present, key=lambda name: (name in survey.runtime_packages, _get_usage(survey, name)), default=None)


def choose_key_packages(survey: Survey, framework: str | None) -> list[str]:
    """Return the framework and the ML libraries that the project's users install. Pinned ones cannot vary."""
    optional = set(survey.packages).union(*(group.packages for group in survey.chosen if not group.is_for_development))
    imported = {name for name in optional if survey.code.required.intersection(list_modules(name))}
    runtime = survey.runtime_packages | imported

    def most_used(role: Role) -> list[str]:
        names = [name for name in list_packages_with_role(role) if name in runtime and not is_pinned(survey, name)]
        return sorted(names, key=lambda name: -round(_get_usage(survey, name), 1))

    libraries, numeric = most_used(Role.MODEL), most_used(Role.NUMERIC)
    if framework:
        numeric = [name for name in numeric if name != "numpy" and _get_usage(survey, name) >= _HEAVY_USE]
    others = [*libraries, *numeric][:_MAX_OTHER_PACKAGES]
    return [framework, *others] if framework and not is_pinned(survey, framework) else others


def is_pinned(survey: Survey, name: str) -> bool:
    bounds = Bounds(
        tuple(
            dependency
            for dependency in survey.dependencies
            if dependency.requirement.name == name and not dependency.requirement.marker
        )
    )
    value = parse_version_spec(survey.packages.get(name, LATEST))
    return bool(bounds.exact or bounds.has_url or value.exact or value.git)


def describe_key_package(name: str, survey: Survey, trial: Trial, newest: LockedCell | None, python: str) -> KeyPackage:
    """`newest` is the cell with the newest releases, if it could be locked."""
    target = newest.target if newest else Target("x86_64", "", f"{python}.99")
    declared = [dependency for dependency in survey.dependencies if dependency.requirement.name == name]
    within = parse_version_spec(survey.packages.get(name, LATEST)).specifier
    bounds = join_specifiers(
        [Bounds(tuple(dependency for dependency in declared if applies_to(dependency, target))).specifier, within]
    )
    stated = OLDEST + within if get_lower_bounds(bounds) else None
    releases = _Releases(name, trial, newest)
    allowed = releases.series(bounds)
    if newest and name in newest.versions:
        allowed = [series for series in allowed if series <= Version(newest.versions[name]).release[:2]]
    year_old = releases.series(bounds, _RECENT)
    older = allowed[:-1]
    recent = [series for series in older if series in year_old] if year_old else older[-_RECENT_RELEASES:][:1]
    recent = [series for series in recent or older[:1] if not (stated and series == allowed[0])]
    return KeyPackage(
        name,
        latest=within or LATEST,
        stated=stated,
        stated_long_ago=bool(stated and releases.series(bounds, _LONG_AGO)),
        recent=".".join(map(str, recent[-1])) if recent else None,
        within=within,
    )


@dataclass(frozen=True)
class _Releases:
    """A package's releases, from the index, or from the catalog if the index is unreachable."""

    name: str
    trial: Trial
    cell: LockedCell | None

    def series(self, specifier: str, age: timedelta | None = None) -> list[tuple[int, ...]]:
        """Return the minor releases that match and are at least this old, oldest first."""
        day = (datetime.now(UTC) - age).date().isoformat() if age else None
        rows = [row for row in list_published(self.name) if satisfies(row["version"], specifier)]
        versions = [Version(row["version"]) for row in rows if not day or row["day"] <= day]
        if self.cell:
            with contextlib.suppress(HostError):
                versions = self.trial.listing(self.name, self.cell).versions(specifier, as_of=day)
        return sorted({(version.major, version.minor) for version in versions})


def _get_usage(survey: Survey, package: str) -> float:
    return max(survey.code.usage.get(module, 0) for module in list_modules(package))
