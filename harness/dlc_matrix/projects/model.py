"""The values that the project readers return."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from dlc_matrix.errors import BuildProblem
from dlc_matrix.support.git_source import GitSource
from dlc_matrix.support.text import suggestion


class Undeclared(BuildProblem):
    """The matrix names something that the code does not have, or that cannot be read."""

    def __init__(self, message: str) -> None:
        super().__init__("bad-project", message)


class Dependency(NamedTuple):
    requirement: Requirement
    origin: str
    # It bounds the package without asking for it.
    constraint: bool = False


def parse_dependency(text: str, origin: str, *, constraint: bool = False) -> Dependency:
    try:
        requirement = Requirement(text)
        requirement.name = canonicalize_name(requirement.name)
        if requirement.url and requirement.url.startswith("git+"):
            requirement.url = str(GitSource.parse(requirement.url))
        elif requirement.url and not re.fullmatch(r"https?://[^/@]+/\S+", requirement.url):
            raise ValueError("an address must be http, https or git, without a login; install others with `install`")
    except InvalidRequirement:
        fix = "write an address as NAME @ ADDRESS, and install a folder with `project` or `install`"
        raise Undeclared(f'{origin}: "{text}" is not a requirement; {fix}') from None
    except ValueError as error:
        raise Undeclared(f"{origin}: {error}") from None
    return Dependency(requirement, origin, constraint)


@dataclass(frozen=True)
class BuildSystem:
    requires: tuple[str, ...] | None  # None for a bare setup.py
    version_from_git: bool


@dataclass(frozen=True)
class Metadata:
    name: str
    python: str
    # By extra, with "" for what it always needs.
    requires: dict[str, list[str]]
    build: BuildSystem
    origin: str

    def needs(self, extras: Sequence[str]) -> list[Dependency]:
        """With the extras that those take in turn, as in all = ["project[a,b]"]."""
        found, wanted = [], ["", *extras]
        for extra in wanted:
            if extra not in self.requires:
                known = sorted(filter(None, self.requires))
                fix = suggestion(extra, known) if known else "it has none"
                raise Undeclared(f'{self.origin} has no extra "{extra}"; {fix}')
            for one in (parse_dependency(text, self.origin) for text in self.requires[extra]):
                if one.requirement.name != self.name:
                    found.append(one)
                    continue
                wanted += [
                    name for name in map(canonicalize_name, sorted(one.requirement.extras)) if name not in wanted
                ]
        return found


@dataclass(frozen=True)
class ProjectInfo:
    """What one entry of `requirements` gives."""

    dependencies: tuple[Dependency, ...] = ()
    python: str = ""  # a specifier
    cuda: str | None = None  # such as "12.1" or "cpu"
    indexes: Mapping[str, str] = field(default_factory=dict)
    extras: tuple[str, ...] = ()  # the extras of the project that this entry asks for
    env: Mapping[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class ProjectLock:
    """The project's own lock file."""

    path: str

    def versions(self, python: str, platform: str) -> dict[str, str]:
        """Return the public version of each package that the lock has for this Python on Linux."""
        return {}


@dataclass(frozen=True)
class Installation:
    folder: str | None = None  # of the project
    isolated: bool = True
    # It takes its version from git, so the tags and commits travel with the code.
    history: bool = False


@dataclass(frozen=True)
class Declared:
    needs: tuple[Dependency, ...] = ()
    # What `ignore-bounds` set aside.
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
    # What the project declares and the cell does not honour.
    warnings: tuple[str, ...] = ()
    # Set when the cell has resolution = "locked".
    locked: ProjectLock | None = None

    @property
    def origins(self) -> dict[str, str]:
        return {str(one.requirement): one.origin for one in reversed(self.needs)}

    @property
    def with_floor(self) -> set[str]:
        """The packages that have a lower bound. The oldest release of any other is nobody's claim."""
        bounds = ((one.requirement.name, bound) for one in self.needs for bound in one.requirement.specifier)
        return {name for name, bound in bounds if bound.operator in (">=", ">", "~=", "==")}

    def texts(self, *, constraints: bool) -> tuple[str, ...]:
        return tuple(sorted({str(one.requirement) for one in self.needs if one.constraint == constraints}))

    def overridden(self, versions: Mapping[str, str]) -> tuple[str, ...]:
        """The bounds that these versions are outside of."""
        broken = [
            f"{name}{one.requirement.specifier} ({one.origin})"
            for one in self.ignored
            if (name := one.requirement.name) in versions
            and not one.requirement.specifier.contains(versions[name], prereleases=True)
        ]
        return tuple(dict.fromkeys(broken))
