"""`dlc-matrix manifests` prints the Kubernetes Job of each cell."""

import json
from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_cell_errors
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import CellError, ExitCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.planning import plan_to_build
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.reproduce import build_manifests


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cells_to_build(parser)
    options.add_cover(parser)


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    with show_progress() as progress:
        plan = plan_to_build(project, options.read_plan_request(arguments), progress)
        outcomes = build_manifests(project, plan, progress)
    jobs = [outcome for outcome in outcomes.values() if not isinstance(outcome, CellError)]
    # kubectl and policy checkers read several objects as one List.
    print(json.dumps({"apiVersion": "v1", "kind": "List", "items": jobs}, indent=2))
    return print_cell_errors(outcomes)
