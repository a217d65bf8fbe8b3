"""Reads PDM's development dependencies."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.projects import pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import read_optional_toml, strings_at, table_at
from dlc_matrix.projects.model import Source


def _groups(root: Path, path: Path) -> dict[str, list[str]]:
    table = table_at(read_optional_toml(root, path), "tool", "pdm", "dev-dependencies")
    return {canonicalize_name(name): strings_at(table, name) for name in table}


def find(root: Path) -> Iterator[Source]:
    for name in _groups(root, root / pyproject.FILE):
        yield Source(f"{pyproject.FILE}:{name}", name)


def read(into: Collector, path: Path, selector: str) -> bool:
    groups = _groups(into.root, path) if path.name == pyproject.FILE else {}
    name = canonicalize_name(selector)
    if name in groups:
        pyproject.add_requirements(into, path.parent, groups[name], f"{into.name_of(path)}:{selector}", group=name)
    return name in groups
