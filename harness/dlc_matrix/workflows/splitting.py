"""Turns the cells of a run into tasks, and gives each part of a split cell its own files while it runs."""

import contextlib
import os
import shutil
import threading
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.values import AUTO, MAX_PARTS
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.ownership import LOG
from dlc_matrix.reports.part_files import add_part_files, get_part_directory
from dlc_matrix.scheduling.parts import count_parts
from dlc_matrix.scheduling.tasks import Part, Task
from dlc_matrix.workflows.outcomes import CellSetup

_files_lock = threading.Lock()


def repeat_by_parts(cells: Sequence[Cell]) -> list[Cell]:
    """Return each cell once for every part that it may have, for a runtime to choose the number of jobs from."""
    return [
        cell for cell in cells for _ in range(MAX_PARTS if cell.settings.split == AUTO else int(cell.settings.split))
    ]


def choose_parts(setups: Sequence[CellSetup], jobs: int, durations: Mapping[str, float]) -> dict[str, tuple[Part, ...]]:
    """Return the parts that this run takes of each cell. A shard has already been given those of a divided cell."""
    counts = count_parts([setup.cell for setup in setups], jobs, durations)
    parts = {}
    for setup in setups:
        count, preflight = counts[setup.cell.id], setup.preflight
        if setup.cell.settings.split == AUTO and preflight and preflight.gpus:
            count = min(count, max(1, len(preflight.eligible) // preflight.gpus))
        if setup.last_failed:  # a few tests are not worth starting every part for
            count = min(count, len({test.partition("::")[0] for test in setup.last_failed}))
        parts[setup.cell.id] = setup.parts or tuple(Part(index, count) for index in range(1, count + 1))
    return parts


@contextlib.contextmanager
def open_task_log(task: Task, reports: ReportDirectory) -> Iterator[Path]:
    """Yield the path of the task's log. Parts run at the same time, so theirs join the cell's log when they end."""
    cell, part = reports.cell(task.cell.id), task.part
    if part.count == 1:
        yield cell / LOG
        return
    directory = get_part_directory(cell, part.index)
    directory.mkdir(parents=True, exist_ok=True)
    try:
        yield directory / LOG
    finally:
        with _files_lock:
            add_part_files(directory, cell, part.index, str(part), os.replace)
        shutil.rmtree(directory)
