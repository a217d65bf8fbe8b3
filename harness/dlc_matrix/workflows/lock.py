"""Locks cells, and keeps matrix.lock in step with the matrix."""

import dataclasses
import glob
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from dlc_matrix.errors import CellError, HostError, UsageError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.locking.locker import Locker
from dlc_matrix.locking.lockfile import Lock, read_lock, render_lock
from dlc_matrix.locking.model import Conflict, LockedCell
from dlc_matrix.locking.resolver import NotLockedError, UpdatePolicy
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.projects.model import ProjectError
from dlc_matrix.util.files import write_atomically
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project

# How many cells are resolved at once. uv spends most of its time waiting for the index.
_RESOLVERS = 8
_UNRESOLVED_ERRORS = (NotLockedError, ProjectError, HostError)
_EVERYTHING = Selection(everything=True)

Locked = dict[str, LockedCell | CellError]


def lock(
    project: Project, selection: Selection, progress: Progress, *, upgrade: bool, strict: bool = False
) -> tuple[Plan, Locked]:
    """Lock the selected cells and write matrix.lock."""
    before = _try_lock_all(project.plan(_EVERYTHING, UpdatePolicy.NOTHING)) if upgrade and selection.patterns else {}
    plan = project.plan(selection, UpdatePolicy.EVERYTHING if upgrade else UpdatePolicy.MISSING, strict=strict)
    project.check_code(plan.cells)
    locked = _lock_with_progress(plan, plan.cells, progress)
    # Other cells share the upgraded choices, and must not be left stale by them.
    if others := [
        glob.escape(cell_id)
        for cell_id, outcome in before.items()
        if cell_id not in locked and isinstance(outcome, LockedCell)
    ]:
        rest = project.plan(_EVERYTHING, UpdatePolicy.MISSING)
        _lock_with_progress(rest, list(filter(Selection(tuple(others)).includes, rest.cells)), progress)
    _report_moves(project, locked, progress)
    try:
        changed = _save(project)
    except OSError as error:
        raise UsageError(f"cannot write {project.lock_path}: {error.strerror}; make its directory writable") from None
    _report_notes(locked, progress)
    if count := sum(isinstance(outcome, LockedCell) and outcome.is_substitute for outcome in locked.values()):
        progress.warn(
            f"PyTorch's index is unreachable, so this machine uses a substitute for {pluralize(count, 'cell')}; "
            f"to put the right builds in {project.lock_path}, run `dlc-matrix lock` where that index is reachable"
        )
    progress.note(f"wrote {project.lock_path}" if changed else f"{project.lock_path} is unchanged")
    return plan, locked


def require_fresh(project: Project, plan: Plan) -> None:
    """Raise UsageError unless the lock covers every cell of the plan, as --locked requires."""
    stale = [
        f"  {cell_id}: {outcome}"
        for cell_id, outcome in _try_lock_all(plan).items()
        if isinstance(outcome, NotLockedError)
    ]
    if stale:
        state = f"is stale for {pluralize(len(stale), 'cell')}" if project.lock_path.exists() else "does not exist"
        raise UsageError("\n".join([f"{project.lock_path} {state}; run `dlc-matrix lock` and commit it", *stale[:10]]))


def lock_missing(project: Project, plan: Plan, cells: Sequence[Cell], progress: Progress) -> Locked:
    """Lock the cells that are not locked yet, and write matrix.lock only if that added to it."""
    if plan.settled is not None:
        return {cell.id: plan.settled[cell.id] for cell in cells}
    stored = project.stored_locker()
    locked: Locked = {cell.id: _try_lock(stored, cell) for cell in cells}
    # A substitute is kept only if the index that it stands in for is still unreachable.
    if any(isinstance(outcome, CellError) or outcome.is_substitute for outcome in locked.values()):
        locked = _lock_with_progress(plan, cells, progress)
        if not plan.replacements:
            _report_moves(project, locked, progress)
    _report_warnings(locked, progress)
    if plan.replacements:
        return locked
    try:
        if project.lock != read_lock(project.lock_path) and _save(project):
            progress.note(f"wrote {project.lock_path}")
    except OSError as error:
        progress.warn(f"cannot write {project.lock_path}: {error.strerror}; the next run may get other versions")
    return locked


