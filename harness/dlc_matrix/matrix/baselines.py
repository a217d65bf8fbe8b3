"""Finds the cell that each gate on drift compares with."""

import dataclasses
from collections.abc import Sequence
from fnmatch import fnmatchcase

from dlc_matrix.errors import MatrixError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.measures import Gate
from dlc_matrix.util.text import join_names, suggest_choice


def with_baselines(cells: Sequence[Cell], everything: Sequence[Cell], file: str) -> tuple[Cell, ...]:
    """`everything` is the whole matrix, so that a gate means the same whichever cells are selected."""
    mistakes: dict[Gate, str] = {}

    def settled(cell: Cell, gate: Gate) -> Gate:
        found = list(dict.fromkeys(other.id for other in _candidates(cell, gate, everything))) if gate.drift else []
        if gate.drift and len(found) != 1:
            mistakes.setdefault(gate, f"{file}: gates: {gate.metric}: {_mistake(cell, gate, found, everything)}")
        return dataclasses.replace(gate, baseline=found[0]) if found else gate

    def changed(cell: Cell) -> Cell:
        gates = tuple(settled(cell, gate) for gate in cell.settings.gates)
        return dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, gates=gates))

    result = tuple(changed(cell) if cell.settings.gates else cell for cell in cells)
    if mistakes:
        raise MatrixError(list(mistakes.values()))
    return result


def _candidates(cell: Cell, gate: Gate, everything: Sequence[Cell]) -> list[Cell]:
    wanted = gate.baseline
    if wanted is None:
        return [next(other for other in everything if other.table == cell.table)]
    if isinstance(wanted, str):
        fitting = [other for other in everything if wanted in other.names or fnmatchcase(other.id, wanted)]
    else:
        fitting = [other for other in everything if all(other.axes.get(axis) == value for axis, value in wanted)]

    # --with does not change which cell is the baseline.
    axes = next((other.axes for other in everything if other.id == cell.id), {}) if cell.replaced else cell.axes

    def likeness(other: Cell) -> tuple[bool, int, bool]:
        return other.table == cell.table, len(other.axes.items() & axes.items()), other.entry == cell.entry

    best = max(map(likeness, fitting), default=None)
    return [other for other in fitting if likeness(other) == best]


def _mistake(cell: Cell, gate: Gate, found: list[str], everything: Sequence[Cell]) -> str:
    if found:
        return f"the baseline of {cell.id} could be {join_names(found[:3])}; name more of its axes, or its id"
    if isinstance(gate.baseline, str):
        return f'no cell is "{gate.baseline}"; {suggest_choice(gate.baseline, [c.id for c in everything], most=8)}'
    axes = ", ".join(f'{axis} = "{value}"' for axis, value in gate.baseline or ())
    return f"no cell has {axes}; write the values as the matrix has them"
