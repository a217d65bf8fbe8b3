"""Arranges cells in grids whose rows and columns are their axes."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from dlc_matrix.matrix.axes import ENV_PREFIX, IMAGE_AXES, sort_axes
from dlc_matrix.matrix.versions import NONE
from dlc_matrix.results.model import CellResult

_MAX_COLUMNS = 8


@dataclass(frozen=True)
class Grid:
    table: str | None
    column_title: str  # empty if the cells are shown as a plain list
    columns: tuple[str, ...]
    rows: tuple[tuple[str, tuple[CellResult | None, ...]], ...]


def build_grids(results: Sequence[CellResult]) -> list[Grid]:
    """Return one grid for each `[[matrix]]` table, because tables can have different axes."""
    tables: dict[str | None, list[CellResult]] = defaultdict(list)
    for result in results:
        tables[result.table].append(result)
    return [_build_grid(table, cells) for table, cells in tables.items()]


def _build_grid(table: str | None, cells: list[CellResult]) -> Grid:
    dimensions = _find_dimensions(cells)
    narrow = [
        axes
        for axes in dimensions
        if len(set(_format_labels(cells, axes))) <= _MAX_COLUMNS and axes[0] not in IMAGE_AXES
    ]
    column_axes = narrow[-1] if narrow else []
    row_axes = [axis for axes in dimensions if axes is not column_axes for axis in axes]
    positions = list(zip(_format_labels(cells, row_axes, named=True), _format_labels(cells, column_axes), strict=True))
    if not dimensions or len(set(positions)) < len(cells):
        return Grid(table, "", ("",), tuple((cell.id, (cell,)) for cell in cells))
    cell_at = dict(zip(positions, cells, strict=True))
    rows, columns = (tuple(dict.fromkeys(labels)) for labels in zip(*positions, strict=True))
    grid_rows = tuple((row, tuple(cell_at.get((row, column)) for column in columns)) for row in rows)
    return Grid(table, " / ".join(axis.removeprefix(ENV_PREFIX) for axis in column_axes), columns, grid_rows)


def _find_dimensions(cells: list[CellResult]) -> list[list[str]]:
    """Return the axes that vary. Axes that always change together form one dimension."""
    groups: dict[tuple[int, ...], list[str]] = defaultdict(list)
    axes = sort_axes({axis for cell in cells for axis in cell.axes})
    image_axes = [axis for axis in axes if axis in IMAGE_AXES]
    if image_axes and len({tuple(cell.axes.get(axis) for axis in image_axes) for cell in cells}) == len(cells):
        return [image_axes]  # the image's name already shows the other axes
    for axis in axes:
        seen: dict[str | None, int] = {}
        pattern = tuple(seen.setdefault(cell.axes.get(axis), len(seen)) for cell in cells)
        if len(seen) > 1:
            groups[pattern].append(axis)
    return list(groups.values())


def _format_labels(cells: list[CellResult], axes: list[str], *, named: bool = False) -> list[str]:
    shown = {axis: _format_values(cells, axis) for axis in axes}

    def label(cell: CellResult, axis: str) -> str:
        name, value = axis.removeprefix(ENV_PREFIX), shown[axis][cell.axes.get(axis, NONE)]
        return value if not named or axis in IMAGE_AXES else f"no {name}" if value == NONE else f"{name} {value}"

    return [(", " if named else " / ").join(label(cell, axis) for axis in axes) for cell in cells]


def _format_values(cells: list[CellResult], axis: str) -> dict[str, str]:
    """Map each requested value to its label, which adds the installed version if that differs and is unique."""
    installed: dict[str, set[str]] = {cell.axes.get(axis, NONE): set() for cell in cells}
    for cell in cells:
        if axis in cell.versions:
            installed[cell.axes.get(axis, NONE)].add(cell.versions[axis].partition("+")[0])
    shown = {requested: requested.rpartition("/")[2] if axis == "dlc" else requested for requested in installed}
    for requested, versions in installed.items():
        if len(versions) == 1 and not f"{(version := min(versions))}.".startswith(f"{requested.lstrip('=')}."):
            shown[requested] = f"{requested} ({version})"
    return shown
