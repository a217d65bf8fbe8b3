"""Translates Poetry's tables into standard requirements, with poetry-core."""

import itertools
import os
import re
from collections.abc import Iterator
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name

from dlc_matrix.host.indexes import add_login
from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, as_list, get_table
from dlc_matrix.projects.model import PackageSource
from dlc_matrix.projects.uv import get_remote_url

_PYPI = "https://pypi.org/simple"


def get_groups(poetry: Table) -> dict[str, Table]:
    """Return each group's dependencies, with the older dev-dependencies table as part of "dev"."""
    groups = {
        str(canonicalize_name(name)): get_table(poetry, "group", name, "dependencies")
        for name in get_table(poetry, "group")
    }
    if older := get_table(poetry, "dev-dependencies"):
        groups["dev"] = {**older, **groups.get("dev", {})}
    return groups


def to_specifier(constraint: str, warnings: list[str], name: str) -> str:
    """Translate a constraint such as "^1.2" or "~1.16"."""
    # This is slow to import, and only Poetry projects need it.
    from poetry.core.constraints.version import parse_constraint

    parsed = parse_constraint(constraint)
    if parsed.is_any():
        return ""

    def plain(bound: object) -> str:
        """poetry-core writes <2 as <2.dev0, which to pip and uv would ask for pre-releases."""
        return str(bound) if "dev" in constraint else str(bound).replace(".dev0", "")

    try:
        return str(SpecifierSet(re.sub(r"^(?=\d)", "==", plain(parsed))))
    except InvalidSpecifier:
        ranges = parsed.flatten()
    # A standard specifier cannot say "or", so the alternatives become the range that covers them all.
    first, last, bounds = ranges[0], ranges[-1], []
    if first.min:
        bounds.append(f"{'>=' if first.include_min else '>'}{plain(first.min)}")
    if last.max:
        bounds.append(f"{'<=' if last.include_max else '<'}{plain(last.max)}")
    gaps = [(plain(below.max), plain(above.min)) for below, above in itertools.pairwise(ranges)]
    bounds += [f"!={start}" for start, end in gaps if start == end]
    if any(start != end for start, end in gaps):
        warnings.append(f'{name} = "{constraint}" is read as {",".join(bounds)}, which includes the versions between')
    return str(SpecifierSet(",".join(bounds)))


def _build_marker(name: str, entry: Table) -> str:
    from poetry.core.factory import Factory

    conditions: Table = {key: entry[key] for key in ("python", "platform", "markers") if key in entry}
    marker = Factory.create_dependency(name, conditions).marker.without_extras()
    if marker.is_any():
        return ""
    # Standard markers cannot say "never", so use a condition that is always false.
    return 'python_version < "0"' if marker.is_empty() else str(marker)


def _list_entries(dependencies: Table) -> Iterator[tuple[str, Table]]:
    for name, value in dependencies.items():
        if name.lower() != "python":
            for entry in as_list(value):
                yield canonicalize_name(name), {"version": entry} if isinstance(entry, str) else entry


def _find_extras_in_markers(entry: Table) -> list[str]:
    return [canonicalize_name(name) for name in re.findall(r"""extra\s*==\s*["'](.+?)["']""", entry.get("markers", ""))]


def _to_requirement(name: str, entry: Table, warnings: list[str]) -> str:
    extras = f"[{','.join(entry['extras'])}]" if entry.get("extras") else ""
    text = name + extras + to_specifier(entry.get("version", "*"), warnings, name)
    marker = _build_marker(name, entry)
    return f"{text}; {marker}" if marker else text


def to_requirements(dependencies: Table, warnings: list[str]) -> list[str]:
    """Translate a group. `list_package_sources` says where each package comes from."""
    return [_to_requirement(name, entry, warnings) for name, entry in _list_entries(dependencies)]


def group_requirements_by_extra(poetry: Table, warnings: list[str]) -> dict[str, list[str]]:
    members = {
        str(canonicalize_name(extra)): {canonicalize_name(re.split(r"[\[ <>=]", name)[0]) for name in names}
        for extra, names in get_table(poetry, "extras").items()
    }
    requires: dict[str, list[str]] = {extra: [] for extra in ("", *members)}
    for name, entry in _list_entries(get_table(poetry, "dependencies")):
        extras = _find_extras_in_markers(entry)
        if not extras:
            extras = [extra for extra in members if name in members[extra]] if entry.get("optional") else [""]
        for extra in extras:
            requires.setdefault(extra, []).append(_to_requirement(name, entry, warnings))
    return requires


def _get_source_url(source: Table) -> str:
    return add_login(source.get("url", _PYPI), source["name"], os.environ, prefix="POETRY_HTTP_BASIC_")


def list_package_sources(poetry: Table) -> Iterator[PackageSource]:
    indexes = {
        "pypi": _PYPI,
        **{source["name"].lower(): _get_source_url(source) for source in poetry.get("source", ())},
    }
    groups: dict[Any, Table] = {**get_groups(poetry), None: get_table(poetry, "dependencies")}
    for group, dependencies in groups.items():
        for name, entry in _list_entries(dependencies):
            if not entry.keys() & {"git", "url", "path", "file", "source"}:
                continue
            extra = next(iter(_find_extras_in_markers(entry)), None)
            source = PackageSource(name, _build_marker(name, entry), extra, group)
            if path := entry.get("path") or entry.get("file"):
                yield source._replace(address=path, editable=entry.get("develop", False))
            elif entry.keys() & {"git", "url"}:
                yield source._replace(address=get_remote_url(entry))
            else:
                yield source._replace(index_name=entry["source"], address=indexes.get(entry["source"].lower(), ""))


def apply_settings(collector: Collector, poetry: Table, origin: str) -> None:
    for source in poetry.get("source", ()):
        priority = source.get("priority", "primary")
        if priority == "default" or source.get("default"):
            collector.add_index(IndexRole.DEFAULT, _get_source_url(source), origin)
        elif priority in ("supplemental", "secondary") or source.get("secondary"):
            collector.add_index(IndexRole.LAST, _get_source_url(source), origin)
        elif priority == "primary":
            collector.add_index(IndexRole.FIRST, _get_source_url(source), origin)
