"""Which cells a command is about."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dlc_matrix.errors import NothingSelectedError, UsageError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import Expansion
from dlc_matrix.util.text import suggest_choice


@dataclass(frozen=True)
class Selection:
    patterns: tuple[str, ...] = ()
    everything: bool = False

    def takes(self, cell: Cell) -> bool:
        if self.patterns:
            return any(_names(pattern, cell) for pattern in self.patterns)
        return self.everything or cell.default

    def may_take(self, table: Cell, tables: Collection[str | None]) -> bool:
        """Whether it could take cells of this table, whose ids are not known yet."""
        return self.takes(table) or any(pattern not in tables for pattern in self.patterns)

    def check_names(self, candidates: Sequence[Cell]) -> None:
        """A pattern that names nothing is a typo, and running the rest would hide it."""
        names = list(dict.fromkeys([*(name for c in candidates for name in c.names), *(c.id for c in candidates)]))
        unknown = [pattern for pattern in self.patterns if not any(_names(pattern, c) for c in candidates)]
        if unknown:
            fixes = {name: suggest_choice(name, names, most=8) for name in unknown}
            fixes |= {name: "a path for pytest goes after --" for name in unknown if "/" in name or ".py" in name[-3:]}
            raise UsageError("\n".join(f'no table or cell matches "{name}"; {fix}' for name, fix in fixes.items()))

    def cells_of(self, expansion: Expansion) -> tuple[Cell, ...]:
        for pattern in self.patterns:
            if not any(_names(pattern, cell) for cell in expansion.cells):
                reasons = [entry.reason for entry in expansion.dropped if _names(pattern, entry.cell)]
                why = f"was dropped: {reasons[0]}" if reasons else "is excluded"
                raise UsageError(f'every cell that matches "{pattern}" {why}')
        chosen: dict[str, Cell] = {}
        for cell in filter(self.takes, expansion.cells):
            chosen.setdefault(cell.id, cell)
        if not chosen:
            raise NothingSelectedError("every table has default = false; name one, or pass --all")
        return tuple(chosen.values())


def _names(pattern: str, cell: Cell) -> bool:
    return pattern in cell.names or fnmatchcase(cell.id, pattern)
