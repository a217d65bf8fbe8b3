"""Locks drafts of a matrix in memory, to learn what their cells would hold. No lock file is written."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from dlc_matrix.errors import BuildError, CellError, HostError, MatrixError
from dlc_matrix.host.network import Network
from dlc_matrix.locking.locker import Locker
from dlc_matrix.locking.lockfile import Lock
from dlc_matrix.locking.model import SOURCE, LockedCell
from dlc_matrix.locking.resolver import Resolver, UpdatePolicy
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import expand
from dlc_matrix.matrix.parser import parse_matrix
from dlc_matrix.matrix.product import list_combinations
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.starting.draft import Axes, Draft
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory

if TYPE_CHECKING:
    from dlc_matrix.locking.index import IndexListing

Outcome = LockedCell | CellError


class Trial:
    """Resolves each request at most once. It is safe to share between threads."""

    def __init__(
        self, name: str, declarations: Declarations, network: Callable[[], Network], cancellation: Cancellation
    ) -> None:
        self._name = name
        self._cancellation = cancellation
        self._resolver = Resolver(
            Lock(),
            UpdatePolicy.MISSING,
            # `lock` does not use this cache, so it never misses a release because of it.
            lambda: dataclasses.replace(network(), page_cache=cache_directory("init") / "uv"),
            cancellation,
        )
        self._locker = Locker(self._resolver, declarations)
        # This is set when an index is unreachable. No more requests are made after that.
        self.offline: HostError | None = None

    def cells(self, draft: Draft) -> tuple[Cell, ...]:
        matrix = parse_matrix(self._name, draft.render().encode())
        return expand(matrix, list_combinations(matrix, self._locker.chooser.pick), self._locker.chooser.choose).cells

    def lock_one(self, settings: Mapping[str, object], axes: Axes, chosen: Collection[str]) -> Outcome:
        """Lock one cell. Any CUDA build will do, since they all allow the same packages.

        Only the `chosen` packages get their versions one by one, as `lock` chooses them. That takes time.
        """
        try:
            [cell] = self.cells(Draft({**settings, "substitutes": True}, axes))
        except MatrixError as error:
            return BuildError(ReasonCode.NO_CELL, str(error))
        outcome = self._lock(cell, chosen)
        if isinstance(outcome, HostError):
            self.offline = outcome
        return outcome

    def lock_all(self, draft: Draft) -> dict[str, Outcome]:
        cells = self.cells(draft)
        chosen = {name for axes in draft.entries.values() for name in axes}
        with ThreadPoolExecutor() as pool:
            outcomes = pool.map(lambda cell: self._lock(cell, {*chosen, cell.framework or ""}), cells)
            return dict(zip((cell.id for cell in cells), outcomes, strict=True))

    def listing(self, package: str, locked: LockedCell) -> "IndexListing":
        return self._resolver.get_listing(package, locked.cell, dict(locked.declared.sources).get(package))

    def find_missing_wheels(self, locked: LockedCell) -> list[set[str]]:
        """For each package that has wheels only for other Pythons than the cell's, return those Pythons."""
        sources = [pin for pin in locked.pins if SOURCE in pin.files and not pin.url]
        try:
            found = [self.listing(pin.name, locked).pythons_with_wheels(pin.version) for pin in sources]
        except HostError:
            return []
        return [pythons for pythons in found if pythons and locked.cell.python not in pythons]

    def _lock(self, cell: Cell, chosen: Collection[str]) -> Outcome:
        if self.offline:
            return self.offline
        fixed = {*chosen, *(name for name, wanted in cell.packages.items() if wanted.git)}
        try:
            return self._locker.lock(cell, floating=[name for name in cell.packages if name not in fixed])
        except CellError as error:
            self._cancellation.check()
            return error
