"""Each command, from its arguments to its exit code. The stages are imported late, to keep `plan` quick."""

import os
import shlex
import sys
from argparse import Namespace
from collections.abc import Callable

from dlc_matrix.cli.choice import chosen_shard, own_part, plan_to_build, replacements_of, selection_of
from dlc_matrix.cli.github import print_jobs
from dlc_matrix.cli.problems import report_problems, warn, warn_of_plan
from dlc_matrix.cli.standalone import STANDALONE
from dlc_matrix.cli.tables import print_json, print_plan
from dlc_matrix.errors import CellError, ExitCode, NothingSelectedError, UsageError
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.scheduling.durations import load_shared_durations
from dlc_matrix.scheduling.shards import plan_runner_jobs
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.project import Project

PLAN_FORMAT = 1


def _plan(project: Project, arguments: Namespace) -> ExitCode:
    if arguments.github and (arguments.json or arguments.shard):
        raise UsageError("--github prints JSON of its own, and splits the cells itself; leave out --json and --shard")
    if arguments.jobs and not arguments.github:
        raise UsageError("plan takes --jobs only with --github; to see one part of the cells, use --shard K/N")
    try:
        plan = project.plan(selection_of(arguments), UpdatePolicy.MISSING, replacements=replacements_of(arguments))
        plan = own_part(project, plan, arguments)
    except NothingSelectedError as error:
        if not arguments.github:
            raise
        warn([str(error)])
        plan = project.plan_of((), {})
    warn(plan.warnings)
    if arguments.github:
        print_jobs(
            plan_runner_jobs(plan.cells, arguments.jobs, load_shared_durations(project.file, arguments.durations))
        )
    elif arguments.json:
        cells = [{"id": cell.id, "axes": cell.shown_axes} for cell in plan.cells]
        dropped = [{"axes": entry.cell.shown_axes, "reason": entry.reason} for entry in plan.dropped]
        print_json({"format": PLAN_FORMAT, "cells": cells, "dropped": dropped})
    else:
        print_plan(plan.cells, plan.dropped)
    return report_problems({cell.id: cell.error for cell in plan.cells})


def _lock(project: Project, arguments: Namespace) -> ExitCode:
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.workflows.lock import lock

    with showing_progress() as progress:
        # Every table, unless some are named: `run --locked` may be given any of them.
        plan, locked = lock(
            project,
            Selection(tuple(arguments.cells), True),
            progress,
            upgrade=arguments.upgrade,
            strict=arguments.strict,
        )
    warn_of_plan(plan)
    good = [found for found in locked.values() if not isinstance(found, CellError)]
    warn(f"{found.cell.id}: {deviation}" for found in good for deviation in found.deviations)
    code = report_problems(locked)
    print(f"{len(good)} of {pluralize(len(locked), 'cell')} locked")
    return code


def _build(project: Project, arguments: Namespace) -> ExitCode:
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.workflows.build import build
    from dlc_matrix.workflows.preflight import RuntimeSelector

    plan = own_part(project, plan_to_build(project, arguments), arguments)
    with showing_progress() as progress:
        built = build(project, plan, RuntimeSelector(project, arguments.runtime), progress, push=True)
    for cell_id, found in built.items():
        if not isinstance(found, CellError):
            print(cell_id, found.tag)
            warn(f"{cell_id}: {deviation}" for deviation in found.deviations)
    return report_problems(built)


def _verify(project: Project, arguments: Namespace) -> ExitCode:
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.cli.specs import print_checks
    from dlc_matrix.workflows.build import build
    from dlc_matrix.workflows.preflight import RuntimeSelector

    plan = own_part(project, plan_to_build(project, arguments), arguments)
    with showing_progress() as progress:
        built = build(project, plan, RuntimeSelector(project, "docker"), progress, verify=True)
    images = {cell_id: found for cell_id, found in built.items() if not isinstance(found, CellError)}
    for cell_id, image in images.items():
        print_checks(cell_id, image)
    off = sum(not all(check.ok or image.is_forced(check) for check in image.checks) for image in images.values())
    exact = sum(not image.deviations for image in images.values())
    tally = {"to spec": exact, "to spec but for substitutes": len(images) - exact - off, "not to spec": off}
    tally["not checked"] = len(built) - len(images)
    code = report_problems(built)
    print(f"{pluralize(len(built), 'cell')}: " + ", ".join(f"{count} {word}" for word, count in tally.items() if count))
    return ExitCode.FAILED if off and code is not ExitCode.CANCELLED else code


def _run(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.cli.verdicts import show_verdict
    from dlc_matrix.reports.directory import ReportDirectory
    from dlc_matrix.workflows.run import RunOptions, run
    from dlc_matrix.workflows.stale_reports import replacing_last_run

    folder = ReportDirectory(arguments.out)
    with replacing_last_run(folder, arguments.baseline) as baseline:
        project = Project(arguments.file, cancellation)
        plan = plan_to_build(project, arguments)
        options = RunOptions(
            folder,
            arguments.jobs,
            arguments.pytest_args,
            arguments.runtime,
            arguments.resume,
            arguments.strict,
            baseline,
            chosen_shard(project, plan, arguments),
        )
        with showing_progress() as progress:
            explanation = run(project, plan, options, progress)
    return show_verdict(explanation, arguments)


def _bisect(project: Project, arguments: Namespace) -> ExitCode:
    from dlc_matrix.cli.bisections import show_bisection
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.workflows.bisect import Question, bisect
    from dlc_matrix.workflows.trials import TrialOptions

    plan = plan_to_build(project, arguments)
    question = Question(arguments.package, arguments.good, arguments.bad)
    options = TrialOptions(arguments.out, arguments.pytest_args, arguments.runtime, plan.replacements)
    with showing_progress() as progress:
        bisection = bisect(project, plan, question, options, progress)
    return show_bisection(bisection, arguments)


def _command(project: Project, arguments: Namespace) -> ExitCode:
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.reports.directory import ReportDirectory
    from dlc_matrix.workflows.reproduce import build_docker_command

    plan, shell = plan_to_build(project, arguments), arguments.command == "shell"
    with showing_progress() as progress:
        words = build_docker_command(
            project, plan, ReportDirectory(arguments.out), arguments.pytest_args, progress, shell=shell
        )
    if shell:
        sys.stdout.flush()
        os.execvp(words[0], words)
    print(shlex.join(words))
    return ExitCode.OK


def _manifests(project: Project, arguments: Namespace) -> ExitCode:
    from dlc_matrix.cli.manifests import print_manifests
    from dlc_matrix.cli.progress import showing_progress
    from dlc_matrix.workflows.reproduce import build_manifests

    plan = plan_to_build(project, arguments)
    with showing_progress() as progress:
        found = build_manifests(project, plan, progress)
    print_manifests(job for job in found.values() if not isinstance(job, CellError))
    return report_problems(found)


_ON_A_MATRIX: dict[str, Callable[[Project, Namespace], ExitCode]] = {
    "plan": _plan,
    "lock": _lock,
    "build": _build,
    "bisect": _bisect,
    "command": _command,
    "shell": _command,
    "manifests": _manifests,
    "verify": _verify,
}


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    if arguments.command == "run":  # it has work to do before the matrix is read
        return _run(arguments, cancellation)
    if arguments.command in STANDALONE:
        return STANDALONE[arguments.command](arguments, cancellation)
    return _ON_A_MATRIX[arguments.command](Project(arguments.file, cancellation), arguments)
