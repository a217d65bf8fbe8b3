"""What is asked of the resolver, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.projects.model import Declared
from dlc_matrix.util.git_source import GitSource

SOURCE = "source"


@dataclass(frozen=True)
class Target:
    """The interpreter and system that packages must fit."""

    platform: str
    glibc: str
    python: str  # with its patch: to uv, "3.6" is 3.6.0
    as_of: str | None = None

    def __str__(self) -> str:
        day = f", as of {self.as_of}" if self.as_of else ""
        return f"Python {self.python}, {self.platform}, glibc {self.glibc}{day}"


@dataclass(frozen=True)
class ResolveRequest:
    """All that a resolution depends on. While these stay the same, so does the lock."""

    target: Target
    requires: tuple[str, ...]
    without: tuple[str, ...] = ()
    index: str | None = None  # the framework's own, such as "pytorch/cu126"
    constraints: tuple[str, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()  # a package, and the index that it must come from
    unisolated: tuple[str, ...] = ()  # built in the cell, and so never to learn what they need
    lowest: tuple[str, ...] = ()  # at their oldest release that fits
    overrides: tuple[str, ...] = ()
    project_lock: str | None = None  # a hash of its versions, for resolution = "locked"

    @property
    def nightly(self) -> bool:
        return "/nightly/" in (self.index or "")

    @property
    def may_fall_back(self) -> bool:
        """Whether the default index could stand in for the framework's own."""
        return bool(self.index) and not self.nightly and self.index not in dict(self.sources).values()


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    index: str | None = None
    # SHA-256 by wheel tag, or under SOURCE for a package that has no wheel for the target.
    files: Mapping[str, str] = field(default_factory=dict, hash=False)
    url: str | None = None  # of a commit or an archive, in place of an index
    # The size of the download in bytes. It is known only right after a resolution, and only if the index gives it.
    size: int | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        source = f" @ {self.url}" if self.url else f" from {self.index}" if self.index else ""
        return f"{self.name}=={self.version}{source}"

    @property
    def git(self) -> GitSource | None:
        return GitSource.parse(self.url) if self.url and self.url.startswith("git+") else None

    @property
    def requirement(self) -> str:
        release = f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"
        return " ".join([release, *(f"--hash=sha256:{h}" for h in sorted(self.files.values()))])


@dataclass(frozen=True)
class Conflict:
    culprits: tuple[str, ...]  # the fewest requirements that cannot be met together
    detail: str


Pins = tuple[Pin, ...]


@dataclass(frozen=True)
class LockedCell:
    cell: Cell
    target: Target
    os: str
    cuda: str  # what the pinned framework was built for, or "cpu"
    pins: Pins
    deviations: tuple[Deviation, ...] = ()
    declared: Declared = field(default_factory=Declared)
    # What decided the versions, besides the matrix. Every report shows these.
    notes: tuple[str, ...] = ()
    # What is wrong with the versions, or is not as the project asks.
    warnings: tuple[str, ...] = ()

    @property
    def versions(self) -> dict[str, str]:
        return {pin.name: pin.version for pin in self.pins}

    @property
    def identities(self) -> dict[str, str]:
        """The versions, with the commit of each that comes from git."""
        return {pin.name: pin.version + (f"@{pin.git.revision!s:.12}" if pin.git else "") for pin in self.pins}

    @property
    def releases(self) -> dict[str, str]:
        """The versions that must be installed. A commit's may change, as when it is tagged later."""
        return {pin.name: pin.version for pin in self.pins if not pin.git}
