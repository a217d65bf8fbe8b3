"""The table of commands.

To add a command, add one entry to `COMMANDS` and a module of the same name that implements `CommandModule`. Only the
module of the command that runs is imported, so one command's imports do not slow the others down.
"""

import importlib
from argparse import ArgumentParser, Namespace
from dataclasses import dataclass
from typing import Protocol, cast

from dlc_matrix.errors import ExitCode
from dlc_matrix.util.concurrency import Cancellation


@dataclass(frozen=True)
class CommandInfo:
    summary: str
    # Whether the arguments after -- go to pytest. The command gets them as `arguments.pytest_args`.
    takes_pytest_args: bool = False


COMMANDS = {
    "init": CommandInfo("write a first matrix.toml, and a tox environment, for this repository"),
    "doctor": CommandInfo("check this host, and give the fix for each fault"),
    "plan": CommandInfo("list the cells, and the combinations that cannot exist"),
    "lock": CommandInfo("pin every cell's packages in matrix.lock"),
    "build": CommandInfo("build the cells' images, and print their names"),
    "run": CommandInfo("lock and build what is missing, run the tests, and report", takes_pytest_args=True),
    "report": CommandInfo("merge runs, shards or other tools' JUnit reports into one verdict"),
    "history": CommandInfo("show which tests are flaky, and since when the others have been failing"),
    "explain": CommandInfo("name the cause of a failure in any log"),
    "api": CommandInfo("find the releases of a package that have a name, or everything that the project uses"),
    "bisect": CommandInfo(
        "find the first bad release of a package, or the packages that broke a cell", takes_pytest_args=True
    ),
    "support": CommandInfo("find the range of a package's releases on which the tests pass", takes_pytest_args=True),
    "command": CommandInfo("print the `docker run` line that repeats one cell", takes_pytest_args=True),
    "shell": CommandInfo("open a shell in one cell, with the code installed"),
    "manifests": CommandInfo("print the Kubernetes Job or the Slurm job script of each cell"),
    "spec": CommandInfo("show what a DLC's URI means, and what a rebuild of it installs"),
    "verify": CommandInfo("build the cells' images, and check each against its spec"),
    "clean": CommandInfo("remove the images, containers and caches that dlc-matrix made and no run is using"),
    "schema": CommandInfo("print the JSON Schema of matrix.toml, for editors"),
    "completion": CommandInfo("print the completion script for a shell"),
}


class CommandModule(Protocol):
    def add_arguments(self, parser: ArgumentParser) -> None:
        """Declare the command's arguments. `cli.options` has those that several commands share."""

    def execute(self, arguments: Namespace, cancellation: Cancellation) -> ExitCode:
        """Run the command and print its output. `cli.main` prints a UsageError or a CellError that it raises."""


def load_command(name: str) -> CommandModule:
    return cast(CommandModule, importlib.import_module(f"{__name__}.{name}"))
