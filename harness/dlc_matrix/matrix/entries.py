"""Tells apart the cells that come from different entries of a table's `one-of`."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

from dlc_matrix.matrix.axes import ENV, in_order
from dlc_matrix.matrix.cell import Cell, Entry
from dlc_matrix.matrix.conditions import TABLE_NAME
from dlc_matrix.matrix.ids import cell_id, with_suffix
from dlc_matrix.matrix.keys import ListKey, ValueKey
from dlc_matrix.matrix.sections import Matrix, Table
from dlc_matrix.matrix.settings import SETTINGS, Settings


def varied_settings(settings: Sequence[Settings]) -> frozenset[str]:
    """Return the keys of the settings that are not the same in all of these."""
    first = vars(settings[0])
    return frozenset(
        key.replace("_", "-") for other in settings for key, value in vars(other).items() if value != first[key]
    )


def overridden_by_name(matrix: Matrix, table: Table) -> frozenset[str]:
    """Return the settings and variables that an override changes for a named entry of this table."""
    names = {name for entry in table.one_of if entry.name for name in (entry.name, f"{table.name}-{entry.name}")}
    keys: set[str] = set()
    for override in matrix.overrides:
        if names.intersection(override.when.patterns.get(TABLE_NAME, ())):
            section = override.section
            replaced = [name for name in section.settings if isinstance(SETTINGS[name], ValueKey | ListKey)]
            keys.update(replaced, section.extensions, (axis for axis in section.axes if axis.startswith(ENV)))
    return frozenset(keys)


def tell_apart(cells: Sequence[Cell]) -> list[Cell]:
    """Number the cells of one table that differ but would share an id. Every other id stays as it is."""
    by_id = _by_id(cells)
    cells = [_with_platform_in_id(cell, by_id[cell.id]) for cell in cells]
    by_id = _by_id(cells)
    result = [_numbered(cell, by_id[cell.id]) for cell in cells]
    any_numbered = any(before.id != after.id for before, after in zip(cells, result, strict=True))
    if any_numbered or any(cell.entry and cell.entry.name and cell.entry.varied for cell in cells):
        return [dataclasses.replace(cell, entry=dataclasses.replace(_entry(cell), shown=True)) for cell in result]
    return result


def _by_id(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    found: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        found[cell.id].append(cell)
    return found


def _with_platform_in_id(cell: Cell, with_same_id: Sequence[Cell]) -> Cell:
    """Where entries differ in their platform, that says more than a number would."""
    platform = cell.settings.platform
    if platform is None or all(other.settings.platform == platform for other in with_same_id):
        return cell
    axes, named = {**cell.axes, "platform": platform}, tuple(in_order([*cell.named, "platform"]))
    identifier = cell_id(cell.prefix, {axis: axes[axis] for axis in named})
    return dataclasses.replace(cell, id=identifier, axes={axis: axes[axis] for axis in in_order(axes)}, named=named)


def _numbered(cell: Cell, with_same_id: Sequence[Cell]) -> Cell:
    if len(with_same_id) == 1 or _entry(cell).name:
        return cell
    equal = [other for other in with_same_id if other.definition == cell.definition]
    if len(equal) == len(with_same_id):
        return cell
    # An entry that repeats an earlier one takes its number, so that the two become one cell.
    entry = _entry(equal[0])
    return dataclasses.replace(cell, id=with_suffix(cell.id, str(entry.number)), entry=entry)


def _entry(cell: Cell) -> Entry:
    assert cell.entry is not None
    return cell.entry
