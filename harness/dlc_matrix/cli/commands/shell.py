"""`dlc-matrix shell` replaces this process with a shell in one cell's container."""

import os
import sys
from argparse import ArgumentParser, Namespace

from dlc_matrix.cli import options
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import ExitCode
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.planning import plan_to_build
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.reproduce import build_container_command


def add_arguments(parser: ArgumentParser) -> None:
    options.add_cells_to_build(parser)
    options.add_out(parser)
    options.add_container_runtime(parser, "shell")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    with show_progress() as progress:
        plan = plan_to_build(project, options.read_plan_request(arguments), progress)
        argv = build_container_command(
            project, plan, ReportDirectory(arguments.out), (), progress, shell=True, runtime=arguments.runtime
        )
    sys.stdout.flush()
    os.execvp(argv[0], argv)
