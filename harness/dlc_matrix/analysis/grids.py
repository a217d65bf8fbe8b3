"""Lays cells out by their axes."""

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
    column_title: str  # empty where the cells are only listed
    columns: tuple[str, ...]
    rows: tuple[tuple[str, tuple[CellResult | None, ...]], ...]


def build_grids(results: Sequence[CellResult]) -> list[Grid]:
    """One for each table, whose axes the others may not have."""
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
    across = narrow[-1] if narrow else []
    down = [axis for axes in dimensions if axes is not across for axis in axes]
    places = list(zip(_format_labels(cells, down, named=True), _format_labels(cells, across), strict=True))
    if not dimensions or len(set(places)) < len(cells):
        return Grid(table, "", ("",), tuple((cell.id, (cell,)) for cell in cells))
    at = dict(zip(places, cells, strict=True))
    rows, columns = (tuple(dict.fromkeys(labels)) for labels in zip(*places, strict=True))
    laid = tuple((row, tuple(at.get((row, column)) for column in columns)) for row in rows)
    return Grid(table, " / ".join(axis.removeprefix(ENV_PREFIX) for axis in across), columns, laid)


def _find_dimensions(cells: list[CellResult]) -> list[list[str]]:
    """The axes that vary. Those that move together are one dimension."""
    together: dict[tuple[int, ...], list[str]] = defaultdict(list)
    axes = sort_axes({axis for cell in cells for axis in cell.axes})
    origins = [axis for axis in axes if axis in IMAGE_AXES]
    if origins and len({tuple(cell.axes.get(axis) for axis in origins) for cell in cells}) == len(cells):
        return [origins]  # its name has the rest
    for axis in axes:
        seen: dict[str | None, int] = {}
        pattern = tuple(seen.setdefault(cell.axes.get(axis), len(seen)) for cell in cells)
        if len(seen) > 1:
            together[pattern].append(axis)
    return list(together.values())


def _format_labels(cells: list[CellResult], axes: list[str], *, named: bool = False) -> list[str]:
    shown = {axis: _format_values(cells, axis) for axis in axes}

    def label(cell: CellResult, axis: str) -> str:
        name, value = axis.removeprefix(ENV_PREFIX), shown[axis][cell.axes.get(axis, NONE)]
        return value if not named or axis in IMAGE_AXES else f"no {name}" if value == NONE else f"{name} {value}"

    return [(", " if named else " / ").join(label(cell, axis) for axis in axes) for cell in cells]


def _format_values(cells: list[CellResult], axis: str) -> dict[str, str]:
    """By the value as typed. What ran is added where that differs, and is the same in all of those cells."""
    ran: dict[str, set[str]] = {cell.axes.get(axis, NONE): set() for cell in cells}
    for cell in cells:
        if axis in cell.versions:
            ran[cell.axes.get(axis, NONE)].add(cell.versions[axis].partition("+")[0])
    shown = {typed: typed.rpartition("/")[2] if axis == "dlc" else typed for typed in ran}
    for typed, versions in ran.items():
        if len(versions) == 1 and not f"{(version := min(versions))}.".startswith(f"{typed.lstrip('=')}."):
            shown[typed] = f"{typed} ({version})"
    return shown
