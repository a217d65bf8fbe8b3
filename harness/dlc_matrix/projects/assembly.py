"""Adapts the collected dependencies to one cell, and works out how its local packages are installed."""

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
from dlc_matrix.projects.files import report_malformed
from dlc_matrix.projects.model import (
    DeclaredDependencies,
    Dependency,
    Installation,
    LocalInstall,
    Metadata,
    ProjectError,
    ProjectLock,
    parse_dependency,
)
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import join_names


def split_project(project: str | None) -> tuple[str | None, list[str]]:
    """Split the value of `project` into its directory and extras."""
    directory, _, extras = (project or "").rstrip("]").partition("[")
    return directory or None, extras.split(",") if extras else []


def add_local_dependencies(collector: Collector, *, project: str | None = None, skipped: str | None = None) -> None:
    """Add the dependencies of every local package. They may name further local packages, or extras of these."""
    done: set[tuple[str, tuple[str, ...]]] = set()
    while package := next(
        (
            candidate
            for candidate in collector.local
            if candidate.path != skipped and (candidate.path, candidate.extras) not in done
        ),
        None,
    ):
        done.add((package.path, package.extras))
        try:
            metadata = collector.load_metadata(package.path)
        except ProjectError as error:
            if package.path != "." or project == ".":
                raise
            # A matrix may install the code with its own `install` command, because its backend cannot be run here.
            collector.warn(package.origin, f"the project is not installed: {error.message}")
            collector.local[:] = [other for other in collector.local if other.path != "."]
            continue
        with report_malformed(metadata.origin):
            pyproject.add_extras(collector, collector.root / package.path, metadata, package.extras)
        for requirement in (dependency.requirement for dependency in collector.dependencies):
            if requirement.name == metadata.name and collector.interpreter.matches(requirement.marker):
                extras = tuple(sorted(map(canonicalize_name, requirement.extras)))
                if extras and package._replace(extras=extras) not in collector.local:
                    collector.local.append(package._replace(extras=extras))


def apply_cell_settings(
    cell: Cell, dependencies: Sequence[Dependency], project: Metadata | None
) -> DeclaredDependencies:
    """Apply the cell's own settings to a list of dependencies and its project."""
    installation = Installation(history=".git" in cell.settings.copy)
    if project:
        isolated, build_dependencies = _get_build_dependencies(cell, project)
        dependencies = [*dependencies, *build_dependencies]
        history = installation.history or project.build.version_from_git
        installation = Installation(split_project(cell.settings.project)[0], isolated, history)
    ignored = [dependency for dependency in dependencies if dependency.requirement.name in cell.settings.ignore_bounds]
    dependencies = [
        _remove_bounds(dependency) if dependency in ignored else dependency
        for dependency in dependencies
        if dependency.requirement.name not in cell.absent
    ]
    return DeclaredDependencies(tuple(dependencies), tuple(ignored), project, installation)


