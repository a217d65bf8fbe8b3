"""The bounds that the code under test puts on the packages of a cell."""

from collections.abc import Iterable
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.limits import find_companions
from dlc_matrix.locking.model import Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.versions import get_lower_bounds, satisfies
from dlc_matrix.projects.model import Declared, Dependency, Undeclared


@dataclass(frozen=True)
class Bounds:
    """What the project declares about one package."""

    dependencies: tuple[Dependency, ...]

    @property
    def specifier(self) -> str:
        return join_specifiers(str(one.requirement.specifier) for one in self.dependencies)

    @property
    def has_url(self) -> bool:
        return any(one.requirement.url for one in self.dependencies)

    @property
    def exact(self) -> str | None:
        """The version, if the project allows only one."""
        pins = (one.version for one in SpecifierSet(self.specifier) if one.operator == "==" and "*" not in one.version)
        return next(pins, None)

    def excluding(self, version: str) -> list[str]:
        """Return the requirements that this version does not meet."""
        return [
            str(one.requirement) for one in self.dependencies if not satisfies(version, str(one.requirement.specifier))
        ]


def find_bounds(declared: Declared, name: str, target: Target | None) -> Bounds:
    """Without a target, only the requirements that have no marker count."""
    overrides = [one for one in declared.overrides if one.requirement.name == name and applies_to(one, target)]
    needs = [one for one in declared.needs if one.requirement.name == name and applies_to(one, target)]
    return Bounds(tuple(overrides or needs))


def get_ignored_lower_bound(declared: Declared, name: str, target: Target) -> str:
    """Return the lower bound that `ignore-bounds` lifted. "oldest" still starts from it."""
    ignored = (one for one in declared.ignored if one.requirement.name == name and applies_to(one, target))
    return join_specifiers(get_lower_bounds(str(one.requirement.specifier)) for one in ignored)


def require_lower_bounds(cell: Cell, declared: Declared) -> None:
    """Refuse "oldest" for a package with no lower bound, whose first release nobody claims to support."""
    stated = (*declared.needs, *declared.overrides, *declared.ignored)
    for name, wanted in cell.packages.items():
        if not wanted.oldest or get_lower_bounds(wanted.specifier) or name in find_companions(cell.framework):
            continue
        requirements = [one.requirement for one in stated if one.requirement.name == name]
        if not any(requirement.url or get_lower_bounds(str(requirement.specifier)) for requirement in requirements):
            place = cell.places.get(name, "the matrix")
            raise Undeclared(
                f'{place}: {name} is "{wanted.text}", but nothing gives it a lower bound; '
                f'add one to the project\'s dependencies, as in "{name}>=1.0", or write it here, as in "oldest>=1.0"'
            )


def applies_to(dependency: Dependency, target: Target | None) -> bool:
    marker = dependency.requirement.marker
    if marker is None:
        return True
    if target is None:
        return False
    environment = {
        "implementation_name": "cpython",
        "os_name": "posix",
        "platform_machine": target.platform,
        "platform_python_implementation": "CPython",
        "platform_system": "Linux",
        "python_full_version": target.python,
        "python_version": ".".join(target.python.split(".")[:2]),
        "sys_platform": "linux",
    }
    return marker.evaluate(environment)


def join_specifiers(specifiers: Iterable[str]) -> str:
    return ",".join(dict.fromkeys(clause for specifier in specifiers for clause in specifier.split(",") if clause))
