"""The history store, which is a directory with one file for each run.

A file is written in one step and never changed, and its name comes from its run. Concurrent runs therefore need no
lock, a run that is added twice is stored once, and two stores can be merged by copying their files.
"""

import contextlib
import json
import math
import re
from collections.abc import Callable
from datetime import datetime
from pathlib import Path

import msgspec

from dlc_matrix.results.history import CellRecord, RunRecord, drop_repeats
from dlc_matrix.util.files import write_atomically
from dlc_matrix.util.text import digest, pluralize

FORMAT = 1
HISTORY_DIRECTORY = "history"
MAX_RUNS, MAX_BYTES = 200, 64 * 2**20
_FILE_NAME = re.compile(r"run-\d{8}T\d{12}Z-[0-9a-f]{16}\.json")
_TIME = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z")


class HistoryStore:
    def __init__(self, path: Path) -> None:
        self.path = path

    def list_files(self) -> list[Path]:
        """Return the files of the runs, from the oldest. Any other file in the directory is the user's."""
        return sorted(path for path in self.path.glob("run-*.json") if _FILE_NAME.fullmatch(path.name))

    def add(self, record: RunRecord) -> None:
        """Store a run, and remove the oldest runs beyond the limits. The newest run always stays."""
        identity = digest(sorted((cell.id, cell.time) for cell in record.cells))
        name = f"run-{re.sub('[^0-9TZ]', '', record.time)}-{identity}.json"
        document = {"format": FORMAT, "tests": record.tests, "cells": list(map(vars, record.cells))}
        write_atomically(self.path / name, json.dumps(document, separators=(",", ":")) + "\n")
        total = 0
        for count, path in enumerate(reversed(self.list_files()), start=1):
            with contextlib.suppress(FileNotFoundError):  # a concurrent run has removed it
                total += path.stat().st_size
                if count > MAX_RUNS or (count > 1 and total > MAX_BYTES):
                    path.unlink()

    def load(self, warn: Callable[[str], None]) -> list[RunRecord]:
        """Return the runs, from the oldest. A file that cannot be read costs only its own run."""
        records, newer, damaged = [], [], []
        for path in self.list_files():
            try:
                document = json.loads(path.read_bytes())
                if document["format"] > FORMAT:
                    newer.append(path)
                else:
                    records.append(_check(msgspec.convert(document, RunRecord)))
            except FileNotFoundError:
                continue  # a concurrent run has removed it
            except (OSError, ValueError, KeyError, TypeError, RecursionError):
                damaged.append(path)
        if newer:
            warn(f"skipped {pluralize(len(newer), 'run')} that a newer dlc-matrix wrote in {self.path}; upgrade it")
        if damaged:
            warn(f"skipped {pluralize(len(damaged), 'unreadable run')} of the history; you can delete {damaged[0]}")
        return drop_repeats(records)


def is_valid_time(text: str | None) -> bool:
    with contextlib.suppress(ValueError):
        return bool(text and _TIME.fullmatch(text) and datetime.fromisoformat(text))
    return False


def _check(record: RunRecord) -> RunRecord:
    if not record.cells or not all(_is_consistent(cell, len(record.tests)) for cell in record.cells):
        raise ValueError
    return record


def _is_consistent(cell: CellRecord, tests: int) -> bool:
    for test, _, value in cell.metrics:
        float(value)
        if test is not None and not 0 <= test < tests:
            return False
    return len(cell.outcomes) == tests and is_valid_time(cell.time) and 0 <= cell.seconds < math.inf
