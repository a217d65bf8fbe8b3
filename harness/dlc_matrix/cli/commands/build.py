"""`dlc-matrix build` builds the cells' images or environments."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_cell_errors, print_warnings
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import CellError, ExitCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.build import build
from dlc_matrix.workflows.planning import plan_to_build, restrict_to_shard
from dlc_matrix.workflows.preflight import RuntimeSelector
from dlc_matrix.workflows.project import Project


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cells_to_build(parser)
    options.add_cover(parser)
    options.add_shard(parser)
    options.add_runtime(parser, "build")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    request = options.read_plan_request(arguments)
    with show_progress() as progress:
        plan = restrict_to_shard(project, plan_to_build(project, request, progress), request)
        outcomes = build(project, plan, RuntimeSelector(project, arguments.runtime), progress, push=True)
    for cell_id, outcome in outcomes.items():
        if not isinstance(outcome, CellError):
            print(cell_id, outcome.tag)
            print_warnings(f"{cell_id}: {deviation}" for deviation in outcome.deviations)
    return print_cell_errors(outcomes)
