"""What is asked of the resolver, and what it answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation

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
class Inputs:
    """All that a resolution depends on. While these stay the same, so does the lock."""

    target: Target
    requires: tuple[str, ...]
    without: tuple[str, ...] = ()
    index: str | None = None  # the framework's own, such as "pytorch/cu126"


@dataclass(frozen=True)
class Pin:
    name: str
    version: str
    index: str | None = None
    # SHA-256 by wheel tag, or under SOURCE for a package that has no wheel for the target.
    files: Mapping[str, str] = field(default_factory=dict, hash=False)

    def __str__(self) -> str:
        return f"{self.name}=={self.version}" + (f" from {self.index}" if self.index else "")

    @property
    def requirement(self) -> str:
        return " ".join([f"{self.name}=={self.version}", *(f"--hash=sha256:{h}" for h in sorted(self.files.values()))])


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

    @property
    def versions(self) -> dict[str, str]:
        return {pin.name: pin.version for pin in self.pins}
