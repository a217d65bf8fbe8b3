"""`dlc-matrix run` runs the tests in each cell and prints the verdict."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.cli.verdict import print_verdict
from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.values import parse_duration
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.run import RunRequest, run_matrix


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cells_to_build(parser)
    options.add_cover(parser)
    options.add_shard(parser)
    parser.add_argument(
        "--jobs",
        type=options.parse_positive_int,
        metavar="N",
        help="the number of cells to test at once (default: one per GPU or per 4 cores; 64 on a cluster)",
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep the results in --out that passed on the same inputs"
    )
    parser.add_argument(
        "--last-failed", action="store_true", help="run only the cells and tests that failed in the last run in --out"
    )
    parser.add_argument(
        "--budget",
        type=_parse_budget,
        metavar="TIME",
        help="spend about this much GPU time, such as 30m, on the most informative cells",
    )
    options.add_runtime(parser, "run")
    options.add_out(parser)
    options.add_baseline(parser)
    options.add_github(parser)


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    request = RunRequest(
        arguments.file,
        options.read_plan_request(arguments),
        arguments.out,
        jobs=arguments.jobs,
        pytest_args=arguments.pytest_args,
        resume=arguments.resume,
        baseline=arguments.baseline,
        last_failed=arguments.last_failed,
        budget=arguments.budget,
    )
    with show_progress() as progress:
        run = run_matrix(request, progress, cancellation)
    print_verdict(run, arguments.out, github=arguments.github)
    return run.code


def _parse_budget(text: str) -> float:
    try:
        return parse_duration(text)
    except InvalidValueError as error:
        raise ArgumentTypeError(str(error)) from None
