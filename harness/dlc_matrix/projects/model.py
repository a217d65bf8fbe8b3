"""The values that the project readers return."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packaging.markers import Marker
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from dlc_matrix.errors import BuildError, CellError
from dlc_matrix.host.network import mask_logins
from dlc_matrix.projects.markers import Interpreter
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.text import suggest_choice


class ProjectError(BuildError):
    """The matrix names something that the project does not have, or that cannot be read."""

    def __init__(self, message: str) -> None:
        super().__init__(ReasonCode.BAD_PROJECT, message)


class Dependency(NamedTuple):
    requirement: Requirement
    origin: str
    # A constraint limits the package's version, but does not cause it to be installed.
    constraint: bool = False


def parse_dependency(text: str, origin: str, *, constraint: bool = False) -> Dependency:
    try:
        requirement = Requirement(text)
        requirement.name = canonicalize_name(requirement.name)
        if requirement.url and requirement.url.startswith("git+"):
            requirement.url = str(GitSource.parse(requirement.url))
        elif requirement.url and not re.fullmatch(r"https?://[^/@]+/\S+", requirement.url):
            raise ValueError("a URL must be http, https or git, without credentials; install others with `install`")
    except InvalidRequirement:
        fix = 'use pip\'s syntax, such as "numpy>=1.26" or "NAME @ URL"'
        raise ProjectError(f'{origin}: "{mask_logins(text)}" is not a requirement; {fix}') from None
    except ValueError as error:
        raise ProjectError(f"{origin}: {error}") from None
    return Dependency(requirement, origin, constraint)


class Source(NamedTuple):
    entry: str  # A value for `requirements`.
    name: str  # A name such as "test" or "docs", or "" for the runtime dependencies.


class PackageSource(NamedTuple):
    """Where a project takes one package from, instead of the default index."""

    package: str
    # The source applies only if this marker, extra and group match.
    marker: str | None = None
    extra: str | None = None
    group: str | None = None
    # The URL of a package or an index, or a path relative to the project. It is empty if it could not be found.
    address: str = ""
    index_name: str | None = None
    flat: bool = False  # Whether the index is a single page of links.
    editable: bool = False
    install: bool = True


class LocalPackage(NamedTuple):
    """A directory or wheel in the repository that is required as a package."""

    path: str
    extras: tuple[str, ...]
    origin: str
    editable: bool
    install: bool  # If this is false, only its dependencies are installed.


class LocalInstall(NamedTuple):
    path: str
    isolated: bool
    editable: bool


@dataclass(frozen=True)
class BuildSystem:
    requires: tuple[str, ...] | None  # This is None for a bare setup.py.
    version_from_git: bool
    # False where the project tells uv, Poetry or PDM to install only its dependencies.
    is_package: bool = True


@dataclass(frozen=True)
class Metadata:
    name: str
    python: str
    # The requirements of each extra. Those that always apply are under "".
    requires: dict[str, list[str]]
    build: BuildSystem
    origin: str
    warnings: tuple[str, ...] = ()
    cuda: str | None = None  # The CUDA version of the torch build that it asks for.

    def check_extras(self, extras: Sequence[str]) -> None:
        for extra in extras:
            if extra not in self.requires:
                known = sorted(filter(None, self.requires))
                fix = suggest_choice(extra, known) if known else "it has none"
                raise ProjectError(f'{self.origin} has no extra "{extra}"; {fix}')

    def is_itself(self, requirement: str) -> bool:
        return canonicalize_name(re.split(r"[^\w.-]", requirement.strip())[0]) == self.name

    def list_dependencies(self, extras: Sequence[str]) -> list[Dependency]:
        """Return the dependencies with these extras, and with any that they include, as in all = ["project[a,b]"]."""
        found, pending = [], ["", *extras]
        for extra in pending:
            self.check_extras([extra])
            for dependency in (parse_dependency(text, self.origin) for text in self.requires[extra]):
                if dependency.requirement.name != self.name:
                    found.append(dependency)
                    continue
                pending += [
                    name
                    for name in map(canonicalize_name, sorted(dependency.requirement.extras))
                    if name not in pending
                ]
        return found


@dataclass(frozen=True)
class ProjectInfo:
    """What one entry of `requirements` declares."""

    dependencies: tuple[Dependency, ...] = ()
    python: str = ""  # A version specifier.
    cuda: str | None = None  # A value such as "12.1" or "cpu".
    indexes: Mapping[str, str] = field(default_factory=dict)
    extras: tuple[str, ...] = ()  # The extras of the project that this entry asks for.
    env: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


class LockedPackage(NamedTuple):
    name: str
    version: str | None
    markers: tuple[Marker, ...]  # The entry applies if there are no markers, or if any of them matches.
    python: str  # A version specifier.
    commit: str | None


@dataclass(frozen=True)
class ProjectLock:
    """The project's own lock file."""

    path: str
    packages: tuple[LockedPackage, ...] = field(default=(), repr=False)
    # The extras and groups that its markers may test for.
    selections: frozenset[str] = field(default=frozenset(), repr=False)

    def versions(self, python: str, platform: str) -> dict[str, str]:
        """Return the public version of each package that the lock has for this Python on Linux."""
        interpreter = Interpreter(python, platform)
        selected = {"extras": self.selections, "dependency_groups": self.selections}
        matching = [
            (SpecifierSet(package.python).contains(interpreter.full_version), Version(package.version), package.name)
            for package in self.packages
            if package.version and any(interpreter.matches(marker, **selected) for marker in package.markers or (None,))
        ]
        # If several releases of a package remain, the newest that supports this Python comes last.
        return {name: str(version) for _, version, name in sorted(matching)}

    def find_commit(self, name: str) -> str | None:
        return next((package.commit for package in self.packages if package.name == name and package.commit), None)


