"""Reads `requirements` exactly as release 0.1.0 did.

A lock stores the requirements that it was resolved from, so this is how a lock from that release is recognised.
Do not improve it.
"""

import re
from collections.abc import Iterator
from pathlib import Path

from packaging.dependency_groups import resolve_dependency_groups

from dlc_matrix.projects.files import get_relative_name, read_text, read_toml, report_malformed
from dlc_matrix.projects.model import Dependency, ProjectError, parse_dependency
from dlc_matrix.projects.requirement_files import split_logical_lines

_INCLUDE = re.compile(r"(?:--(requirement|constraint)[=\s]|-([rc]))\s*(.+)")
_EGG = re.compile(r"(?:-e\s*|--editable[=\s]+)?(git\+\S+[#&]egg=([\w.-]+)\S*)")
_SKIPPED = re.compile(
    r"--(prefer-binary|only-binary|no-binary|require-hashes|use-feature|trusted-host)\b.*"
    r"|(-[if]|--(extra-)?index-url|--find-links)[=\s]*https://download\.pytorch\.org/\S+"
    r"|(-e\s*|--editable[=\s]+)?\./?"
)


def read_entry(root: Path, entry: str) -> list[Dependency]:
    """Read one entry. Raise ProjectError if release 0.1.0 could not have read it."""
    file, _, group = entry.partition(":")
    if not file.endswith(".toml"):
        return list(_read_file(root, root / entry, (), constraint=False))
    with report_malformed(entry):
        groups = read_toml(root, root / file).get("dependency-groups", {})
        return [parse_dependency(text, entry) for text in resolve_dependency_groups(groups, group)]


def _read_file(root: Path, path: Path, including: tuple[Path, ...], *, constraint: bool) -> Iterator[Dependency]:
    if path.resolve() in including:
        raise ProjectError(f"{get_relative_name(root, path)} includes itself; remove that line")
    for number, line in split_logical_lines(read_text(root, path)):
        origin = f"{get_relative_name(root, path)}:{number}"
        if include := _INCLUDE.fullmatch(line):
            bounds_only = constraint or (include[1] or include[2])[0] == "c"
            included = path.parent / include[3].strip("\"'")
            yield from _read_file(root, included, (*including, path.resolve()), constraint=bounds_only)
        elif egg := _EGG.fullmatch(line):
            yield parse_dependency(f"{egg[2]} @ {egg[1]}", origin, constraint=constraint)
        elif not _SKIPPED.fullmatch(line):
            yield parse_dependency(re.sub(r"\s+--hash[=\s]\S+", "", line), origin, constraint=constraint)
