"""Version limits that packages have but do not declare in their metadata."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import Specifier, SpecifierSet
from packaging.version import Version

from dlc_matrix.catalog.tables import read_table

_OPPOSITE_OPERATORS = {"<": ">=", ">=": "<", "==": "!="}


@dataclass(frozen=True)
class Limit:
    """When `package` matches `when`, `limited` only works if it matches `allowed`."""

    package: str
    when: str  # This must be a single clause, so that it can be negated.
    limited: str
    allowed: str
    reason: str
    # A companion, such as torchvision, is built for one release of a framework and always follows it.
    companion: bool = False

    @property
    def requirement(self) -> str:
        return self.limited + self.allowed

    @property
    def avoidance(self) -> str:
        """The requirement that keeps `package` to the releases which do not have this limit."""
        clause = Specifier(self.when)
        return f"{self.package}{_OPPOSITE_OPERATORS[clause.operator]}{clause.version}"

    def allows(self, version: str) -> bool:
        return _matches(version, self.allowed)


def find_limits(versions: Mapping[str, str]) -> list[Limit]:
    """Return the limits that these releases put on other packages."""
    return [
        limit
        for package, version in versions.items()
        for limit in _load_limits().get(package, ())
        if _matches(version, limit.when)
    ]


@cache
def find_limiting_packages(name: str) -> frozenset[str]:
    limits = (limit for of_package in _load_limits().values() for limit in of_package)
    return frozenset(limit.package for limit in limits if limit.limited == name)


@cache
def find_companions(framework: str | None) -> frozenset[str]:
    return frozenset(row["companion"] for row in read_table("companions") if row["framework"] == framework)


@cache
def _load_limits() -> dict[str, list[Limit]]:
    limits = [
        Limit(row["package"], row["when"], row["limited"], row["allowed"], row["reason"])
        for row in read_table("limits")
    ]
    limits += [
        Limit(row["framework"], row["when"], row["companion"], row["allowed"], "they are released together", True)
        for row in read_table("companions")
    ]
    by_package: dict[str, list[Limit]] = {}
    for limit in [*limits, *_derive_transformers_limits()]:
        by_package.setdefault(limit.package, []).append(limit)
    return by_package


def _derive_transformers_limits() -> list[Limit]:
    """transformers declares the torch version that it needs only in an extra, which few projects install."""
    limits = []
    needed = Version("0")
    for row in read_table("transformers"):
        if row["torch"].startswith(">=") and (floor := Version(row["torch"].removeprefix(">="))) > needed:
            if needed != Version("0"):
                reason = f"later releases need torch {floor}"
                limits.append(Limit("torch", f"<{floor}", "transformers", f"<{row['version']}", reason))
            needed = floor
    return limits


@cache
def _matches(version: str, specifier: str) -> bool:
    return SpecifierSet(specifier).contains(version, prereleases=True)