@dataclass(frozen=True)
class Installation:
    """How the code under test is installed in a cell."""

    directory: str | None = None  # The project's directory, if it is installed.
    isolated: bool = True
    # Whether git's tags and commits are copied too, for example because the version is computed from them.
    history: bool = False
    # Other packages in the copied code, which are installed before the project.
    local: tuple[LocalInstall, ...] = ()


@dataclass(frozen=True)
class DeclaredDependencies:
    """Everything that the code under test declares for one cell."""

    dependencies: tuple[Dependency, ...] = ()
    # The original requirements whose bounds `ignore-bounds` removed.
    ignored: tuple[Dependency, ...] = ()
    project: Metadata | None = None
    installation: Installation = field(default_factory=Installation)
    # These replace every other requirement on the same package.
    overrides: tuple[Dependency, ...] = ()
    # Packages that are never locked, even if another package asks for them.
    excluded: tuple[str, ...] = ()
    # Each package that must come from one index, with the name of that index.
    sources: tuple[tuple[str, str], ...] = ()
    # Packages that are built without build isolation.
    unisolated: tuple[str, ...] = ()
    # Sentences about declarations that the cell does not follow.
    warnings: tuple[str, ...] = ()
    # Set when the cell has resolution = "locked".
    locked: ProjectLock | None = None
    cuda: str | None = None  # The CUDA version of the torch build that the project asks for.
    # Set if the project can only be read as release 0.1.0 read it. Only a lock from that release can then be used.
    error: CellError | None = None

    @property
    def origins(self) -> dict[str, str]:
        """Where each requirement is first declared."""
        return {str(dependency.requirement): dependency.origin for dependency in reversed(self.dependencies)}

    @property
    def packages_with_lower_bound(self) -> set[str]:
        """Only these can be lowered, because the first release of any other package is unlikely to work."""
        bounds = (
            (dependency.requirement.name, bound)
            for dependency in self.dependencies
            for bound in dependency.requirement.specifier
        )
        return {name for name, bound in bounds if bound.operator in (">=", ">", "~=", "==")}

    def list_requirements(self, *, constraints: bool) -> tuple[str, ...]:
        return tuple(
            sorted(
                {
                    str(dependency.requirement)
                    for dependency in self.dependencies
                    if dependency.constraint == constraints
                }
            )
        )

    def list_ignored_bounds(self, versions: Mapping[str, str]) -> tuple[str, ...]:
        """Return the ignored bounds that these versions do not satisfy."""
        broken = [
            f"{name}{dependency.requirement.specifier} ({dependency.origin})"
            for dependency in self.ignored
            if (name := dependency.requirement.name) in versions
            and not dependency.requirement.specifier.contains(versions[name], prereleases=True)
        ]
        return tuple(dict.fromkeys(broken))
