"""`dlc-matrix plan` lists the cells of the matrix."""

import dataclasses
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_cell_errors, print_json, print_warning, print_warnings
from dlc_matrix.errors import ExitCode, NothingSelectedError, UsageError
from dlc_matrix.scheduling.shards import RunnerJob, plan_runner_jobs
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.planning import load_durations, plan_to_list
from dlc_matrix.workflows.project import Plan, Project

PLAN_FORMAT = 1
# GitHub limits a job's outputs to 1 MB, measured as UTF-16.
_MAX_OUTPUT_LENGTH = 490_000
# A job gets its cells in one environment variable, which Linux limits to 128 KiB.
_MAX_VARIABLE_LENGTH = 130_000


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    options.add_selection(parser)
    options.add_with(parser)
    options.add_cover(parser)
    options.add_shard(parser)
    parser.add_argument("--github", action="store_true", help="print the jobs of a GitHub Actions matrix, as JSON")
    parser.add_argument(
        "--jobs",
        type=options.parse_positive_int,
        metavar="N",
        help="with --github, the number of jobs (default: one per framework)",
    )


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    if arguments.github and (arguments.json or arguments.shard):
        raise UsageError("--github prints JSON of its own, and splits the cells itself; leave out --json and --shard")
    if arguments.jobs and not arguments.github:
        raise UsageError("plan takes --jobs only with --github; to see one part of the cells, use --shard K/N")
    plan = (
        _plan_for_github(project, arguments)
        if arguments.github
        else plan_to_list(project, options.read_plan_request(arguments))
    )
    print_warnings(plan.warnings)
    if arguments.github:
        durations = load_durations(project, arguments.durations).cells
        _print_github_jobs(plan_runner_jobs(plan.cells, arguments.jobs, durations), plan)
    elif arguments.json:
        print_json(_encode_plan(plan))
    else:
        _print_plan(plan)
    return print_cell_errors({cell.id: cell.error for cell in plan.cells})


def _plan_for_github(project: Project, arguments: Namespace) -> Plan:
    """Here --durations balances the jobs instead of shards, and an empty selection gives an empty list of jobs."""
    try:
        return plan_to_list(project, dataclasses.replace(options.read_plan_request(arguments), durations=None))
    except NothingSelectedError as error:
        print_warning(str(error))
        return project.plan_of((), {})


def _print_plan(plan: Plan) -> None:
    for cell in plan.cells:
        print(cell.id, *(f"    {note}" for note in cell.notes), sep="\n")
    for entry in plan.dropped:
        print(f"dropped {entry.cell.id}: {entry.reason}")
    dropped = f", {len(plan.dropped)} dropped" if plan.dropped else ""
    left_out = f", {len(plan.left_out)} left out by the pairwise cover" if plan.left_out else ""
    print(pluralize(len(plan.cells), "cell") + dropped + left_out)


def _encode_plan(plan: Plan) -> dict[str, object]:
    return {
        "format": PLAN_FORMAT,
        "cells": [{"id": cell.id, "axes": cell.shown_axes} for cell in plan.cells],
        "dropped": [{"axes": entry.cell.shown_axes, "reason": entry.reason} for entry in plan.dropped],
        "left_out": [{"id": cell.id, "axes": cell.shown_axes, "table": cell.table} for cell in plan.left_out],
    }


def _print_github_jobs(jobs: Sequence[RunnerJob], plan: Plan) -> None:
    """Print the jobs on one line, which is what $GITHUB_OUTPUT takes."""
    include = [{"name": job.name, "cells": job.cells, "runs-on": job.runners.for_workflow()} for job in jobs]
    if plan.left_out:
        # `report --plan` needs these, and GitHub would read a key beside "include" as an axis.
        include[0]["left-out"] = [cell.id for cell in plan.left_out]
    text = json.dumps({"include": include}, separators=(",", ":"))
    if len(text) > _MAX_OUTPUT_LENGTH:
        raise UsageError(
            "the cells' ids are more than GitHub passes between jobs; plan each table in a workflow of its own"
        )
    if any(len(" ".join(job.cells)) > _MAX_VARIABLE_LENGTH for job in jobs):
        raise UsageError("one job would get more cells than a step can be given; ask for more with --jobs")
    print(text)
