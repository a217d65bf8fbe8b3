"""The order in which cells start."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from dlc_matrix.matrix.cell import Cell


def order_for_testing(cells: Sequence[Cell], past: Mapping[str, float]) -> list[Cell]:
    """The widest first, so that no card idles for a cell that needs several. Then the longest, so none ends alone."""

    def weight(cell: Cell) -> tuple[float, float]:
        return math.inf if cell.gpus == "all" else max(1, int(cell.gpus)), past.get(cell.id, math.inf)

    return sorted(cells, key=weight, reverse=True)


def order_for_building(cells: Sequence[Cell]) -> list[Cell]:
    """One of each family by turns: a framework's wheel unpacks on one core, and its other cells could only wait."""
    return [cell for turn in itertools.zip_longest(*group_by_family(cells)) for cell in turn if cell]


def get_family_key(cell: Cell) -> tuple[object, ...]:
    """As typed, since one runner's lock may know more than another's."""
    settings = cell.settings
    axes = (cell.axes.get(axis) for axis in ("dlc", "image", cell.framework or "", "cuda", "toolkit-cuda", "os"))
    toolkit = settings.toolkit or "deepspeed" in cell.packages
    return (cell.framework, *axes, cell.python, settings.base, toolkit, settings.platform, cell.as_of)


def group_by_family(cells: Sequence[Cell]) -> list[list[Cell]]:
    found: dict[object, list[Cell]] = defaultdict(list)
    for cell in cells:
        found[get_family_key(cell)].append(cell)
    return list(found.values())
