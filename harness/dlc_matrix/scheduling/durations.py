"""How long each cell took: on this machine last time, and in a file that every shard is given."""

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
_DAMAGED = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError)


def load_local_durations(matrix: Path) -> dict[str, float]:
    """It only orders the cells, so a file that cannot be read counts as empty."""
    try:
        return _read(_file(matrix))
    except _DAMAGED:
        return {}


def save_local_durations(matrix: Path, seconds: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError):
        write_atomically(_file(matrix), render_durations({**load_local_durations(matrix), **seconds}))


def load_shared_durations(matrix: Path, given: Path | None) -> dict[str, float]:
    """Never this machine's own: the other shards would not have them, and would split the cells otherwise."""
    path = (given / NAME if given.is_dir() else given) if given else matrix.with_suffix(f".{NAME}")
    try:
        return _read(path) if given or path.exists() else {}
    except _DAMAGED as error:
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


def _file(matrix: Path) -> Path:
    return cache_directory("durations") / f"{digest(str(matrix.absolute()))}.json"
