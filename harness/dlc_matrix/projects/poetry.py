"""Reads Poetry's dependency groups."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.projects import poetry_tables, pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import read_optional_toml, read_toml, strings_at, table_at
from dlc_matrix.projects.model import Source


def find(root: Path) -> Iterator[Source]:
    poetry = table_at(read_optional_toml(root, root / pyproject.FILE), "tool", "poetry")
    for name, dependencies in poetry_tables.groups_in(poetry).items():
        if dependencies or "include-groups" in table_at(poetry, "group", name):
            yield Source(f"{pyproject.FILE}:{name}", name)


def read(into: Collector, path: Path, selector: str) -> bool:
    if path.name != pyproject.FILE:
        return False
    poetry = table_at(read_toml(into.root, path), "tool", "poetry")
    groups = poetry_tables.groups_in(poetry)
    pending = [str(canonicalize_name(selector))]
    if pending[0] not in groups:
        return False
    origin = f"{into.name_of(path)}:{selector}"
    for name in pending:
        included = strings_at(table_at(poetry, "group", name), "include-groups")
        pending += sorted(set(map(canonicalize_name, included)).difference(pending))
        if name not in groups:
            pyproject.add_group(into, path, name)
            continue
        warnings: list[str] = []
        texts = poetry_tables.to_requirements(groups[name], warnings)
        pyproject.add_requirements(into, path.parent, texts, origin, group=name)
        for warning in warnings:
            into.warn(origin, warning)
    return True
