"""Fits what the readers collected to one cell: its local packages, ignored bounds and installation."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dlc_matrix.catalog.frameworks import find_release
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.settings import INSTALL_PROJECT
from dlc_matrix.projects import pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import reporting_malformed
from dlc_matrix.projects.model import (
    Declared,
    Dependency,
    Installation,
    LocalInstall,
    Metadata,
    ProjectLock,
    Undeclared,
    parse_dependency,
)
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import join_names


def split_project(project: str | None) -> tuple[str | None, list[str]]:
    """Split the value of `project` into its folder and extras."""
    folder, _, extras = (project or "").rstrip("]").partition("[")
    return folder or None, extras.split(",") if extras else []


def add_local_dependencies(into: Collector, *, project: str | None = None, skipped: str | None = None) -> None:
    """Add the dependencies of every local package. They may name further local packages, or extras of these."""
    done: set[tuple[str, tuple[str, ...]]] = set()
    while package := next((p for p in into.local if p.path != skipped and (p.path, p.extras) not in done), None):
        done.add((package.path, package.extras))
        try:
            metadata = into.load_metadata(package.path)
        except Undeclared as problem:
            if package.path != "." or project == ".":
                raise
            # A matrix may install the code with its own `install` command, because its backend cannot be run here.
            into.warn(package.origin, f"the project is not installed: {problem.message}")
            into.local[:] = [other for other in into.local if other.path != "."]
            continue
        with reporting_malformed(metadata.origin):
            pyproject.add_extras(into, into.root / package.path, metadata, package.extras)
        for requirement in (dependency.requirement for dependency in into.dependencies):
            if requirement.name == metadata.name and into.interpreter.matches(requirement.marker):
                extras = tuple(sorted(map(canonicalize_name, requirement.extras)))
                if extras and package._replace(extras=extras) not in into.local:
                    into.local.append(package._replace(extras=extras))


def declare_plainly(cell: Cell, needs: Sequence[Dependency], project: Metadata | None) -> Declared:
    """Apply the cell's own settings to a list of dependencies and its project."""
    installation = Installation(history=".git" in cell.settings.copy)
    if project:
        isolated, building = _build_needs(cell, project)
        needs = [*needs, *building]
        history = installation.history or project.build.version_from_git
        installation = Installation(split_project(cell.settings.project)[0], isolated, history)
    ignored = [one for one in needs if one.requirement.name in cell.settings.ignore_bounds]
    needs = [_unbounded(one) if one in ignored else one for one in needs if one.requirement.name not in cell.absent]
    return Declared(tuple(needs), tuple(ignored), project, installation)


def declare(cell: Cell, collected: Collector, lock: ProjectLock | None) -> Declared:
    folder = split_project(cell.settings.project)[0]
    project = collected.load_metadata(folder) if folder else None
    needs, warnings = list(collected.dependencies), list(collected.all_warnings())
    excluded, installs, history = list(collected.excluded), {}, False
    for package in collected.local:
        metadata = collected.load_metadata(package.path)
        excluded.append(metadata.name)
        if package.path == folder or not (package.install and metadata.build.is_package):
            continue
        if metadata.name in cell.axes:
            warnings.append(f"{package.origin}: the matrix sets {metadata.name}, so {package.path} is not installed")
            continue
        isolated, building = _build_needs(cell, metadata)
        needs += building
        history = history or metadata.build.version_from_git
        installs[package.path] = LocalInstall(package.path, isolated, package.editable)
    if installs and INSTALL_PROJECT not in cell.settings.install:
        warnings.append(f"install replaces the command that installs {join_names(installs)}; extend-install keeps it")
    excluded = [name for name in excluded if name not in cell.axes]
    needs = [_at_locked_commit(one, lock) for one in dict.fromkeys(needs) if one.requirement.name not in excluded]
    overrides = [_at_locked_commit(one, lock) for one in collected.overrides if one.requirement.name not in excluded]
    lifted = [one for one in overrides if one.requirement.name in cell.settings.ignore_bounds]

    declared = declare_plainly(cell, needs, project)
    installation = dataclasses.replace(
        declared.installation, local=tuple(installs.values()), history=history or declared.installation.history
    )
    if project and not project.name:  # Poetry's package-mode = false needs no name, and nothing can install it
        installation = dataclasses.replace(installation, folder=None)
    return dataclasses.replace(
        declared,
        installation=installation,
        ignored=(*declared.ignored, *lifted),
        overrides=tuple(_unbounded(one) if one in lifted else one for one in overrides),
        excluded=tuple(sorted(set(excluded) - {"", project.name if project else ""})),
        sources=tuple(sorted(item for item in collected.sources.items() if not cell.get_options(item[0]).index)),
        unisolated=tuple(sorted(set(collected.unisolated))),
        warnings=tuple(dict.fromkeys([*warnings, *_left_to_the_matrix(cell, collected)])),
        locked=lock,
        cuda=collected.cuda,
    )


def _build_needs(cell: Cell, package: Metadata) -> tuple[bool, list[Dependency]]:
    """Return whether the package is built in isolation, and if not, what the cell needs to build it."""
    requires = package.build.requires
    building = [parse_dependency(text, package.origin) for text in requires or ("setuptools",)]
    # Code that compiles against the framework must see the cell's own, and a bare setup.py may import anything.
    isolated = requires is not None and all(one.requirement.name != cell.framework for one in building)
    if isolated or INSTALL_PROJECT not in cell.settings.install:
        return isolated, []
    return isolated, [*building, parse_dependency("wheel", package.origin)]


def _unbounded(dependency: Dependency) -> Dependency:
    requirement = copy.copy(dependency.requirement)
    requirement.specifier, requirement.url = SpecifierSet(), None
    return dependency._replace(requirement=requirement)


def _at_locked_commit(dependency: Dependency, lock: ProjectLock | None) -> Dependency:
    requirement = copy.copy(dependency.requirement)
    commit = lock.commit_of(requirement.name) if lock else None
    if not (commit and requirement.url and requirement.url.startswith("git+")):
        return dependency
    requirement.url = str(dataclasses.replace(GitSource.parse(requirement.url), revision=commit))
    return dependency._replace(requirement=requirement)


def _left_to_the_matrix(cell: Cell, collected: Collector) -> Iterator[str]:
    """Warn about what the project asks for and only the matrix can set."""
    if unset := [name for name in collected.env if name not in cell.env]:
        yield f"the project sets {join_names(unset)} for its tests, but the matrix does not; add that to env"
    torch = [one.requirement for one in collected.dependencies if one.requirement.name == "torch"]
    if collected.cuda and torch and "cuda" not in cell.axes:
        pins = [bound.version for requirement in torch for bound in requirement.specifier if bound.operator == "=="]
        release = (
            find_release("torch", pins[0].removesuffix(".*")) if pins and "." in pins[0].removesuffix(".*") else None
        )
        if not release or release.default_cuda != collected.cuda:
            yield f'the project asks for a build of torch that the matrix does not; set cuda = "{collected.cuda}"'
