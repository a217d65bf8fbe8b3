"""`dlc-matrix completion` prints the completion script for a shell."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli.completion import SCRIPTS
from dlc_matrix.errors import ExitCode
from dlc_matrix.util.concurrency import Cancellation


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("shell", choices=list(SCRIPTS))


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    print(SCRIPTS[arguments.shell], end="")
    return ExitCode.OK
