"""Locks drafts of a matrix in memory, to learn what their cells would hold. No lock file is written."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from dlc_matrix.errors import BuildProblem, CellProblem, HostProblem, MatrixError
from dlc_matrix.host.network import Network
from dlc_matrix.locking.answers import Answers, Asking
from dlc_matrix.locking.locker import Locker
from dlc_matrix.locking.lockfile import Lock
from dlc_matrix.locking.model import SOURCE, LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import expand
from dlc_matrix.matrix.product import combinations
from dlc_matrix.matrix.reading import read_matrix
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.starting.draft import Axes, Draft
from dlc_matrix.support.cancellation import Cancellation

if TYPE_CHECKING:
    from dlc_matrix.locking.releases import Listing

Outcome = LockedCell | CellProblem


class Trial:
    """Safe to share between threads. Each question is put to the index once."""

    def __init__(
        self, name: str, declarations: Declarations, network: Callable[[], Network], cancellation: Cancellation
    ) -> None:
        self._name = name
        self._cancellation = cancellation
        self._answers = Answers(Lock(), Asking.WHAT_IS_MISSING, network, cancellation)
        self._locker = Locker(self._answers, declarations)
        # Set once an index has not answered. Nothing more is asked after that.
        self.offline: HostProblem | None = None

    def cells(self, draft: Draft) -> tuple[Cell, ...]:
        matrix = read_matrix(self._name, draft.render().encode())
        return expand(matrix, combinations(matrix, self._locker.chooser.pick), self._locker.chooser.choose).cells

    def lock_one(self, settings: Mapping[str, object], axes: Axes) -> Outcome:
        """Lock one cell. Any CUDA build will do, since they all allow the same packages."""
        try:
            [cell] = self.cells(Draft({**settings, "substitutes": True}, axes))
        except MatrixError as error:
            return BuildProblem("no-cell", str(error))
        outcome = self._lock(cell)
        if isinstance(outcome, HostProblem):
            self.offline = outcome
        return outcome

    def lock_all(self, draft: Draft) -> dict[str, Outcome]:
        cells = self.cells(draft)
        with ThreadPoolExecutor() as pool:
            return dict(zip((cell.id for cell in cells), pool.map(self._lock, cells), strict=True))

    def listing(self, package: str, locked: LockedCell) -> "Listing":
        return self._answers.listing(package, locked.cell, dict(locked.declared.sources).get(package))

    def lacks_wheels(self, locked: LockedCell) -> list[str]:
        """Return the packages that would be compiled only because they have no wheel for the cell's Python."""
        sources = [pin for pin in locked.pins if SOURCE in pin.files and not pin.url]
        try:
            return [pin.name for pin in sources if self.listing(pin.name, locked).has_linux_wheels(pin.version)]
        except HostProblem:
            return []

    def _lock(self, cell: Cell) -> Outcome:
        if self.offline:
            return self.offline
        try:
            return self._locker.lock(cell)
        except CellProblem as problem:
            self._cancellation.check()
            return problem
