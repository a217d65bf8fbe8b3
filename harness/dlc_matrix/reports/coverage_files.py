"""The files in `reports/coverage/`. coverage.py writes them, so a list beside them says that they are ours."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import msgspec

from dlc_matrix.util.files import write_atomically

DIRECTORY, DATA_FILE, XML_FILE = "coverage", ".coverage", "coverage.xml"
_LIST_FILE, _FORMAT = "dlc-matrix-files.json", 1
# The names of the HTML report's files depend on the code and on the release of coverage.py.
_PAGE_SUFFIXES = (".html", ".css", ".js", ".png")


def find_own_files(out: Path) -> list[Path]:
    directory = out / DIRECTORY
    try:
        names = msgspec.convert(json.loads((directory / _LIST_FILE).read_bytes())["files"], set[str])
        found = [path for path in sorted(directory.iterdir()) if path.name in names and path.is_file()]
    except (OSError, ValueError, KeyError, TypeError):
        return []
    return [] if directory.is_symlink() else [*found, directory / _LIST_FILE]


def find_external_files(out: Path) -> list[Path]:
    """Return the files that a coverage report might replace but dlc-matrix did not write."""
    directory = out / DIRECTORY
    if directory.is_symlink() or not directory.is_dir():
        return [directory] if os.path.lexists(directory) else []
    others = sorted(set(directory.iterdir()).difference(find_own_files(out)))
    return [path for path in others if path.name in (DATA_FILE, XML_FILE, _LIST_FILE) or path.suffix in _PAGE_SUFFIXES]


def delete(out: Path) -> None:
    if files := find_own_files(out):
        for path in files:
            path.unlink()
        with contextlib.suppress(OSError):
            (out / DIRECTORY).rmdir()


def install(source: Path, out: Path) -> None:
    """Move a finished report into the reports directory."""
    files = [path for path in source.iterdir() if path.name in (DATA_FILE, XML_FILE) or path.suffix in _PAGE_SUFFIXES]
    delete(out)
    document = {"format": _FORMAT, "files": sorted(path.name for path in files)}
    write_atomically(out / DIRECTORY / _LIST_FILE, json.dumps(document, indent=2) + "\n")
    for path in files:
        shutil.move(path, out / DIRECTORY / path.name)
