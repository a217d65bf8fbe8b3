"""`dlc-matrix manifests` prints the Kubernetes Job or the Slurm job script of each cell."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_cell_errors
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import ExitCode
from dlc_matrix.runtimes.registry import list_runtimes
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.planning import plan_to_build
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.reproduce import build_manifests


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cells_to_build(parser)
    options.add_cover(parser)
    about = "the kind of cluster (default: kubernetes)"
    parser.add_argument("--runtime", choices=list_runtimes("manifests"), default="kubernetes", help=about)


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    with show_progress() as progress:
        plan = plan_to_build(project, options.read_plan_request(arguments), progress)
        text, outcomes = build_manifests(project, plan, arguments.runtime, progress)
    print(text)
    return print_cell_errors(outcomes)
