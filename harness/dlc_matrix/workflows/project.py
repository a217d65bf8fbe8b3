"""Loads a matrix file with its lock, and expands it into the cells that a command selects."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import CellError, MatrixError, UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.locking.bounds import require_lower_bounds
from dlc_matrix.locking.locker import Locker
from dlc_matrix.locking.lockfile import Lock, read_lock
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.resolver import NotLockedError, Resolver, UpdatePolicy
from dlc_matrix.locking.substitutes import SubstituteStore
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.document import MAX_FILE_SIZE
from dlc_matrix.matrix.expansion import DroppedCell, Expansion, apply_overrides, expand
from dlc_matrix.matrix.parser import parse_matrix
from dlc_matrix.matrix.product import list_combinations
from dlc_matrix.matrix.replacements import Replacement
from dlc_matrix.matrix.selection import Selection, assign_baselines
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.model import ProjectError
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.text import digest
from dlc_matrix.workflows.replacements import describe_duplicates, replace_in_cells


@dataclass(frozen=True)
class Plan:
    cells: tuple[Cell, ...]
    dropped: tuple[DroppedCell, ...]
    warnings: tuple[str, ...]
    resolver: Resolver
    locker: Locker
    # The pins of cells that do not come from the lock, such as cells that use the installed packages.
    settled: Mapping[str, LockedCell | CellError] | None = None
    # The arguments of --with. A plan that has any is never written to the lock.
    replacements: tuple[str, ...] = ()
    # The selected cells that a pairwise cover does not need. They are not among `cells`.
    left_out: tuple[Cell, ...] = ()
    # The arguments of --with as values, in which a local directory has become a commit.
    replaced: tuple[Replacement, ...] = ()


class Project:
    def __init__(self, file: Path, cancellation: Cancellation) -> None:
        self.cancellation = cancellation
        self.root = file.absolute().parent.resolve()
        self._matrix = parse_matrix(str(file), _read_matrix_file(file))
        self.hash = digest(repr(self._matrix.document.values))
        self._network: Once[Network] = Once()
        self.declarations = Declarations(
            self.root, self.network, cancellation, self._locked_requirements, lambda: self.lock.has_first_rules()
        )
        self._unpicked = list_combinations(self._matrix, _refuse_to_pick)
        self.default_indexes = self._matrix.defaults.indexes
        self.file = file
        self.lock_path = file.with_suffix(".lock")
        self.lock = read_lock(self.lock_path)

    def copy(self) -> "Project":
        """Return the same project with a lock of its own, which can gain entries without affecting this one."""
        other = copy.copy(self)
        other.lock = Lock(**{name: copy.copy(value) for name, value in vars(self.lock).items()})
        return other

    def network(self) -> Network:
        """Return the network settings. They are read on first use, because `plan` seldom needs them."""
        return self._network.get(None, lambda: Network.from_environment(self.root))

    def _locked_requirements(self) -> list[str]:
        return [text for inputs in list(self.lock.resolutions) for text in inputs.requires]

    def stored_locker(self, platform: str | None = None) -> Locker:
        """Return a locker that uses only the lock, and never contacts an index."""
        return Locker(self._resolver(UpdatePolicy.NOTHING), self.declarations, platform)

    def plan(
        self,
        selection: Selection,
        policy: UpdatePolicy,
        *,
        strict: bool = False,
        platform: str | None = None,
        replacements: Sequence[Replacement] = (),
    ) -> Plan:
        resolver = self._resolver(policy)
        locker = Locker(resolver, self.declarations, platform)
        # The whole matrix is checked, but the index is contacted only for the selected cells.
        online, offline = locker.chooser, self.stored_locker(platform).chooser
        tables = {table.name for table in self._matrix.tables}

        def pick(cell: Cell, name: str) -> list[str]:
            return (online if selection.may_include(cell, tables) else offline).pick(cell, name)

        picks = any(cell.error for _, cell in self._unpicked)
        candidates = list_combinations(self._matrix, pick) if picks else self._unpicked
        selection.check_names([cell for _, cell in candidates])
        selected = {cell.id for _, cell in candidates if selection.includes(cell)}

        def choose(cell: Cell, name: str) -> str:
            return (online if cell.id in selected else offline).choose(cell, name)

        expansion = expand(self._matrix, candidates, choose)
        self.cancellation.check()
        cells: Sequence[Cell] = selection.select_cells(expansion)
        dropped = [entry for entry in expansion.dropped if selection.includes(entry.cell)]
        warnings = expansion.warnings
        if replacements:
            by_id = {cell.id: cell for _, cell in reversed(candidates) if selection.includes(cell)}
            cells, impossible = replace_in_cells(
                cells, by_id, replacements, lambda cell: apply_overrides(self._matrix, cell, choose)
            )
            dropped += impossible
            warnings += (*(f"dropped {one.cell.id}: {one.reason}" for one in impossible), *describe_duplicates(cells))
        cells = assign_baselines(cells, expansion.cells, str(self.file))
        cells = tuple(map(make_strict, cells)) if strict else cells
        shown = tuple(map(str, replacements))
        return Plan(cells, tuple(dropped), warnings, resolver, locker, replacements=shown, replaced=tuple(replacements))

    def combinations(self, selection: Selection) -> list[Cell]:
        """Return the selected cells as their tables define them, without applying rules or contacting an index."""
        cells = [cell for _, cell in self._unpicked]
        selection.check_names(cells)
        return list(selection.select_cells(Expansion(tuple(cells), (), ())))

    def overridden(self, cell: Cell) -> Cell:
        return apply_overrides(self._matrix, cell, self.stored_locker().chooser.choose)

    def plan_of(self, cells: Sequence[Cell], settled: Mapping[str, LockedCell | CellError]) -> Plan:
        return Plan(tuple(cells), (), (), self._resolver(UpdatePolicy.NOTHING), self.stored_locker(), settled)

    def check_code(self, cells: Sequence[Cell]) -> None:
        """Raise MatrixError if the matrix names a file or an extra that the code does not have."""
        mistakes = []
        for cell in cells:
            try:
                require_lower_bounds(cell, self.declarations.for_cell(cell))
            except ProjectError as error:
                mistakes.append(error.message)
            except CellError:
                continue  # the same error is raised for this cell when it is locked
        if mistakes:
            raise MatrixError(list(dict.fromkeys(mistakes)))

    def _resolver(self, policy: UpdatePolicy) -> Resolver:
        return Resolver(self.lock, policy, self.network, self.cancellation, SubstituteStore(self.lock_path))


def _refuse_to_pick(cell: Cell, name: str) -> list[str]:
    raise NotLockedError(f"list of {name}'s releases")


def make_strict(cell: Cell) -> Cell:
    return dataclasses.replace(
        cell, settings=dataclasses.replace(cell.settings, substitutes=False, without_gpu="require")
    )


def _read_matrix_file(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            return stream.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        fix = "write one with `dlc-matrix init`, or name it with -f FILE"
        with contextlib.suppress(OSError):
            nearby = [file / "matrix.toml", *(directory / file.name for directory in file.absolute().parents)]
            fix = next(
                (f"did you mean -f {path}?" for path in nearby if path != file.absolute() and path.is_file()),
                fix,
            )
        raise UsageError(f"cannot read the matrix {file}: {error.strerror}; {fix}") from None
