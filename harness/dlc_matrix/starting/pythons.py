"""The Python versions that a first matrix tries, in the order of preference."""

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.frameworks import DEFAULT_PYTHON, list_published
from dlc_matrix.catalog.tables import split_version
from dlc_matrix.locking.bounds import join_specifiers
from dlc_matrix.matrix.versions import satisfies
from dlc_matrix.starting.survey import Survey

_PYTHONS = [f"3.{minor}" for minor in range(6, 16)]
_OLDEST_MAINTAINED = "3.10"
# Few of today's test tools still install on anything older.
_OLDEST_PRACTICAL = "3.8"


def list_supported(survey: Survey) -> list[str]:
    """Return the versions that the project can be installed on."""
    return _list_matching(survey.project.python if survey.project else "") or _PYTHONS


def list_allowed(survey: Survey) -> list[str]:
    """Return the supported versions that the chosen files also allow, such as a conda environment's."""
    named = _list_matching(join_specifiers(group.info.python for group in survey.chosen))
    supported = list_supported(survey)
    return [python for python in supported if python in named] or supported


def sort_nearest_first(pythons: list[str], wanted: str = DEFAULT_PYTHON) -> list[str]:
    """If two versions are equally near, the older comes first, because it has more wheels."""
    return sorted(
        pythons, key=lambda python: (abs(split_version(python)[1] - split_version(wanted)[1]), split_version(python))
    )


def sort_oldest_first(pythons: list[str]) -> list[str]:
    """Start from the oldest maintained version. Older ones come last."""
    return list(dict.fromkeys([*filter_maintained(pythons), *reversed(pythons)]))


def filter_maintained(pythons: list[str]) -> list[str]:
    return [python for python in pythons if split_version(python) >= split_version(_OLDEST_MAINTAINED)]


def filter_with_wheels(pythons: list[str], framework: str, specifier: str, *, for_oldest: bool) -> list[str]:
    """Keep the versions that the framework has wheels for. Where that is unknown or leaves none, keep them all."""
    releases = [row["python"].split() for row in list_published(framework) if satisfies(row["version"], specifier)]
    usable = [python for python in pythons if any(python in release for release in releases)]
    if not for_oldest:
        return usable or pythons
    practical = [python for python in usable if split_version(python) >= split_version(_OLDEST_PRACTICAL)]
    oldest = next((release for release in releases if set(release) & set(practical)), None)
    return [python for python in practical if python in oldest] if oldest else usable or pythons


def _list_matching(specifier: str) -> list[str]:
    """A bound may name a patch release, as in ">=3.10.4" or "==3.11.5"."""
    bounds = SpecifierSet(specifier)
    return [python for python in _PYTHONS if any(bounds.contains(f"{python}.{patch}") for patch in range(1, 30))]
