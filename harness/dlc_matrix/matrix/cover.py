"""Reduces a table to the cells that `cover = "pairs"` asks for."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from dlc_matrix.catalog.frameworks import CPU, GLIBC
from dlc_matrix.matrix.axes import is_package, sort_axes
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.pairwise import cover_pairs
from dlc_matrix.matrix.versions import NONE, parse_version_spec

# A value's age. The first item separates the releases from what is older or newer than all of them.
_Age = tuple[int, Version]
_OLDEST, _RELEASE, _LATEST, _UNRELEASED = range(4)
_ZERO = Version("0")
_RESOLUTION_AGES = {"lowest-direct": _OLDEST, "locked": _RELEASE, "highest": _LATEST}


def find_left_out(
    cells: Sequence[Cell], cover: str | None, named: Collection[str], get_layer: Callable[[Cell], Hashable]
) -> set[str]:
    """Return the ids of the cells that a pairwise cover does not need.

    `cover` overrides the cells' own setting. A cell is never left out if its id is in `named`, if it has an error to
    report, or if a cell that stays compares a metric with it.
    """
    tables: dict[int, list[Cell]] = defaultdict(list)
    for cell in cells:
        tables[cell.table_number].append(cell)
    kept = {cell.id for cell in cells if cell.id in named or cell.error}
    for table in tables.values():
        required = [index for index, cell in enumerate(table) if (cover or cell.settings.cover) == "all"]
        if len(required) < len(table) and not all(cell.id in kept for cell in table):
            required = _cover_table(table, required, get_layer)
        kept.update(table[index].id for index in required)
    return {cell.id for cell in cells} - add_baselines(kept, cells)


def add_baselines(cell_ids: Collection[str], cells: Sequence[Cell]) -> set[str]:
    """Return the ids together with those of the cells that their drift gates need, directly or not."""
    baselines = {cell.id: cell.baselines for cell in cells}
    found, pending = set(cell_ids), list(cell_ids)
    while pending:
        added = [baseline for baseline in baselines.get(pending.pop(), ()) if baseline not in found]
        found.update(added)
        pending += added
    return found


def _cover_table(cells: Sequence[Cell], required: Sequence[int], get_layer: Callable[[Cell], Hashable]) -> list[int]:
    axes = sort_axes({axis for cell in cells for axis in cell.axes})
    rows = [(*map(cell.axes.get, axes), cell.entry.number if cell.entry else None) for cell in cells]
    return cover_pairs(rows, {*required, *_find_corners(cells, axes)}, list(map(get_layer, cells)))


def _find_corners(cells: Sequence[Cell], axes: Sequence[str]) -> tuple[int, int]:
    """Return the indexes of the cells that are nearest to having every oldest value, and every newest one.

    Values without an age, such as those of a variable, only break ties. They count in the order of the matrix.
    """
    ranks = {axis: _rank_by_age(axis, {cell.axes.get(axis) for cell in cells}) for axis in axes}
    ranks = {axis: rank for axis, rank in ranks.items() if rank}

    def measure_distance(index: int, *, newest: bool) -> int:
        # A cell that lacks the package tests neither end of its range.
        distance = 0
        for axis, rank in ranks.items():
            position = rank.get(cells[index].axes.get(axis, NONE))
            distance += len(rank) if position is None else len(rank) - 1 - position if newest else position
        return distance

    indexes = range(len(cells))
    return (
        min(indexes, key=lambda index: measure_distance(index, newest=False)),
        min(reversed(indexes), key=lambda index: measure_distance(index, newest=True)),
    )


def _rank_by_age(axis: str, values: Collection[str | None]) -> Mapping[str, int]:
    ages = sorted((age, value) for value in values if value is not None and (age := _get_age(axis, value)))
    return {value: position for position, (_, value) in enumerate(ages)}


def _get_age(axis: str, value: str) -> _Age | None:
    if is_package(axis):
        return _get_package_age(value)
    if axis in ("python", "cuda", "toolkit-cuda"):
        return (_OLDEST, _ZERO) if value == CPU else (_RELEASE, Version(value))
    if axis == "os" and value in GLIBC:
        return _RELEASE, Version(GLIBC[value])
    return (_RESOLUTION_AGES[value], _ZERO) if axis == "resolution" else None


def _get_package_age(value: str) -> _Age | None:
    """Judge by the value as it is written, because the cover must not depend on the lock or on the index."""
    spec = parse_version_spec(value)
    if value == NONE:
        return None
    if spec.git or spec.nightly:
        return _UNRELEASED, _ZERO
    bounds = [(one.operator, Version(one.version.removesuffix(".*"))) for one in SpecifierSet(spec.specifier)]
    if spec.oldest:
        lower = [version for operator, version in bounds if operator in (">=", ">", "~=", "==")]
        return (_RELEASE, max(lower)) if lower else (_OLDEST, _ZERO)
    upper = [version for operator, version in bounds if operator in ("<=", "<", "~=", "==")]
    return (_RELEASE, min(upper)) if upper else (_LATEST, _ZERO)
