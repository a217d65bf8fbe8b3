"""Requirement files and dependency groups, as pip reads them."""

import codecs
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.utils import canonicalize_name

from dlc_matrix.projects.model import Dependency, Undeclared, parse_dependency
from dlc_matrix.support.text import suggestion

_INCLUDE = re.compile(r"(?:--(requirement|constraint)[=\s]|-([rc]))\s*(.+)")
# These change how pip installs, and never what. The cell's `cuda` picks PyTorch's index.
_HARMLESS = re.compile(
    r"--(prefer-binary|only-binary|no-binary|require-hashes|use-feature|trusted-host)\b.*"
    r"|(-[if]|--(extra-)?index-url|--find-links)[=\s]*https://download\.pytorch\.org/\S+"
)


def needs_in(root: Path, entry: str) -> list[Dependency]:
    """`entry` is a file, or "pyproject.toml:GROUP"."""
    file, colon, group = entry.partition(":")
    if not file.endswith(".toml"):
        return list(_file(root, root / entry, (), constraint=False))
    groups = read_toml(root, root / file).get("dependency-groups", {})
    if not colon or canonicalize_name(group) not in map(canonicalize_name, groups):
        fix = suggestion(entry, [f"{file}:{name}" for name in groups]) if groups else 'for its own, set project = "."'
        raise Undeclared(f'requirements names "{entry}", which is no dependency group; {fix}')
    try:
        return [parse_dependency(text, entry) for text in resolve_dependency_groups(groups, group)]
    except (ExceptionGroup, ValueError, LookupError, TypeError) as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        raise Undeclared(f"cannot read {entry}: {cause}") from None


def read_toml(root: Path, path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(_text(root, path))
    except tomllib.TOMLDecodeError as error:
        raise Undeclared(f"{_shown(root, path)} is not valid TOML: {error}") from None


def _file(root: Path, path: Path, including: tuple[Path, ...], *, constraint: bool) -> Iterator[Dependency]:
    if path.resolve() in including:
        raise Undeclared(f"{_shown(root, path)} includes itself; remove that line")
    for number, line in _lines(_text(root, path)):
        origin = f"{_shown(root, path)}:{number}"
        if include := _INCLUDE.fullmatch(line):
            bounds = constraint or (include[1] or include[2])[0] == "c"
            yield from _file(
                root, path.parent / include[3].strip("\"'"), (*including, path.resolve()), constraint=bounds
            )
        elif egg := re.fullmatch(r"(?:-e\s*|--editable[=\s]+)?(git\+\S+[#&]egg=([\w.-]+)\S*)", line):
            yield parse_dependency(f"{egg[2]} @ {egg[1]}", origin, constraint=constraint)
        elif re.fullmatch(r"(-e\s*|--editable[=\s]+)?\./?", line) or _HARMLESS.fullmatch(line):
            continue  # the code under test is `project`'s to install
        elif re.match(r"-[if]|--(extra-|no-)?index|--find-links", line):
            raise Undeclared(f"{origin}: a requirement file cannot choose an index; move that to indexes in the matrix")
        else:
            yield parse_dependency(re.sub(r"\s+--hash[=\s]\S+", "", line), origin, constraint=constraint)


def _lines(text: str) -> Iterator[tuple[int, str]]:
    pending, first = "", 0
    for number, raw in enumerate([*text.splitlines(), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", raw).rstrip()
        first = first if pending else number
        pending += line.removesuffix("\\")
        if not line.endswith("\\"):
            if pending.strip():
                yield first, pending.strip()
            pending = ""


def _text(root: Path, path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        nearby = [_shown(root, other) for other in path.parent.glob("*") if other.suffix in (".txt", ".toml", ".in")]
        fix = suggestion(_shown(root, path), sorted(nearby)) if nearby else "check its path"
        raise Undeclared(f"cannot read {_shown(root, path)}: {error.strerror}; {fix}") from None
    # `pip freeze > file` in PowerShell writes UTF-16.
    utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace")


def _shown(root: Path, path: Path) -> str:
    return (path.relative_to(root) if path.is_relative_to(root) else path).as_posix()
