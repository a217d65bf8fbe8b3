"""Reads Poetry's dependency groups."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.projects import poetry_tables, pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import get_strings, get_table, read_optional_toml, read_toml
from dlc_matrix.projects.model import Source


def find(root: Path) -> Iterator[Source]:
    poetry = get_table(read_optional_toml(root, root / pyproject.FILE), "tool", "poetry")
    for name, dependencies in poetry_tables.get_groups(poetry).items():
        if dependencies or "include-groups" in get_table(poetry, "group", name):
            yield Source(f"{pyproject.FILE}:{name}", name)


def read(collector: Collector, path: Path, selector: str) -> bool:
    if path.name != pyproject.FILE:
        return False
    poetry = get_table(read_toml(collector.root, path), "tool", "poetry")
    groups = poetry_tables.get_groups(poetry)
    pending = [str(canonicalize_name(selector))]
    if pending[0] not in groups:
        return False
    origin = f"{collector.get_name(path)}:{selector}"
    for name in pending:
        included = get_strings(get_table(poetry, "group", name), "include-groups")
        pending += sorted(set(map(canonicalize_name, included)).difference(pending))
        if name not in groups:
            pyproject.add_group(collector, path, name)
            continue
        warnings: list[str] = []
        texts = poetry_tables.to_requirements(groups[name], warnings)
        pyproject.add_requirements(collector, path.parent, texts, origin, group=name)
        for warning in warnings:
            collector.warn(origin, warning)
    return True
