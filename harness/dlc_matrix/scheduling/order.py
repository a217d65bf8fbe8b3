"""Decides the order in which cells are built and tested."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dlc_matrix.matrix.cell import Cell


def order_for_testing(cells: Sequence[Cell], durations: Mapping[str, float]) -> list[Cell]:
    """Sort by the number of GPUs and then by duration, largest first.

    This way no GPU sits idle while a cell waits for several, and the run does not end with one long cell.
    """

    def weight(cell: Cell) -> tuple[float, float]:
        return math.inf if cell.gpus == "all" else max(1, int(cell.gpus)), durations.get(cell.id, math.inf)

    return sorted(cells, key=weight, reverse=True)


def order_for_building(cells: Sequence[Cell]) -> list[Cell]:
    """Alternate between families, because the cells of one family would all wait for the same framework layer."""
    return [cell for turn in itertools.zip_longest(*group_by_family(cells)) for cell in turn if cell]


def get_family_key(cell: Cell) -> tuple[object, ...]:
    """Return a key that is equal for cells that share a framework layer. Such cells are called a family.

    The key uses only the matrix, because runners may have different locks and must still agree.
    """
    settings = cell.settings
    axes = (cell.axes.get(axis) for axis in ("dlc", "image", cell.framework or "", "cuda", "toolkit-cuda", "os"))
    toolkit = settings.toolkit or "deepspeed" in cell.packages
    return (cell.framework, *axes, cell.python, settings.base, toolkit, settings.platform, cell.as_of)


def group_by_family(cells: Sequence[Cell]) -> list[list[Cell]]:
    families: dict[object, list[Cell]] = defaultdict(list)
    for cell in cells:
        families[get_family_key(cell)].append(cell)
    return list(families.values())
