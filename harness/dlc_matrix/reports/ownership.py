"""Distinguishes the files that dlc-matrix wrote in a reports directory from other files.

Files are recognised by their content, which also works for earlier releases and for directories that CI has copied.
"""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from dlc_matrix.reports import coverage_files
from dlc_matrix.reports.history import HISTORY_DIRECTORY, HistoryStore
from dlc_matrix.results import store

CELLS, ARTIFACTS, LOG, JUNIT = "cells", "artifacts", "log.txt", "junit.xml"
# How each file that a run writes at the top of the directory begins. A new report needs an entry here.
SIGNATURES = {
    "results.json": rb'\{\s*"format": \d+,\s*"dlc_matrix":',
    JUNIT: rb'<\?xml[^>]*>\s*<testsuites name="dlc-matrix"',
    "summary.md": rb"## [\d,]+ cells?: [^\n]*exit \d+\)",
    "index.html": rb'<!doctype html>.*<p class="brand">dlc-matrix</p>',
    "compatibility.md": rb"<!-- Written by dlc-matrix\. ",
    "badge.json": rb'\{\s*"schemaVersion": 1,\s*"label": "dlc-matrix",',
    "durations.json": rb'\{\s*"format": \d+,\s*"cells": \{',
}
# Release 0.1.0 did not write these, so a user's script may. Such a file is left in place and does not stop a run.
OPTIONAL_REPORTS = ("badge.json", "compatibility.md")
_HEAD_BYTES = 2**16
# File managers and Python create these files automatically.
_IGNORED_NAMES = (".DS_Store", "Thumbs.db", "__pycache__")


def is_own_report(path: Path) -> bool:
    return re.match(SIGNATURES[path.name], _read_head(path), re.S) is not None


def is_own_cell(directory: Path) -> bool:
    """Return whether dlc-matrix wrote this cell directory. A copy under a different name belongs to the user."""
    result = rb'\{"format": \d+, "id": ' + re.escape(json.dumps(directory.name).encode())
    suite = SIGNATURES[JUNIT] + rb'[^>]*>\s*<testsuite name="' + re.escape(os.fsencode(directory.name)) + b'"'
    return bool(
        re.match(result, _read_head(directory / store.FILE_NAME)) or re.match(suite, _read_head(directory / JUNIT))
    )


def find_own_cells(out: Path) -> list[Path]:
    return sorted(filter(is_own_cell, (out / CELLS).glob("*")))


def list_artifacts(cell: Path) -> list[str]:
    found = ((Path(directory), name) for directory, _, files in os.walk(cell / ARTIFACTS) for name in files)
    return sorted((directory / name).relative_to(cell / ARTIFACTS).as_posix() for directory, name in found)


def find_external_cell_files(cell: Path) -> Iterator[Path]:
    """Yield the files in a cell's directory that a run would replace but dlc-matrix did not write."""
    if os.path.lexists(cell) and not cell.is_dir():
        yield cell
        return
    own = is_own_cell(cell)
    for path in filter(os.path.lexists, (cell / name for name in (JUNIT, store.FILE_NAME, LOG))):
        is_replaced = path.name == JUNIT and _read_head(path) and not is_own_report(path)
        if not own or is_replaced or path.is_symlink() or not path.is_file():
            yield path
    if (cell / ARTIFACTS).is_symlink() or (cell / ARTIFACTS).is_file():
        yield cell / ARTIFACTS
    elif names := list_artifacts(cell):
        # Release 0.1.0 recorded no names, and neither does a cell that has not finished.
        recorded = store.load_artifact_names(cell / store.FILE_NAME) if own else []
        added = set(names).difference(names if recorded is None else recorded)
        yield from (
            cell / ARTIFACTS / name for name in sorted(added) if set(name.split("/")).isdisjoint(_IGNORED_NAMES)
        )


def find_external_files(out: Path, cell_ids: Iterable[str], *, coverage: bool = False) -> list[Path]:
    """Return the files that a run of these cells would replace or remove but dlc-matrix did not write."""
    required = (name for name in SIGNATURES if name not in OPTIONAL_REPORTS)
    present = [path for name in required if os.path.lexists(path := out / name)]
    external = [path for path in present if not is_own_report(path)]
    if len(external) < len(present):  # a crash of the machine can leave one of our files empty
        external = [path for path in external if path.is_symlink() or not path.is_file() or path.stat().st_size]
    external += coverage_files.find_external_files(out) if coverage else []
    cells = dict.fromkeys([*(out / CELLS / cell_id for cell_id in cell_ids), *find_own_cells(out)])
    return external + [path for cell in cells for path in find_external_cell_files(cell)]


def find_taken_names(out: Path) -> list[str]:
    """Return the optional reports that are not written, because the user has a file of that name."""
    return [name for name in OPTIONAL_REPORTS if os.path.lexists(out / name) and not is_own_report(out / name)]


def find_own_paths(out: Path) -> list[Path]:
    """Return the fewest paths that cover what dlc-matrix wrote in this directory."""
    if not out.is_dir():
        return [] if out.exists() else [out]
    own = [out / name for name in SIGNATURES if is_own_report(out / name)]
    own += out.glob(".dlc-matrix-*")
    if _read_head(out / ".gitignore") == b"*\n":
        own.append(out / ".gitignore")
    history = HistoryStore(out / HISTORY_DIRECTORY)
    runs = history.list_files()
    own += [history.path] if history.path.is_dir() and len(runs) == len(list(history.path.iterdir())) else runs
    if measured := coverage_files.find_own_files(out):
        directory = out / coverage_files.DIRECTORY
        own += [directory] if len(measured) == len(list(directory.iterdir())) else measured
    cells = find_own_cells(out)
    own += [out / CELLS] if (out / CELLS).is_dir() and len(cells) == len(list((out / CELLS).iterdir())) else cells
    return [out] if set(out.iterdir()) <= set(own) else own


def _read_head(path: Path) -> bytes:
    """Return the start of a regular file. A symlink counts as empty, because dlc-matrix never writes one."""
    try:
        if path.is_symlink() or not path.is_file():
            return b""
        with path.open("rb") as file:
            return file.read(_HEAD_BYTES)
    except OSError:
        return b""