def _report_moves(project: Project, locked: Locked, progress: Progress) -> None:
    """Name each package of the matrix whose version differs from the one in matrix.lock. Call this before saving."""
    stored = {
        (cell_id, request.target.platform): {pin.name: pin.version for pin in resolution.result}
        for request, resolution in read_lock(project.lock_path).resolutions.items()
        if not isinstance(resolution.result, Conflict)
        for cell_id in resolution.cells
    }
    for cell_id, outcome in locked.items():
        if isinstance(outcome, LockedCell) and not outcome.is_substitute:
            old, new = stored.get((cell_id, outcome.target.platform), {}), outcome.versions
            for name in outcome.cell.packages:
                if name in old and name in new and old[name] != new[name]:
                    progress.note(f"{cell_id}: {name} moved from {old[name]} to {new[name]}")


def _report_notes(locked: Locked, progress: Progress) -> None:
    for cell_id, outcome in locked.items():
        for note in outcome.notes if isinstance(outcome, LockedCell) else ():
            progress.note(f"{cell_id}: {note}")
    _report_warnings(locked, progress)


def _report_warnings(locked: Locked, progress: Progress) -> None:
    """Print each warning once, however many cells have it."""
    cells_by_warning: dict[str, list[str]] = {}
    for cell_id, outcome in locked.items():
        for warning in outcome.warnings if isinstance(outcome, LockedCell) else ():
            cells_by_warning.setdefault(warning, []).append(cell_id)
    for warning, (first, *others) in cells_by_warning.items():
        cells = f"{first} and {pluralize(len(others), 'other cell')}" if others else first
        progress.warn(f"{cells}: {warning}")


def _try_lock(locker: Locker, cell: Cell) -> LockedCell | CellError:
    try:
        return locker.lock(cell)
    except CellError as error:
        return error


def _try_lock_all(plan: Plan) -> Locked:
    return {cell.id: _try_lock(plan.locker, cell) for cell in plan.cells}


def _lock_with_progress(plan: Plan, cells: Sequence[Cell], progress: Progress) -> Locked:
    if not cells:
        return {}
    with (
        progress.task(f"locking {pluralize(len(cells), 'cell')}") as update,
        ThreadPoolExecutor(_RESOLVERS) as pool,
    ):
        locked = {}
        for cell, outcome in zip(cells, pool.map(lambda cell: _try_lock(plan.locker, cell), cells), strict=True):
            locked[cell.id] = outcome
            update(f"{len(locked)} done")
    return locked


def _save(project: Project) -> bool:
    pruned = _prune(project)
    if project.lock_path.exists() and pruned == read_lock(project.lock_path):
        return False
    write_atomically(project.lock_path.resolve(), render_lock(pruned))
    return True


def _prune(project: Project) -> Lock:
    """Return the lock without the entries that no cell uses on any of the architectures in the lock."""
    lock, kept = project.lock, Lock()
    for platform in sorted({host_architecture(), *(inputs.target.platform for inputs in lock.resolutions)}):
        plan = project.plan(_EVERYTHING, UpdatePolicy.NOTHING, platform=platform)
        # A stale cell keeps its old pins, so that it stays close to them when it is locked again.
        waiting = {
            cell_id for cell_id, outcome in _try_lock_all(plan).items() if isinstance(outcome, _UNRESOLVED_ERRORS)
        }
        kept.choices |= {key: lock.choices[key] for key in plan.resolver.used_choices if key in lock.choices}
        kept.obstacles |= {key: lock.obstacles[key] for key in plan.resolver.used_choices if key in lock.obstacles}
        for inputs, resolution in lock.resolutions.items():
            users = plan.resolver.used_requests.get(inputs, set()) | waiting.intersection(resolution.cells)
            if users and inputs.target.platform == platform:
                kept.resolutions[inputs] = dataclasses.replace(resolution, cells=tuple(sorted(users)))
    return kept
