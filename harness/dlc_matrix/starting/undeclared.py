"""Adds the packages that the tests import but that the chosen dependencies do not install."""

import dataclasses
from collections.abc import Collection

from dlc_matrix.catalog.modules import Role, find_provider, get_role, list_packages_with_role, list_providers
from dlc_matrix.matrix.versions import LATEST
from dlc_matrix.starting.code import CodeSummary
from dlc_matrix.starting.imports import ImportKind
from dlc_matrix.starting.survey import Group, Survey
from dlc_matrix.util.text import join_names

# An extra is added only if it installs at most this many other packages for each one that is needed.
_MAX_UNNEEDED_PACKAGES = 4


def add_groups(survey: Survey, installed: Collection[str]) -> Survey:
    """Add the project's own extras and groups that have the missing packages, the best fitting first."""
    missing = _find_missing_packages(survey, installed)
    usable = (group for group in survey.groups if group not in survey.rejected)
    candidates = [group for group in usable if not group.is_too_broad and "doc" not in group.name]

    def unneeded(group: Group) -> int:
        return len(group.packages.difference(missing, installed))

    while useful := [
        group
        for group in candidates
        if (count := len(group.packages & missing)) and unneeded(group) <= _MAX_UNNEEDED_PACKAGES * count
    ]:
        best = max(useful, key=lambda group: (len(group.packages & missing), -unneeded(group)))
        survey, installed = survey.with_groups([best]), {*installed, *best.packages}
        missing -= best.packages
    return survey


def add_packages(survey: Survey, installed: Collection[str]) -> Survey:
    """Add single packages, within the bounds that the project gives them anywhere."""
    packages = {name: _get_declared_version(survey, name) for name in sorted(_find_missing_packages(survey, installed))}
    if survey.code.test_needs.get("pkg_resources") is ImportKind.REQUIRED:
        packages["setuptools"] = "<81"  # Later releases no longer have that module.
    return dataclasses.replace(survey, packages={**survey.packages, **packages})


def describe_unknown_imports(survey: Survey, installed: Collection[str]) -> list[str]:
    """A package is never guessed from a module's name, since the index may have an unrelated one of that name."""
    required = [module for module, kind in sorted(survey.code.test_needs.items()) if kind is ImportKind.REQUIRED]
    unknown = [module for module in required if module != "pkg_resources" and not find_provider(module, installed)]
    if not unknown:
        return []
    return [
        f"the tests import {join_names(unknown)}, and no package in the cells has such a name; "
        "if one is missing, add it to the project's test dependencies or to `packages`"
    ]


def _find_missing_packages(survey: Survey, installed: Collection[str]) -> set[str]:
    code = survey.code
    declared = {name for group in survey.groups for name in group.packages}
    installed = {*installed, *([survey.project.name] if survey.project else [])}
    missing = set(code.plugins)
    for module, kind in code.test_needs.items():
        if kind is ImportKind.OPTIONAL or find_provider(module, installed):
            continue
        package = find_provider(module, declared) or next(iter(list_providers(module)), None)
        if package and (kind is ImportKind.REQUIRED or get_role(package) is Role.COMMON or package == "numpy"):
            missing.add(package)
    frameworks = list_packages_with_role(Role.FRAMEWORK)
    if not {*installed, *missing}.intersection(frameworks) and (
        framework := _find_imported_framework(code, frameworks)
    ):
        missing.add(framework)
    return missing.difference(installed)


def _find_imported_framework(code: CodeSummary, frameworks: list[str]) -> str | None:
    """Return the framework that the project leaves to its users to install."""
    imported = [name for name in frameworks if name in code.test_needs or name in code.required]
    return max(imported, key=lambda name: code.usage.get(name, 0), default=None)


def _get_declared_version(survey: Survey, name: str) -> str:
    groups = sorted(survey.groups, key=lambda group: not group.is_for_development)
    declared = (one.requirement for group in groups for one in group.info.dependencies if one.requirement.name == name)
    requirement = next((one for one in declared if not one.marker), None)
    if requirement is None:
        return LATEST
    return requirement.url if requirement.url and "git+" in requirement.url else str(requirement.specifier) or LATEST
