"""A matrix file with its lock, and the cells that a command is about."""

import contextlib
import dataclasses
import threading
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.locking.answers import Answers, Asking
from dlc_matrix.locking.locker import Locker
from dlc_matrix.locking.lockfile import read_lock
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import Dropped, combinations, expand
from dlc_matrix.matrix.reading import read_matrix
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.support.cancellation import Cancellation


@dataclass(frozen=True)
class Plan:
    cells: tuple[Cell, ...]
    dropped: tuple[Dropped, ...]
    warnings: tuple[str, ...]
    answers: Answers
    locker: Locker


class Project:
    def __init__(self, file: Path, cancellation: Cancellation) -> None:
        self.cancellation = cancellation
        self.root = file.absolute().parent.resolve()
        self._matrix = read_matrix(str(file), _content(file))
        self._candidates = combinations(self._matrix)
        self.lock_path = file.with_suffix(".lock")
        self.lock = read_lock(self.lock_path)
        self._network: Network | None = None
        self._network_lock = threading.Lock()

    def network(self) -> Network:
        """Read only when needed, which for `plan` is seldom."""
        with self._network_lock:
            self._network = self._network or Network.of_this_machine(self.root)
            return self._network

    def stored_locker(self, platform: str | None = None) -> Locker:
        """One that answers from the lock alone."""
        return Locker(Answers(self.lock, Asking.NOTHING, self.network, self.cancellation), platform)

    def plan(self, selection: Selection, asking: Asking, *, strict: bool = False, platform: str | None = None) -> Plan:
        selection.check_names([cell for _, cell in self._candidates])
        answers = Answers(self.lock, asking, self.network, self.cancellation)
        locker = Locker(answers, platform)
        # The whole matrix is checked, but only the selected cells are worth a question to the index.
        offline = self.stored_locker(platform)
        selected = {cell.id for _, cell in self._candidates if selection.takes(cell)}

        def choose(cell: Cell, name: str) -> str:
            return (locker if cell.id in selected else offline).choose(cell, name)

        expansion = expand(self._matrix, self._candidates, choose)
        self.cancellation.check()
        cells = selection.cells_of(expansion)
        dropped = tuple(entry for entry in expansion.dropped if selection.takes(entry.cell))
        return Plan(tuple(map(_strictly, cells)) if strict else cells, dropped, expansion.warnings, answers, locker)


def _strictly(cell: Cell) -> Cell:
    return dataclasses.replace(
        cell, settings=dataclasses.replace(cell.settings, substitutes=False, without_gpu="require")
    )


def _content(file: Path) -> bytes:
    try:
        return file.read_bytes()
    except OSError as error:
        fix = "write one, or name it with -f FILE"
        with contextlib.suppress(OSError):
            nearby = [file / "matrix.toml", *(folder / file.name for folder in file.absolute().parents)]
            fix = next(
                (f"did you mean -f {path}?" for path in nearby if path != file.absolute() and path.is_file()),
                fix,
            )
        raise UsageError(f"cannot read the matrix {file}: {error.strerror}; {fix}") from None
