"""The requests that are sent to the resolver, and the results that it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.projects.model import DeclaredDependencies
from dlc_matrix.util.git_source import GitSource

# The label of a source archive in `Pin.files`.
SOURCE = "source"


@dataclass(frozen=True)
class Target:
    """The interpreter and system that packages are resolved for."""

    platform: str
    glibc: str
    python: str  # This includes the patch number, because uv reads "3.6" as 3.6.0.
    as_of: str | None = None

    def __str__(self) -> str:
        # This text is part of the keys in matrix.lock, so changing it would make every lock stale.
        day = f", as of {self.as_of}" if self.as_of else ""
        return f"Python {self.python}, {self.platform}, glibc {self.glibc}{day}"


@dataclass(frozen=True)
class ResolveRequest:
    """Everything that a resolution depends on. A lock entry stays fresh for as long as its request is unchanged."""

    target: Target
    requires: tuple[str, ...]
    without: tuple[str, ...] = ()  # Packages that are left out, even if another package requires them.
    index: str | None = None  # The framework's own index, such as "pytorch/cu126".
    constraints: tuple[str, ...] = ()
    sources: tuple[tuple[str, str], ...] = ()  # Pairs of a package and the index that it must come from.
    # Packages that can be built only in the cell, so uv must not build them to read their dependencies.
    unisolated: tuple[str, ...] = ()
    lowest: tuple[str, ...] = ()  # Packages to resolve at their oldest compatible release.
    overrides: tuple[str, ...] = ()
    project_lock: str | None = None  # For resolution = "locked", a hash of the versions in the project's own lock.

    @property
    def nightly(self) -> bool:
        return "/nightly/" in (self.index or "")

    @property
    def may_fall_back(self) -> bool:
        """Whether the default index may be used if the framework's own index is unreachable."""
        return bool(self.index) and not self.nightly and self.index not in dict(self.sources).values()


@dataclass(frozen=True)
class Pin:
    """One package at an exact version, with the hashes of its files."""

    name: str
    version: str
    index: str | None = None
    # The SHA-256 of each wheel by its tags. If no wheel fits the target, that of the source archive is under SOURCE.
    files: Mapping[str, str] = field(default_factory=dict, hash=False)
    url: str | None = None  # The URL of a git commit or an archive, if the package does not come from an index.
    # The size of the download in bytes. It is known only right after a resolution, and only if the index gives it.
    size: int | None = field(default=None, compare=False, repr=False)

    def __str__(self) -> str:
        # This is how matrix.lock stores a pin.
        if self.url:
            return f"{self.name}=={self.version} @ {self.url}"
        if self.index:
            return f"{self.name}=={self.version} from {self.index}"
        return f"{self.name}=={self.version}"

    @property
    def git(self) -> GitSource | None:
        return GitSource.parse(self.url) if self.url and self.url.startswith("git+") else None

    @property
    def requirement(self) -> str:
        """The pin as a line of a requirements file, with its hashes."""
        release = f"{self.name} @ {self.url}" if self.url else f"{self.name}=={self.version}"
        return " ".join([release, *(f"--hash=sha256:{sha256}" for sha256 in sorted(self.files.values()))])


@dataclass(frozen=True)
class Conflict:
    culprits: tuple[str, ...]  # A minimal set of requirements that cannot all be met.
    detail: str


Pins = tuple[Pin, ...]


@dataclass(frozen=True)
class LockedCell:
    cell: Cell
    target: Target
    os: str
    cuda: str  # The CUDA version that the pinned framework was built for, or "cpu".
    pins: Pins
    deviations: tuple[Deviation, ...] = ()
    declared: DeclaredDependencies = field(default_factory=DeclaredDependencies)
    # Sentences about what influenced the versions, besides the matrix. Every report shows them.
    notes: tuple[str, ...] = ()
    # Sentences about versions that are known not to work, or that are not what the project asks for.
    warnings: tuple[str, ...] = ()
    # What the pins were resolved from, if they came from the resolver.
    request: ResolveRequest | None = field(default=None, compare=False, repr=False)

    @property
    def is_substitute(self) -> bool:
        """Whether the cell has another build of its framework because the framework's own index was unreachable."""
        index = self.request and self.request.index
        return bool(self.deviations and index and all(pin.index != index for pin in self.pins))

    @property
    def versions(self) -> dict[str, str]:
        return {pin.name: pin.version for pin in self.pins}

    @property
    def identities(self) -> dict[str, str]:
        """The version of each package. For a package from git, it is followed by the commit."""
        return {pin.name: pin.version + (f"@{pin.git.revision!s:.12}" if pin.git else "") for pin in self.pins}

    @property
    def releases(self) -> dict[str, str]:
        """The versions to verify after installation. Packages from git are omitted, since a new tag changes theirs."""
        return {pin.name: pin.version for pin in self.pins if not pin.git}


def list_index_releases(pins: Pins) -> dict[str, str]:
    """Return the versions of the packages that come from an index, without local labels such as +cu128."""
    return {pin.name: pin.version.partition("+")[0] for pin in pins if not pin.url}
