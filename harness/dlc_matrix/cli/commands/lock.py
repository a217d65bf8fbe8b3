"""`dlc-matrix lock` pins the packages of every cell."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.output import print_cell_errors, print_warnings
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import CellError, ExitCode
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.lock import lock
from dlc_matrix.workflows.planning import report_plan_warnings
from dlc_matrix.workflows.project import Project


def add_arguments(parser: ArgumentParser) -> None:
    options.add_selection(parser)
    options.add_strict(parser)
    parser.add_argument("--upgrade", action="store_true", help="move to the newest releases that fit")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    # Lock the tables with default = false too, because `run --locked` may be asked for any of them.
    selection = Selection(tuple(arguments.cells), everything=True)
    with show_progress() as progress:
        plan, outcomes = lock(project, selection, progress, upgrade=arguments.upgrade, strict=arguments.strict)
        report_plan_warnings(plan, progress)
    locked = [outcome for outcome in outcomes.values() if not isinstance(outcome, CellError)]
    print_warnings(f"{one.cell.id}: {deviation}" for one in locked for deviation in one.deviations)
    code = print_cell_errors(outcomes)
    print(f"{len(locked)} of {pluralize(len(outcomes), 'cell')} locked")
    return code
