"""Which cells a command's arguments mean."""

import dataclasses
from argparse import Namespace

from dlc_matrix.cli.problems import warn_of_plan
from dlc_matrix.errors import UsageError
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.replacements import Replacement, parse_replacements
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.runtimes.registry import uses_lock
from dlc_matrix.scheduling.durations import load_shared_durations
from dlc_matrix.scheduling.shards import Shard, select_shard
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.replacements import snapshot_local_sources


def selection_of(arguments: Namespace) -> Selection:
    return Selection(tuple(arguments.cells), arguments.all)


def replacements_of(arguments: Namespace) -> tuple[Replacement, ...]:
    return snapshot_local_sources(parse_replacements(arguments.replacements))


def chosen_shard(project: Project, plan: Plan, arguments: Namespace) -> Shard | None:
    if arguments.shard is None:
        if arguments.durations and not (arguments.command == "plan" and arguments.github):
            raise UsageError("--durations balances shards; add --shard K/N, or leave it out")
        return None
    number, count = arguments.shard
    return select_shard(plan.cells, number, count, load_shared_durations(project.file, arguments.durations))


def own_part(project: Project, plan: Plan, arguments: Namespace) -> Plan:
    shard = chosen_shard(project, plan, arguments)
    return dataclasses.replace(plan, cells=shard.cells) if shard else plan


def plan_to_build(project: Project, arguments: Namespace) -> Plan:
    from dlc_matrix.workflows.lock import require_fresh

    if not uses_lock(getattr(arguments, "runtime", None)):
        from dlc_matrix.workflows.installed_cells import plan_installed_cells

        if arguments.replacements:
            raise UsageError(
                f"--runtime {arguments.runtime} tests what is installed, so it takes no --with; use --runtime venv"
            )
        return plan_installed_cells(project, selection_of(arguments), strict=arguments.strict)
    selection, replacements = selection_of(arguments), replacements_of(arguments)
    if arguments.locked:
        plan = project.plan(selection, UpdatePolicy.NOTHING, strict=arguments.strict)
        project.check_code(plan.cells)
        require_fresh(project, plan)
    # --locked is about the matrix itself. What --with changes is never in the lock, so the index is asked for it.
    if replacements or not arguments.locked:
        plan = project.plan(selection, UpdatePolicy.MISSING, strict=arguments.strict, replacements=replacements)
        project.check_code(plan.cells)
    warn_of_plan(plan)
    return plan