def build_declaration(cell: Cell, collected: Collector, lock: ProjectLock | None) -> DeclaredDependencies:
    """Return everything that the project declares for this cell."""
    directory = split_project(cell.settings.project)[0]
    project = collected.load_metadata(directory) if directory else None
    dependencies, warnings = list(collected.dependencies), list(collected.list_warnings())
    excluded, installs, history = list(collected.excluded), {}, False
    for package in collected.local:
        metadata = collected.load_metadata(package.path)
        excluded.append(metadata.name)
        if package.path == directory or not (package.install and metadata.build.is_package):
            continue
        if metadata.name in cell.axes:
            warnings.append(f"{package.origin}: the matrix sets {metadata.name}, so {package.path} is not installed")
            continue
        isolated, build_dependencies = _get_build_dependencies(cell, metadata)
        dependencies += build_dependencies
        history = history or metadata.build.version_from_git
        installs[package.path] = LocalInstall(package.path, isolated, package.editable)
    if installs and INSTALL_PROJECT not in cell.settings.install:
        warnings.append(f"install replaces the command that installs {join_names(installs)}; extend-install keeps it")
    excluded = [name for name in excluded if name not in cell.axes]
    dependencies = [
        _pin_to_locked_commit(dependency, lock)
        for dependency in dict.fromkeys(dependencies)
        if dependency.requirement.name not in excluded
    ]
    overrides = [
        _pin_to_locked_commit(dependency, lock)
        for dependency in collected.overrides
        if dependency.requirement.name not in excluded
    ]
    ignored_overrides = [
        dependency for dependency in overrides if dependency.requirement.name in cell.settings.ignore_bounds
    ]

    declared = apply_cell_settings(cell, dependencies, project)
    installation = dataclasses.replace(
        declared.installation, local=tuple(installs.values()), history=history or declared.installation.history
    )
    # A Poetry project with package-mode = false may have no name, and it cannot be installed.
    if project and not project.name:
        installation = dataclasses.replace(installation, directory=None)
    return dataclasses.replace(
        declared,
        installation=installation,
        ignored=(*declared.ignored, *ignored_overrides),
        overrides=tuple(
            _remove_bounds(dependency) if dependency in ignored_overrides else dependency for dependency in overrides
        ),
        excluded=tuple(sorted(set(excluded) - {"", project.name if project else ""})),
        sources=tuple(sorted(item for item in collected.sources.items() if not cell.get_options(item[0]).index)),
        unisolated=tuple(sorted(set(collected.unisolated))),
        warnings=tuple(dict.fromkeys([*warnings, *_warn_of_matrix_only_settings(cell, collected)])),
        locked=lock,
        cuda=collected.cuda,
    )


def _get_build_dependencies(cell: Cell, package: Metadata) -> tuple[bool, list[Dependency]]:
    """Return whether the package is built in isolation, and if not, what the cell needs to build it."""
    requires = package.build.requires
    build_dependencies = [parse_dependency(text, package.origin) for text in requires or ("setuptools",)]
    # Code that compiles against the framework needs the cell's copy of it, and a bare setup.py may import anything.
    isolated = requires is not None and all(
        dependency.requirement.name != cell.framework for dependency in build_dependencies
    )
    if isolated or INSTALL_PROJECT not in cell.settings.install:
        return isolated, []
    return isolated, [*build_dependencies, parse_dependency("wheel", package.origin)]


def _remove_bounds(dependency: Dependency) -> Dependency:
    requirement = copy.copy(dependency.requirement)
    requirement.specifier, requirement.url = SpecifierSet(), None
    return dependency._replace(requirement=requirement)


def _pin_to_locked_commit(dependency: Dependency, lock: ProjectLock | None) -> Dependency:
    requirement = copy.copy(dependency.requirement)
    commit = lock.find_commit(requirement.name) if lock else None
    if not (commit and requirement.url and requirement.url.startswith("git+")):
        return dependency
    requirement.url = str(dataclasses.replace(GitSource.parse(requirement.url), revision=commit))
    return dependency._replace(requirement=requirement)


def _warn_of_matrix_only_settings(cell: Cell, collected: Collector) -> Iterator[str]:
    """Warn about what the project asks for and only the matrix can set."""
    if unset := [name for name in collected.env if name not in cell.env]:
        yield f"the project sets {join_names(unset)} for its tests, but the matrix does not; add that to env"
    torch = [dependency.requirement for dependency in collected.dependencies if dependency.requirement.name == "torch"]
    if collected.cuda and torch and "cuda" not in cell.axes:
        pins = [bound.version for requirement in torch for bound in requirement.specifier if bound.operator == "=="]
        release = (
            find_release("torch", pins[0].removesuffix(".*")) if pins and "." in pins[0].removesuffix(".*") else None
        )
        if not release or release.default_cuda != collected.cuda:
            yield f'the project asks for a build of torch that the matrix does not; set cuda = "{collected.cuda}"'
