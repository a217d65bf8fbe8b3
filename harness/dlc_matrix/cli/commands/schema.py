"""`dlc-matrix schema` prints the JSON Schema of matrix.toml."""

from argparse import ArgumentParser, Namespace

from dlc_matrix.cli.output import print_json
from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.schema import build_schema
from dlc_matrix.util.concurrency import Cancellation


def add_arguments(parser: ArgumentParser) -> None:
    """This command has no arguments."""


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    print_json(build_schema())
    return ExitCode.OK
