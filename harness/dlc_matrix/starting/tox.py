"""Adds the `matrix` environment to a project's tox configuration."""

import json
import re
import shlex
import tomllib
from pathlib import Path
from typing import Any

from dlc_matrix.projects.files import get_table, read_text
from dlc_matrix.starting.origin import this_package

_DESCRIPTION = "run the matrix; arguments go to `dlc-matrix run`"
_COMMENT = "# It reads the caller's Docker, GPU and index settings, and needs time to clean up after Ctrl-C."


def add_to_tox(root: Path, matrix: str) -> str:
    """Append the environment to the file that tox reads, and say what was done. Existing lines never change."""
    path = _tox_file(root)
    before = read_text(root, path) if path.exists() else ""
    command = ["dlc-matrix", "run", *([] if matrix == "matrix.toml" else ["-f", matrix])]
    separator = "\n" * (1 + (not before.endswith("\n"))) if before else ""
    if path.suffix != ".toml":
        exists, environment = "[testenv:matrix]" in before, _as_ini(command)
    else:
        keys = ("tool", "tox") if path.name == "pyproject.toml" else ()
        settings = get_table(tomllib.loads(before), *keys)
        if legacy := settings.get("legacy_tox_ini"):
            if "[testenv:matrix]" in legacy:
                return f"{path.name} has a matrix environment already"
            return f"to run the matrix with tox, add this to legacy_tox_ini in {path.name}:\n\n{_as_ini(command)}"
        exists, environment = "matrix" in get_table(settings, "env"), _as_toml(keys, command)
        if not exists and _parse(before + separator + environment) is None:  # as when `env` is an inline table
            return f"to run the matrix with tox, add this environment to {path.name}:\n\n{environment}"
    if exists:
        return f"{path.name} has a matrix environment already"
    raw = path.read_bytes() if before else b""
    if b"\0" in raw:  # UTF-16, which tox does not read either
        return f"save {path.name} as UTF-8 and add this to it:\n\n{environment}"
    with path.open("a", encoding="utf-8", newline="\r\n" if b"\r\n" in raw else "\n") as stream:
        stream.write(separator + environment)
    return f"{'added the environment `matrix` to' if before else 'wrote'} {path.name}"


def _tox_file(root: Path) -> Path:
    """Return the file that tox reads, or would read."""
    marks = {"tox.ini": "", "setup.cfg": r"\[tox:tox\]", "pyproject.toml": r"\[+tool\.tox\b", "tox.toml": ""}
    paths = (root / name for name, mark in marks.items() if _contains(root, root / name, mark))
    return next(paths, root / "tox.ini")


def _contains(root: Path, path: Path, pattern: str) -> bool:
    return path.is_file() and bool(re.search(rf"^\s*{pattern}", read_text(root, path), re.MULTILINE))


def _parse(text: str) -> dict[str, Any] | None:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        return None


def _as_ini(command: list[str]) -> str:
    return (
        "[testenv:matrix]\n"
        f"description = {_DESCRIPTION}\n"
        "skip_install = true\n"
        f"deps = {this_package()}\n"
        f"{_COMMENT}\n"
        "pass_env = *\n"
        "interrupt_timeout = 6\n"
        "terminate_timeout = 1\n"
        f"commands = {shlex.join(command)} {{posargs}}\n"
    )


def _as_toml(keys: tuple[str, ...], command: list[str]) -> str:
    words = ", ".join(json.dumps(word, ensure_ascii=False) for word in command)
    return (
        f"[{'.'.join([*keys, 'env', 'matrix'])}]\n"
        f'description = "{_DESCRIPTION}"\n'
        "skip_install = true\n"
        f"deps = [{json.dumps(this_package(), ensure_ascii=False)}]\n"
        f"{_COMMENT}\n"
        'pass_env = ["*"]\n'
        "interrupt_timeout = 6.0\n"
        "terminate_timeout = 1.0\n"
        f'commands = [[{words}, {{ replace = "posargs", extend = true }}]]\n'
    )
