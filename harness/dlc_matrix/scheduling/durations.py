"""Stores how long each cell took, both in a local cache and in a file that every shard is given."""

import contextlib
import json
import math
from collections.abc import Mapping
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest

FORMAT = 1
NAME = "durations.json"
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError)


def load_local_durations(matrix: Path) -> dict[str, float]:
    """Return the cached durations. They only affect the order of cells, so an unreadable file counts as empty."""
    try:
        return _read(_get_local_path(matrix))
    except _READ_ERRORS:
        return {}


def save_local_durations(matrix: Path, seconds: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError):
        write_atomically(_get_local_path(matrix), render_durations({**load_local_durations(matrix), **seconds}))


def load_shared_durations(matrix: Path, given: Path | None) -> dict[str, float]:
    """Return the durations that balance shards. The local cache is not used, as every shard needs the same values."""
    path = given or matrix.with_suffix(f".{NAME}")
    if given and given.is_dir():
        path = given / NAME
    try:
        return _read(path) if given or path.exists() else {}
    except _READ_ERRORS as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a file of durations"
        raise UsageError(f"cannot read {path}: {cause}; take the {NAME} of a run's reports") from None


def render_durations(seconds: Mapping[str, float]) -> str:
    cells = {cell: round(seconds[cell], 1) for cell in sorted(seconds)}
    return json.dumps({"format": FORMAT, "cells": cells}, indent=2) + "\n"


def _read(path: Path) -> dict[str, float]:
    document = json.loads(path.read_bytes())
    seconds = {str(cell): float(value) for cell, value in document["cells"].items()}
    if document["format"] != FORMAT or not all(map(math.isfinite, seconds.values())):
        raise ValueError
    return seconds


def _get_local_path(matrix: Path) -> Path:
    return cache_directory("durations") / f"{digest(str(matrix.absolute()))}.json"
