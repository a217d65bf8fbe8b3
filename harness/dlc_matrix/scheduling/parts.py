"""Estimates how long cells take, and decides how many parts each has."""

import math
import statistics
from collections.abc import Mapping, Sequence

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.values import AUTO, MAX_PARTS

# With `split = "auto"`, a part is at least this long, because each one installs the code and collects every test.
_MIN_PART_SECONDS = 30
# The duration that is assumed if no cell has a known one.
_UNKNOWN_SECONDS = 60


def estimate_seconds(cells: Sequence[Cell], durations: Mapping[str, float]) -> dict[str, float]:
    """Return each cell's duration. A cell without a known one gets the median of the others."""
    known = [durations[cell.id] for cell in cells if cell.id in durations]
    usual = statistics.median(known) if known else _UNKNOWN_SECONDS
    return {cell.id: max(durations.get(cell.id, usual), 0.1) for cell in cells}


def count_parts(cells: Sequence[Cell], workers: int, durations: Mapping[str, float]) -> dict[str, int]:
    """Return the number of parts of each cell, for `workers` shards or jobs.

    "auto" divides a cell that would take longer than an even share of all the work.
    """
    seconds = estimate_seconds(cells, durations)
    total = sum(seconds.values())

    def count(cell: Cell) -> int:
        if cell.settings.split != AUTO:
            return int(cell.settings.split)
        wanted = math.ceil(workers * seconds[cell.id] / total - 1e-9)
        useful = int(durations[cell.id] // _MIN_PART_SECONDS) if cell.id in durations else MAX_PARTS
        return 1 if cell.settings.command else max(1, min(wanted, useful, MAX_PARTS))

    return {cell.id: count(cell) for cell in cells}
