"""From every combination to the cells: excludes, overrides, and what cannot exist."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dlc_matrix.errors import CellError
from dlc_matrix.matrix.axes import in_order
from dlc_matrix.matrix.cell import Cell, Choose
from dlc_matrix.matrix.conditions import Condition
from dlc_matrix.matrix.feasibility import contradiction, why_dropped
from dlc_matrix.matrix.long_form import PLAIN
from dlc_matrix.matrix.positions import KeyPath
from dlc_matrix.matrix.product import with_platform, with_settings
from dlc_matrix.matrix.sections import Matrix, Section, Table


@dataclass(frozen=True)
class Dropped:
    cell: Cell
    reason: str


@dataclass(frozen=True)
class Expansion:
    # A cell that two tables share appears once for each, so that either table selects it.
    cells: tuple[Cell, ...]
    dropped: tuple[Dropped, ...]
    warnings: tuple[str, ...]


def expand(matrix: Matrix, candidates: Sequence[tuple[Table, Cell]], choose: Choose) -> Expansion:
    rules = _Rules(matrix, choose)
    cells, dropped = [], []
    first_with_id: dict[str, tuple[Table, Cell]] = {}
    for table, candidate in candidates:
        if (cell := rules.apply(table, candidate)) is None:
            continue
        if wrong := contradiction(cell):
            matrix.document.mistake(table.path, wrong)
        elif reason := why_dropped(cell):
            dropped.append((table, Dropped(cell, reason)))
        else:
            cells.append((table, cell))
            _check_same(matrix, first_with_id.setdefault(cell.id, (table, cell)), (table, cell))
    for table in matrix.tables:
        reasons = [entry.reason for owner, entry in dropped if owner is table]
        if not any(owner is table for owner, _ in cells) and (reasons or table.excludes):
            why = reasons[0] if reasons else "exclude removes them all"
            matrix.document.mistake(table.path, f"this table is left with no cell: {why}")
    matrix.document.raise_mistakes()
    warnings = (*rules.warnings(), *_lost_values(cells, dropped), *_guessed_specs(cell for _, cell in cells))
    return Expansion(tuple(cell for _, cell in cells), tuple(entry for _, entry in dropped), warnings)


def _lost_values(cells: Sequence[tuple[Table, Cell]], dropped: Sequence[tuple[Table, Dropped]]) -> list[str]:
    """Someone who lists a version believes that it is tested."""
    used = {(table.path, *pair) for table, cell in cells for pair in cell.axes.items()}
    lost: dict[tuple[object, ...], str] = {}
    for table, entry in dropped:
        for axis, value in entry.cell.axes.items():
            listed = axis in entry.cell.named and entry.cell.options_of(axis).pick in (None, "ends")
            if listed and (key := (table.path, axis, value)) not in used:
                lost.setdefault(key, f'{entry.cell.places[axis]}: {axis}: "{value}" is in no cell: {entry.reason}')
    return list(lost.values())


def _guessed_specs(cells: Iterable[Cell]) -> list[str]:
    warnings = (
        f"{cell.places['dlc']}: dlc: {cell.spec.name} is not among the released images that this dlc-matrix knows; "
        "it is built from what its tag says, without the image's other pins"
        for cell in cells
        if cell.spec and cell.spec.uri.vendor == "huggingface" and not cell.spec.catalogued
    )
    return list(dict.fromkeys(warnings))


def overridden(matrix: Matrix, cell: Cell, choose: Choose) -> Cell:
    """For a cell that no table made."""
    return _Rules(matrix, choose).override(cell, [])


class _Rules:
    """Applies excludes and overrides, and remembers which of them ever matched."""

    def __init__(self, matrix: Matrix, choose: Choose) -> None:
        self._matrix = matrix
        self._choose = choose
        self._matched: set[KeyPath] = set()

    def apply(self, table: Table, original: Cell) -> Cell | None:
        problems: list[CellError] = []
        if self._holding(table.excludes, original, problems):
            return None
        return self.override(original, problems)

    def override(self, original: Cell, problems: list[CellError]) -> Cell:
        cell = original
        # Every condition sees the cell as the table made it, never an earlier override's work.
        for override in self._matrix.overrides:
            if self._holding([override.when], original, problems):
                cell = self._overridden(cell, override.section)
        return dataclasses.replace(cell, problem=problems[0]) if problems else cell

    def warnings(self) -> tuple[str, ...]:
        conditions = [condition for table in self._matrix.tables for condition in table.excludes]
        conditions += [override.when for override in self._matrix.overrides]
        return tuple(
            self._matrix.document.describe(condition.path, "it matches no cell")
            for condition in conditions
            if condition.path not in self._matched
        )

    def _holding(self, conditions: Sequence[Condition], cell: Cell, problems: list[CellError]) -> bool:
        holds = False
        for condition in conditions:
            try:
                if not condition.holds(cell, self._choose):
                    continue
                holds = True
            except CellError as problem:
                problems.append(problem)
            self._matched.add(condition.path)  # one that may match is no cause for a warning
        return holds

    def _overridden(self, cell: Cell, section: Section) -> Cell:
        axes, options = dict(cell.axes), dict(cell.options)
        for axis, found in section.axes.items():
            axes[axis], options[axis] = next(iter(found.values.items()))
        places = {axis: self._matrix.document.place(found.path) for axis, found in section.axes.items()}
        changed = dataclasses.replace(
            cell,
            axes={axis: axes[axis] for axis in in_order(axes)},
            settings=with_settings(cell.settings, section),
            options={axis: found for axis, found in options.items() if found != PLAIN},
            implied=cell.implied.difference(section.axes),
            places={**cell.places, **places},
        )
        return with_platform(changed)


def _check_same(matrix: Matrix, first: tuple[Table, Cell], second: tuple[Table, Cell]) -> None:
    (first_table, one), (table, other) = first, second
    if one is other:
        return
    mine, theirs = one.definition, other.definition
    differing = ", ".join(sorted(key for key in mine.keys() | theirs.keys() if mine.get(key) != theirs.get(key)))
    if differing and table is first_table:
        matrix.document.mistake(
            (*table.path, "one-of"),
            f"two entries make the cell {one.id}, and they differ in {differing}; give the entries different names",
        )
    elif differing:
        matrix.document.mistake(
            table.path,
            f"cell {one.id} also comes from {matrix.document.place(first_table.path)}, with another "
            f"{differing}; give the tables different names",
        )
