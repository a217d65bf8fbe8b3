"""Selects the cells that a command works on, and finds the baseline cell for each of their drift gates."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dlc_matrix.errors import MatrixError, NothingSelectedError, UsageError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import Expansion
from dlc_matrix.matrix.gates import Gate
from dlc_matrix.util.text import join_names, suggest_choice


@dataclass(frozen=True)
class Selection:
    """Table names, cell ids or globs. If there are none, the default tables are selected, or all with `everything`."""

    patterns: tuple[str, ...] = ()
    everything: bool = False

    def includes(self, cell: Cell) -> bool:
        if self.patterns:
            return any(_matches(pattern, cell) for pattern in self.patterns)
        return self.everything or cell.default

    def may_include(self, table: Cell, tables: Collection[str | None]) -> bool:
        """Return whether any cell of this table could be selected, before the ids of its cells are known."""
        return self.includes(table) or any(pattern not in tables for pattern in self.patterns)

    def check_names(self, candidates: Sequence[Cell]) -> None:
        """Reject a pattern that matches nothing. It is probably a typo, which running the other cells would hide."""
        names = list(
            dict.fromkeys([*(name for cell in candidates for name in cell.names), *(cell.id for cell in candidates)])
        )
        unknown = [pattern for pattern in self.patterns if not any(_matches(pattern, cell) for cell in candidates)]
        if unknown:
            fixes = {name: suggest_choice(name, names, limit=8) for name in unknown}
            fixes |= {
                name: "a path for pytest goes after --" for name in unknown if "/" in name or name.endswith(".py")
            }
            raise UsageError("\n".join(f'no table or cell matches "{name}"; {fix}' for name, fix in fixes.items()))

    def select_cells(self, expansion: Expansion) -> tuple[Cell, ...]:
        for pattern in self.patterns:
            if not any(_matches(pattern, cell) for cell in expansion.cells):
                reasons = [entry.reason for entry in expansion.dropped if _matches(pattern, entry.cell)]
                reason = f"was dropped: {reasons[0]}" if reasons else "is excluded"
                raise UsageError(f'every cell that matches "{pattern}" {reason}')
        chosen: dict[str, Cell] = {}
        for cell in filter(self.includes, expansion.cells):
            chosen.setdefault(cell.id, cell)
        if not chosen:
            raise NothingSelectedError("every table has default = false; name one, or pass --all")
        return tuple(chosen.values())


def _matches(pattern: str, cell: Cell) -> bool:
    return pattern in cell.names or fnmatchcase(cell.id, pattern)


def assign_baselines(cells: Sequence[Cell], everything: Sequence[Cell], file: str) -> tuple[Cell, ...]:
    """Set the `baseline` of each drift gate to the id of one cell.

    Baselines are looked up in `everything`, which is the whole matrix, so that they do not depend on the selection.
    """
    errors: dict[Gate, str] = {}

    def assign_to_gate(cell: Cell, gate: Gate) -> Gate:
        if not gate.drift:
            return gate
        ids = list(dict.fromkeys(other.id for other in _find_baselines(cell, gate, everything)))
        if len(ids) != 1:
            message = _describe_baseline_error(cell, gate, ids, everything)
            errors.setdefault(gate, f"{file}: gates: {gate.metric}: {message}")
            return gate
        return dataclasses.replace(gate, baseline=ids[0])

    def assign_to_cell(cell: Cell) -> Cell:
        gates = tuple(assign_to_gate(cell, gate) for gate in cell.settings.gates)
        return dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, gates=gates))

    result = tuple(assign_to_cell(cell) if cell.settings.gates else cell for cell in cells)
    if errors:
        raise MatrixError(list(errors.values()))
    return result


def _find_baselines(cell: Cell, gate: Gate, everything: Sequence[Cell]) -> list[Cell]:
    """Return the cells that match the gate's `baseline` and are most like this cell.

    The default is its table's first.
    """
    baseline = gate.baseline
    if baseline is None:
        return [next(other for other in everything if other.table == cell.table)]
    if isinstance(baseline, str):
        matching = [other for other in everything if baseline in other.names or fnmatchcase(other.id, baseline)]
    else:
        matching = [other for other in everything if all(other.axes.get(axis) == value for axis, value in baseline)]

    # --with does not change which cell is the baseline.
    axes = next((other.axes for other in everything if other.id == cell.id), {}) if cell.replaced else cell.axes

    def similarity(other: Cell) -> tuple[bool, int, bool]:
        return other.table == cell.table, len(other.axes.items() & axes.items()), other.entry == cell.entry

    best = max(map(similarity, matching), default=None)
    return [other for other in matching if similarity(other) == best]


def _describe_baseline_error(cell: Cell, gate: Gate, found: list[str], everything: Sequence[Cell]) -> str:
    if found:
        return f"the baseline of {cell.id} could be {join_names(found[:3])}; give more of its axes, or its id"
    if isinstance(gate.baseline, str):
        suggestion = suggest_choice(gate.baseline, [other.id for other in everything], limit=8)
        return f'no cell matches "{gate.baseline}"; {suggestion}'
    axes = ", ".join(f'{axis} = "{value}"' for axis, value in gate.baseline or ())
    return f"no cell has {axes}; write the values as the matrix has them"
