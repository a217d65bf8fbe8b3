"""Which package a module, class, function, C++ namespace or shared library belongs to."""

import sys
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cache

from packaging.utils import canonicalize_name

from dlc_matrix.catalog.modules import list_providers
from dlc_matrix.catalog.tables import read_table

PYTHON = "python"
# The modules that only some of the supported Pythons have. Those that the harness's own Python has are known anyway.
_CHANGED_STANDARD_MODULES = (
    "asynchat asyncore audioop cgi chunk crypt distutils imghdr imp lib2to3 pipes smtpd sndhdr telnetlib"
)


@cache
def _list_owners(kind: str) -> tuple[tuple[str, str], ...]:
    rows = (row for row in read_table("owners") if row["kind"] == kind)
    return tuple((name, row["owner"]) for row in rows for name in row["names"].split())


def _find_owners(kind: str, name: str) -> list[str]:
    """Return the owners of a name. Exact entries take precedence over globs."""
    entries = _list_owners(kind)
    exact = [owner for pattern, owner in entries if pattern == name]
    return exact or [owner for pattern, owner in entries if "*" in pattern and fnmatchcase(name, pattern)]


def is_standard_module(module: str) -> bool:
    top = module.partition(".")[0]
    return top in sys.stdlib_module_names or top in _CHANGED_STANDARD_MODULES.split()


def is_known_module(module: str) -> bool:
    top = module.partition(".")[0]
    return bool(list_providers(top) or _find_owners("module", top))


def find_package(module: str) -> str:
    """Return the package that usually provides a dotted module. An unknown one is taken to have the module's name."""
    top, *rest = module.split(".")
    owners = _find_owners("module", ".".join([top, *rest[:1]])) or _find_owners("module", top) or list_providers(top)
    return owners[0] if owners else canonicalize_name(top.strip("_"))


def expand_alias(name: str) -> str:
    """Return the module that a conventional alias such as `np` stands for. Any other name is returned unchanged."""
    return next(iter(_find_owners("alias", name)), name)


def find_module_of(name: str, present: Collection[str]) -> str | None:
    """Return the module from which a well-known class or function is imported.

    If several packages have one of that name, a package in `present` is preferred.
    """
    modules = _find_owners("name", name)
    return next((module for module in modules if find_package(module) in present), modules[0] if modules else None)


def find_symbol_owner(symbol: str) -> str | None:
    """Return the package or system library that defines a C symbol, a C++ name or a symbol version."""
    return next(iter(_find_owners("symbol", symbol)), None)


def find_library_owner(library: str) -> str | None:
    return next(iter(_find_owners("library", library)), None)


def find_system_package(library: str) -> str | None:
    """Return the Debian package of a shared library that wheels often need."""
    return next(iter(_find_owners("apt", library)), None)
