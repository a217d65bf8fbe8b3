"""Which package provides a module or a pytest feature, and how much its version matters to an ML project."""

import re
from collections.abc import Iterable
from enum import StrEnum
from functools import cache

from packaging.utils import canonicalize_name

from dlc_matrix.catalog.tables import read_table


class Role(StrEnum):
    FRAMEWORK = "framework"
    MODEL = "model"  # A library that models are written with, such as transformers.
    NUMERIC = "numeric"  # A library for arrays or classical models.
    COMMON = "common"  # A small package that tests often use without declaring it.
    OTHER = ""


@cache
def list_providers(module: str) -> tuple[str, ...]:
    """Return the packages that are known to provide a top-level module, the usual one first."""
    return tuple(row["package"] for row in read_table("modules") if row["module"] == module)


def find_provider(module: str, packages: Iterable[str]) -> str | None:
    """Return which of these packages provides the module. The table is tried first, and then similar names."""
    names = set(packages)
    candidates = [*list_providers(module), canonicalize_name(module)]
    if exact := next((name for name in candidates if name in names), None):
        return exact
    # This matches names such as python-box, pyro-ppl and google-cloud-storage.
    similar = re.compile(rf"(python-|py-?)?{re.escape(canonicalize_name(module))}(-.+|py)?")
    return None if list_providers(module) else next(filter(similar.fullmatch, sorted(names)), None)


@cache
def list_modules(package: str) -> tuple[str, ...]:
    known = tuple(row["module"] for row in read_table("modules") if row["package"] == package)
    return known or (package.replace("-", "_"),)


@cache
def get_role(package: str) -> Role:
    return next((Role(row["role"]) for row in read_table("modules") if row["package"] == package), Role.OTHER)


def list_packages_with_role(role: Role) -> list[str]:
    """Return the packages in the table's order, which starts with those whose releases break projects most often."""
    return [row["package"] for row in read_table("modules") if row["role"] == role]


def find_plugins(kind: str, names: Iterable[str]) -> set[str]:
    """Return the pytest plugins that add these options, settings, marks or fixtures."""
    used = set(names)

    def is_used(name: str) -> bool:
        # An option also matches the options that start with it, as --cov matches --cov-report.
        return name in used or (kind == "option" and any(option.startswith(f"{name}-") for option in used))

    return {row["package"] for row in read_table("pytest_plugins") if row["kind"] == kind and is_used(row["name"])}
