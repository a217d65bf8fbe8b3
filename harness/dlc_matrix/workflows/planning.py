"""Turns a command's choice of cells into a plan."""

import dataclasses
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.cover import find_left_out
from dlc_matrix.matrix.replacements import Replacement, parse_replacements
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.runtimes.registry import uses_lock
from dlc_matrix.scheduling.durations import Durations, load_shared_durations
from dlc_matrix.scheduling.order import get_family_key
from dlc_matrix.scheduling.shards import Shard, select_shard
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.replacements import snapshot_local_sources


@dataclass(frozen=True)
class PlanRequest:
    """The cells that a command asks for. Apart from the first two, each field is the option of the same name."""

    selection: Selection
    replacements: tuple[str, ...] = ()  # the arguments of --with
    shard: tuple[int, int] | None = None
    durations: Path | None = None
    runtime: str | None = None
    strict: bool = False
    locked: bool = False
    cover: str | None = None


def plan_to_list(project: Project, request: PlanRequest) -> Plan:
    """Return the cells that `plan` shows."""
    plan = project.plan(request.selection, UpdatePolicy.MISSING, replacements=_read_replacements(request))
    return restrict_to_shard(project, _apply_cover(plan, request), request)


def plan_to_build(project: Project, request: PlanRequest, progress: Progress) -> Plan:
    """Return the cells of all shards, after checking that the code has the files and extras that they name."""
    # These are imported here because they are slow to import, and `plan` does not need them.
    from dlc_matrix.workflows.installed_cells import list_named_cells, plan_installed_cells
    from dlc_matrix.workflows.lock import require_fresh

    if not uses_lock(request.runtime):
        if request.replacements:
            raise UsageError(
                f"--runtime {request.runtime} tests what is installed, so it takes no --with; use --runtime venv"
            )
        plan = plan_installed_cells(project, request.selection, strict=request.strict)
        return _apply_cover(plan, request, list_named_cells(project, request.selection))
    replacements = _read_replacements(request)
    if request.locked:
        plan = _apply_cover(project.plan(request.selection, UpdatePolicy.NOTHING, strict=request.strict), request)
        project.check_code(plan.cells)
        require_fresh(project, plan)
    # --locked applies only to the matrix. The versions of --with are never in the lock, so they must be resolved.
    if replacements or not request.locked:
        plan = project.plan(request.selection, UpdatePolicy.MISSING, strict=request.strict, replacements=replacements)
        plan = _apply_cover(plan, request)
        project.check_code(plan.cells)
    report_plan_warnings(plan, progress)
    return plan


def report_plan_warnings(plan: Plan, progress: Progress) -> None:
    for warning in plan.warnings:
        progress.warn(warning)
    if plan.dropped:
        progress.note(f"dropped {pluralize(len(plan.dropped), 'combination')}; `dlc-matrix plan` says why")
    if plan.left_out:
        progress.note(f"the pairwise cover leaves out {pluralize(len(plan.left_out), 'cell')}")


def choose_shard(project: Project, plan: Plan, request: PlanRequest, *, whole_cells: bool = False) -> Shard | None:
    if request.shard is None:
        if request.durations and all(cell.settings.split == "1" for cell in plan.cells):
            raise UsageError("--durations balances shards and split cells; add --shard K/N, or leave it out")
        return None
    number, count = request.shard
    durations = load_durations(project, request.durations).cells
    return select_shard(plan.cells, number, count, durations, whole_cells=whole_cells)


def load_durations(project: Project, given: Path | None) -> Durations:
    """Return the durations that all shards share. `given` may also be a history, which has every cell's latest."""
    if given and given.is_dir():
        # These are imported here because they are slow to import, and `plan` seldom needs them.
        from dlc_matrix.reports.history import HistoryStore
        from dlc_matrix.results.history import list_durations

        if (store := HistoryStore(given)).list_files():
            cells = list_durations(store.load(warn=lambda _: None))
            return load_shared_durations(project.file, None).updated(Durations(cells))
    return load_shared_durations(project.file, given)


def restrict_to_shard(project: Project, plan: Plan, request: PlanRequest) -> Plan:
    shard = choose_shard(project, plan, request)
    return dataclasses.replace(plan, cells=shard.cells) if shard else plan


def _apply_cover(plan: Plan, request: PlanRequest, named: Collection[str] = ()) -> Plan:
    left_out = find_left_out(plan.cells, request.cover, {*request.selection.patterns, *named}, get_family_key)
    return dataclasses.replace(
        plan,
        cells=tuple(cell for cell in plan.cells if cell.id not in left_out),
        left_out=tuple(cell for cell in plan.cells if cell.id in left_out),
    )


def _read_replacements(request: PlanRequest) -> tuple[Replacement, ...]:
    return snapshot_local_sources(parse_replacements(request.replacements))
