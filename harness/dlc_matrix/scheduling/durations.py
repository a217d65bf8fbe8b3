"""Stores how long cells and tests took, both in a local cache and in a file that every shard is given."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import msgspec

from dlc_matrix.errors import UsageError
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.json_text import format_json
from dlc_matrix.util.text import digest

# Release 0.1.0 wrote only "cells". It ignores the keys that were added since, so the format is the same.
FORMAT = 1
NAME = "durations.json"
_READ_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError)

_MAX_CACHED_TESTS = 500_000

_Seconds = Annotated[float, msgspec.Meta(ge=-1e12, le=1e12)]  # the bounds also keep NaN out


@dataclass(frozen=True)
class TestDurations:
    """What `split` divides a cell's tests by."""

    __test__ = False  # The name makes pytest take this for a test class.

    tests: Mapping[str, _Seconds] = field(default_factory=dict)
    # The shared fixtures of each module, class and package, by its node id. The tests' times do not include these.
    setups: Mapping[str, _Seconds] = field(default_factory=dict)


@dataclass(frozen=True)
class Durations:
    """The field names are the keys of durations.json."""

    cells: Mapping[str, _Seconds] = field(default_factory=dict)
    # Each test's mean over the cells. A table for every cell would make the file too large.
    tests: Mapping[str, _Seconds] = field(default_factory=dict)
    split: Mapping[str, TestDurations] = field(default_factory=dict)  # the own times of each cell that was split

    def get_tests(self, cell_id: str) -> TestDurations:
        own = self.split.get(cell_id, TestDurations())
        return TestDurations({**self.tests, **own.tests}, own.setups)

    def updated(self, newer: "Durations") -> "Durations":
        split = dict(self.split)
        for cell_id, own in newer.split.items():
            known = split.get(cell_id, TestDurations())
            split[cell_id] = TestDurations({**known.tests, **own.tests}, {**known.setups, **own.setups})
        return Durations({**self.cells, **newer.cells}, {**self.tests, **newer.tests}, split)


def load_local_durations(matrix: Path) -> Durations:
    """Return the cached durations. No verdict depends on them, so an unreadable file counts as empty."""
    try:
        return _read(_get_local_path(matrix))
    except _READ_ERRORS:
        return Durations()


def save_local_durations(matrix: Path, durations: Durations) -> None:
    merged = load_local_durations(matrix).updated(durations)
    # Tests that were renamed or have random ids would otherwise pile up.
    if sum(map(len, (merged.tests, *(own.tests for own in merged.split.values())))) > _MAX_CACHED_TESTS:
        merged = Durations(merged.cells, durations.tests, durations.split)
    with contextlib.suppress(OSError):
        write_atomically(_get_local_path(matrix), render_durations(merged))


def load_shared_durations(matrix: Path, given: Path | None) -> Durations:
    """Return the durations that balance shards. The local cache is not used, as every shard needs the same values."""
    path = given or matrix.with_suffix(f".{NAME}")
    if given and given.is_dir():
        path = given / NAME
    try:
        return _read(path) if given or path.exists() else Durations()
    except _READ_ERRORS as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not a file of durations"
        raise UsageError(f"cannot read {path}: {cause}; take the {NAME} of a run's reports") from None


def render_durations(durations: Durations) -> str:
    document: dict[str, object] = {"format": FORMAT, "cells": _round(durations.cells, 1)}
    if durations.tests:
        document["tests"] = _round(durations.tests, 3)
    if durations.split:
        document["split"] = {
            cell_id: {"tests": _round(own.tests, 3), "setups": _round(own.setups, 3)}
            for cell_id, own in sorted(durations.split.items())
        }
    return format_json(document)


def _round(seconds: Mapping[str, float], digits: int) -> dict[str, float]:
    return {name: round(seconds[name], digits) for name in sorted(seconds)}


def _read(path: Path) -> Durations:
    document = json.loads(path.read_bytes())
    if document["format"] != FORMAT or "cells" not in document:
        raise ValueError
    return msgspec.convert(document, Durations, strict=False)


def _get_local_path(matrix: Path) -> Path:
    return cache_directory("durations") / f"{digest(str(matrix.absolute()))}.json"
