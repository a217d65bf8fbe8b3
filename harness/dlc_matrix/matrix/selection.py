"""Which cells a command is about."""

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
    patterns: tuple[str, ...] = ()
    everything: bool = False

    def includes(self, cell: Cell) -> bool:
        if self.patterns:
            return any(_matches(pattern, cell) for pattern in self.patterns)
        return self.everything or cell.default

    def may_include(self, table: Cell, tables: Collection[str | None]) -> bool:
        """Whether it could take cells of this table, whose ids are not known yet."""
        return self.includes(table) or any(pattern not in tables for pattern in self.patterns)

    def check_names(self, candidates: Sequence[Cell]) -> None:
        """A pattern that names nothing is a typo, and running the rest would hide it."""
        names = list(dict.fromkeys([*(name for c in candidates for name in c.names), *(c.id for c in candidates)]))
        unknown = [pattern for pattern in self.patterns if not any(_matches(pattern, c) for c in candidates)]
        if unknown:
            fixes = {name: suggest_choice(name, names, most=8) for name in unknown}
            fixes |= {name: "a path for pytest goes after --" for name in unknown if "/" in name or ".py" in name[-3:]}
            raise UsageError("\n".join(f'no table or cell matches "{name}"; {fix}' for name, fix in fixes.items()))

    def select_cells(self, expansion: Expansion) -> tuple[Cell, ...]:
        for pattern in self.patterns:
            if not any(_matches(pattern, cell) for cell in expansion.cells):
                reasons = [entry.reason for entry in expansion.dropped if _matches(pattern, entry.cell)]
                why = f"was dropped: {reasons[0]}" if reasons else "is excluded"
                raise UsageError(f'every cell that matches "{pattern}" {why}')
        chosen: dict[str, Cell] = {}
        for cell in filter(self.includes, expansion.cells):
            chosen.setdefault(cell.id, cell)
        if not chosen:
            raise NothingSelectedError("every table has default = false; name one, or pass --all")
        return tuple(chosen.values())


def _matches(pattern: str, cell: Cell) -> bool:
    return pattern in cell.names or fnmatchcase(cell.id, pattern)


def assign_baselines(cells: Sequence[Cell], everything: Sequence[Cell], file: str) -> tuple[Cell, ...]:
    """`everything` is the whole matrix, so that a gate means the same whichever cells are selected."""
    errors: dict[Gate, str] = {}

    def settled(cell: Cell, gate: Gate) -> Gate:
        found = list(dict.fromkeys(other.id for other in _find_baselines(cell, gate, everything))) if gate.drift else []
        if gate.drift and len(found) != 1:
            errors.setdefault(
                gate, f"{file}: gates: {gate.metric}: {_describe_baseline_error(cell, gate, found, everything)}"
            )
        return dataclasses.replace(gate, baseline=found[0]) if found else gate

    def changed(cell: Cell) -> Cell:
        gates = tuple(settled(cell, gate) for gate in cell.settings.gates)
        return dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, gates=gates))

    result = tuple(changed(cell) if cell.settings.gates else cell for cell in cells)
    if errors:
        raise MatrixError(list(errors.values()))
    return result


def _find_baselines(cell: Cell, gate: Gate, everything: Sequence[Cell]) -> list[Cell]:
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


def _describe_baseline_error(cell: Cell, gate: Gate, found: list[str], everything: Sequence[Cell]) -> str:
    if found:
        return f"the baseline of {cell.id} could be {join_names(found[:3])}; name more of its axes, or its id"
    if isinstance(gate.baseline, str):
        return f'no cell is "{gate.baseline}"; {suggest_choice(gate.baseline, [c.id for c in everything], most=8)}'
    axes = ", ".join(f'{axis} = "{value}"' for axis, value in gate.baseline or ())
    return f"no cell has {axes}; write the values as the matrix has them"
