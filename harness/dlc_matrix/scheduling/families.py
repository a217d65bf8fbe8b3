"""A family is the cells that share their layers up to the framework's."""

from collections import defaultdict
from collections.abc import Sequence

from dlc_matrix.matrix.cell import Cell


def family_of(cell: Cell) -> tuple[object, ...]:
    """As typed, since one runner's lock may know more than another's."""
    settings = cell.settings
    axes = (cell.axes.get(axis) for axis in ("dlc", "image", cell.framework or "", "cuda", "toolkit-cuda", "os"))
    toolkit = settings.toolkit or "deepspeed" in cell.packages
    return (cell.framework, *axes, cell.python, settings.base, toolkit, settings.platform, cell.as_of)


def families(cells: Sequence[Cell]) -> list[list[Cell]]:
    found: dict[object, list[Cell]] = defaultdict(list)
    for cell in cells:
        found[family_of(cell)].append(cell)
    return list(found.values())
