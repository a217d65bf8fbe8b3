"""`dlc-matrix init` writes a first matrix for a repository."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.errors import ExitCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.init import init


def add_arguments(parser: ArgumentParser) -> None:
    options.add_file(parser)
    parser.add_argument(
        "--substitutes", action="store_true", help="allow another base, CUDA build or runtime if one is needed"
    )
    parser.add_argument(
        "--without-gpu", choices=["require", "skip", "cpu"], help="what to do on a host with too few GPUs"
    )
    parser.add_argument(
        "--github", action="store_true", help="also write a GitHub Actions workflow, even if the matrix exists"
    )


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    given = {"without-gpu": arguments.without_gpu, "substitutes": arguments.substitutes}
    settings = {key: value for key, value in given.items() if value}
    for line in init(arguments.file, settings, cancellation, github=arguments.github):
        print(line, flush=True)
    return ExitCode.OK
