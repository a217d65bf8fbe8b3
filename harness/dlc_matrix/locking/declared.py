"""What the code under test needs in a cell."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dlc_matrix.locking.metadata import Metadata
from dlc_matrix.locking.requirement_files import Need


@dataclass(frozen=True)
class Installation:
    folder: str | None = None  # of the project
    isolated: bool = True
    # It takes its version from git, so the tags and commits travel with the code.
    history: bool = False


@dataclass(frozen=True)
class Declared:
    needs: tuple[Need, ...] = ()
    # What `ignore-bounds` set aside.
    ignored: tuple[Need, ...] = ()
    project: Metadata | None = None
    installation: Installation = field(default_factory=Installation)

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
