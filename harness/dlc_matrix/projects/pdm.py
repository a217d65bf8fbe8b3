"""Reads PDM's development dependencies."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.projects import pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import get_strings, get_table, read_optional_toml
from dlc_matrix.projects.model import Source


def _read_groups(root: Path, path: Path) -> dict[str, list[str]]:
    table = get_table(read_optional_toml(root, path), "tool", "pdm", "dev-dependencies")
    return {canonicalize_name(name): get_strings(table, name) for name in table}


def find(root: Path) -> Iterator[Source]:
    for name in _read_groups(root, root / pyproject.FILE):
        yield Source(f"{pyproject.FILE}:{name}", name)


def read(collector: Collector, path: Path, selector: str) -> bool:
    groups = _read_groups(collector.root, path) if path.name == pyproject.FILE else {}
    name = canonicalize_name(selector)
    if name in groups:
        pyproject.add_requirements(
            collector, path.parent, groups[name], f"{collector.get_name(path)}:{selector}", group=name
        )
    return name in groups
