"""Multiplies the tables out."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from dlc_matrix.errors import CellError
from dlc_matrix.matrix.axes import in_order
from dlc_matrix.matrix.cell import Cell, Entry, Pick
from dlc_matrix.matrix.entries import overridden_by_name, tell_apart, varied_settings
from dlc_matrix.matrix.ids import cell_id
from dlc_matrix.matrix.keys import field_name, merge_settings
from dlc_matrix.matrix.long_form import PLAIN, Options
from dlc_matrix.matrix.origins import merged_axes, with_implied_axes
from dlc_matrix.matrix.sections import Matrix, Section, Table
from dlc_matrix.matrix.settings import Settings

MOST_CELLS = 20_000


class _Value(NamedTuple):
    text: str
    options: Options
    problem: CellError | None = None


def combinations(matrix: Matrix, pick: Pick) -> list[tuple[Table, Cell]]:
    """Every combination, before excludes and overrides. Raises all the mistakes that show so far."""
    found: list[tuple[Table, Cell]] = []
    for table in matrix.tables:
        cells: list[Cell] = []
        for section, blank in _blank_cells(matrix, table):
            cells += _product(matrix, table, section, blank, pick, len(found) + len(cells))
        found += [(table, cell) for cell in (tell_apart(cells) if table.one_of else cells)]
    matrix.document.raise_mistakes()
    return found


def with_settings(settings: Settings, section: Section) -> Settings:
    merged = merge_settings(settings, section.settings)
    extended = {name: (*getattr(merged, field_name(name)), *items) for name, items in section.extensions.items()}
    return merge_settings(merged, extended) if extended else merged


def with_platform(cell: Cell) -> Cell:
    """Copy the `platform` axis into the settings. It stays an axis only if it is part of the id."""
    if "platform" not in cell.axes:
        return cell
    axes = {axis: value for axis, value in cell.axes.items() if axis != "platform" or axis in cell.named}
    settings = dataclasses.replace(cell.settings, platform=cell.axes["platform"])
    return dataclasses.replace(cell, axes=axes, settings=settings)


def _blank_cells(matrix: Matrix, table: Table) -> Iterator[tuple[Section, Cell]]:
    """Yield each entry of `one-of` with a cell that has its settings and no axes yet."""
    shared = with_settings(with_settings(Settings(), matrix.defaults), table.section)
    sections = table.one_of or (Section(),)
    settings = [with_settings(shared, section) for section in sections]
    varied = varied_settings(settings) | overridden_by_name(matrix, table)
    for number, (section, own) in enumerate(zip(sections, settings, strict=True), start=1):
        entry = Entry(number, section.name, varied) if table.one_of else None
        yield section, Cell("", {}, own, table.name, table.default, entry=entry)


def _product(matrix: Matrix, table: Table, entry: Section, blank: Cell, pick: Pick, so_far: int) -> Iterator[Cell]:
    merged = merged_axes((matrix.defaults, table.section, entry), matrix.document)
    names = in_order(merged)
    places = {axis: matrix.document.place(found.path) for axis, found in merged.items()}
    named = tuple(axis for axis in names if merged[axis].named)
    blank = dataclasses.replace(blank, id=cell_id(blank.prefix, {}), named=named, places=places)
    lists = [_values(blank, axis, merged[axis].values, pick) for axis in names]
    if (size := so_far + math.prod(map(len, lists))) > MOST_CELLS:
        if not matrix.document.has_mistake(table.path):
            matrix.document.mistake(table.path, f"{size:,} cells is over the limit of {MOST_CELLS:,}; shorten a list")
        return
    # An entry's name stands for the versions that it sets, unless it lists several.
    stood_for = [axis for axis, found in entry.axes.items() if entry.name and len(found.values) == 1]
    in_id = [axis for axis in named if axis not in stood_for or any(one.pick for one in merged[axis].values.values())]
    for combination in itertools.product(*lists):
        chosen = dict(zip(names, combination, strict=True))
        cell = dataclasses.replace(
            blank,
            id=cell_id(blank.prefix, {axis: chosen[axis].text for axis in in_id}),
            axes={axis: value.text for axis, value in chosen.items()},
            options={axis: value.options for axis, value in chosen.items() if value.options is not PLAIN},
            problem=next((value.problem for value in combination if value.problem), None),
        )
        yield with_implied_axes(with_platform(cell))


def _values(blank: Cell, axis: str, typed: Mapping[str, Options], pick: Pick) -> list[_Value]:
    found: dict[str, _Value] = {}
    for text, options in typed.items():
        if options.pick not in ("all", "minors"):
            found[text] = _Value(text, options)
            continue
        try:
            picked = pick(dataclasses.replace(blank, axes={axis: text}, options={axis: options}), axis)
            found |= {one: _Value(one, options) for one in picked}
        except CellError as problem:  # one cell stands for those that cannot be named
            found[text] = _Value(text, options, problem)
    return list(found.values())
