"""Reads a project's files, and raises ProjectError for those that are unreadable or malformed."""

import configparser
import contextlib
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dlc_matrix.host.network import mask_logins
from dlc_matrix.projects.model import ProjectError
from dlc_matrix.util.encoding import decode_text
from dlc_matrix.util.text import first_line, suggest_choice

Table = dict[str, Any]
BUILD_FILES = ("pyproject.toml", "setup.py", "setup.cfg")
_SUFFIXES = (".txt", ".toml", ".in", ".ini", ".yml", ".yaml")


def get_relative_name(root: Path, path: Path) -> str:
    """Return the path as messages and the cell see it. It starts with ".." if it is outside the root."""
    return Path(os.path.relpath(path, root)).as_posix()


def has_build_files(directory: Path) -> bool:
    return any(os.path.isfile(directory / name) for name in BUILD_FILES)  # noqa: PTH113 (Path raises on long names)


def read_text(root: Path, path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        name = get_relative_name(root, path)
        nearby = [get_relative_name(root, other) for other in path.parent.glob("*") if other.suffix in _SUFFIXES]
        fix = suggest_choice(name, sorted(nearby)) if nearby else "check its path"
        raise ProjectError(f"cannot read {name}: {error.strerror}; {fix}") from None
    return decode_text(content)


def read_toml(root: Path, path: Path) -> Table:
    try:
        return tomllib.loads(read_text(root, path))
    except tomllib.TOMLDecodeError as error:
        raise ProjectError(f"{get_relative_name(root, path)} is not valid TOML: {error}") from None


def read_optional_toml(root: Path, path: Path) -> Table:
    return read_toml(root, path) if path.is_file() else {}


def parse_ini(text: str, origin: str) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    try:
        parser.read_file(text.splitlines(), origin)
    except configparser.Error as error:
        raise ProjectError(f"{origin} is not a valid INI file: {mask_logins(' '.join(str(error).split()))}") from None
    return {name: dict(parser[name]) for name in parser.sections()}


def get_table(table: Table, *keys: str) -> Table:
    """Return a nested table, or an empty one if it is missing."""
    for depth, key in enumerate(keys, 1):
        table = table.get(key, {})
        if not isinstance(table, dict):
            raise TypeError(f"{'.'.join(keys[:depth])} must be a table")
    return table


def get_strings(table: Table, key: str) -> list[str]:
    value = table.get(key, [])
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(f"{key} must be a list of strings")
    return value


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


@contextlib.contextmanager
def report_malformed(origin: str) -> Iterator[None]:
    """Turn the exceptions that a value of the wrong type causes into a ProjectError that names the file."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, ExceptionGroup) as error:
        cause = error.exceptions[0] if isinstance(error, ExceptionGroup) else error
        detail = f"the key {cause} is missing" if isinstance(cause, KeyError) else first_line(str(cause))
        if isinstance(cause, AttributeError):
            detail = f"a value has the wrong type ({detail})"
        raise ProjectError(f"cannot read {origin}: {mask_logins(detail)}; correct the file") from None
