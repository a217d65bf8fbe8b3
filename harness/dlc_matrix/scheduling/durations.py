"""How long each cell took last time. It only orders the cells, so a file that cannot be read counts as empty."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

from dlc_matrix.support.files import cache_folder, write_atomically
from dlc_matrix.support.text import digest


def past_seconds(matrix: Path) -> dict[str, float]:
    try:
        return {str(cell): float(seconds) for cell, seconds in json.loads(_file(matrix).read_bytes())["cells"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return {}


def remember_seconds(matrix: Path, seconds: Mapping[str, float]) -> None:
    with contextlib.suppress(OSError):
        write_atomically(_file(matrix), json.dumps({"format": 1, "cells": {**past_seconds(matrix), **seconds}}))


def _file(matrix: Path) -> Path:
    return cache_folder("durations") / f"{digest(str(matrix.absolute()))}.json"
