"""The bounds that the code under test puts on the packages of a cell."""

from collections.abc import Iterable
from dataclasses import dataclass

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.limits import find_companions
from dlc_matrix.locking.model import Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.versions import get_lower_bounds, satisfies
from dlc_matrix.projects.model import DeclaredDependencies, Dependency, ProjectError


@dataclass(frozen=True)
class Bounds:
    """What the project declares about one package."""

    dependencies: tuple[Dependency, ...]

    @property
    def specifier(self) -> str:
        return join_specifiers(str(dependency.requirement.specifier) for dependency in self.dependencies)

    @property
    def has_url(self) -> bool:
        return any(dependency.requirement.url for dependency in self.dependencies)

    @property
    def exact(self) -> str | None:
        """The version, if the project allows only one."""
        pins = (
            clause.version
            for clause in SpecifierSet(self.specifier)
            if clause.operator == "==" and "*" not in clause.version
        )
        return next(pins, None)

    def list_unmet(self, version: str) -> list[str]:
        """Return the requirements that this version does not meet."""
        return [
            str(dependency.requirement)
            for dependency in self.dependencies
            if not satisfies(version, str(dependency.requirement.specifier))
        ]


def find_bounds(declared: DeclaredDependencies, name: str, target: Target | None) -> Bounds:
    """Return the project's bounds on a package. Without a target, requirements that have a marker are ignored."""
    overrides = [
        dependency
        for dependency in declared.overrides
        if dependency.requirement.name == name and applies_to(dependency, target)
    ]
    needs = [
        dependency
        for dependency in declared.dependencies
        if dependency.requirement.name == name and applies_to(dependency, target)
    ]
    return Bounds(tuple(overrides or needs))


def get_ignored_lower_bound(declared: DeclaredDependencies, name: str, target: Target) -> str:
    """Return the lower bound that `ignore-bounds` removed. "oldest" still starts from that bound."""
    ignored = (
        dependency
        for dependency in declared.ignored
        if dependency.requirement.name == name and applies_to(dependency, target)
    )
    return join_specifiers(get_lower_bounds(str(dependency.requirement.specifier)) for dependency in ignored)


def require_lower_bounds(cell: Cell, declared: DeclaredDependencies) -> None:
    """Reject "oldest" for a package without a lower bound, because its very first release is unlikely to work."""
    stated = (*declared.dependencies, *declared.overrides, *declared.ignored)
    for name, spec in cell.packages.items():
        if not spec.oldest or get_lower_bounds(spec.specifier) or name in find_companions(cell.framework):
            continue
        requirements = [dependency.requirement for dependency in stated if dependency.requirement.name == name]
        if not any(requirement.url or get_lower_bounds(str(requirement.specifier)) for requirement in requirements):
            place = cell.places.get(name, "the matrix")
            raise ProjectError(
                f'{place}: {name} is "{spec.text}", but nothing gives it a lower bound; '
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
