"""Puts the logs and artifacts of a cell's parts into the cell's one directory."""

import filecmp
import itertools
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from dlc_matrix.reports.ownership import ARTIFACTS, LOG, list_artifacts


def get_part_directory(cell: Path, index: int) -> Path:
    """Return where a running part keeps its log and artifacts. If the run is killed, they stay there."""
    return cell / ARTIFACTS / f"running-part-{index}"


def add_part_files(
    source: Path, cell: Path, index: int, heading: str, transfer: Callable[[Path, Path], object] = shutil.copyfile
) -> None:
    """Append the log in `source` to the cell's, and add its artifacts.

    An artifact goes into `part-N/` if another part wrote a different file of that name. Links are not followed, so
    that a downloaded directory cannot bring this machine's files into the report.
    """
    if (source / LOG).is_file() and not (source / LOG).is_symlink():
        with (source / LOG).open("rb") as log, (cell / LOG).open("ab") as whole:
            whole.write(f"\ndlc-matrix: {heading}\n".encode())
            shutil.copyfileobj(log, whole)
    for name in () if (source / ARTIFACTS).is_symlink() else list_artifacts(source):
        file, destination = source / ARTIFACTS / name, cell / ARTIFACTS / name
        if file.is_symlink() or not file.is_file():
            continue
        if destination.is_file() and filecmp.cmp(file, destination, shallow=False):
            continue
        # `part-N/` may have the name too, if `source` is a shard whose own parts wrote different files.
        alternatives = (f"part-{index}-{number}" if number > 1 else f"part-{index}" for number in itertools.count(1))
        while _is_taken(destination):
            destination = cell / ARTIFACTS / next(alternatives) / name
        destination.parent.mkdir(parents=True, exist_ok=True)
        transfer(file, destination)


def _is_taken(path: Path) -> bool:
    return os.path.lexists(path) or any(parent.is_file() for parent in path.parents)
