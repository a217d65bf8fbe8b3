"""Parses the command line. Each command declares its own arguments, in its module under `commands`."""

import argparse
import contextlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dlc_matrix import __version__
from dlc_matrix.cli.commands import COMMANDS, load_command
from dlc_matrix.errors import UsageError
from dlc_matrix.util.text import find_nearest, suggest_choice


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nsee `{self.prog} --help`")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """Return the command's arguments, with its name as `command` and the arguments after -- as `pytest_args`."""
    own_args, pytest_args = _split_pytest_args(argv)
    if not own_args or own_args[0] not in COMMANDS:
        _reject_missing_command(own_args)
    command = own_args[0]
    parser = build_parser(command)
    arguments, unknown = parser.parse_known_intermixed_args(own_args[1:])
    if unknown:
        parser.error(_describe_unknown_option(command, unknown[0], parser))
    if pytest_args and not COMMANDS[command].takes_pytest_args:
        parser.error(f"{command} runs no tests, so it takes nothing after --")
    arguments.command, arguments.pytest_args = command, tuple(pytest_args)
    return arguments


def build_parser(command: str) -> argparse.ArgumentParser:
    info = COMMANDS[command]
    epilog = "Anything after -- goes to pytest." if info.takes_pytest_args else None
    parser = _Parser(f"dlc-matrix {command}", description=info.summary, epilog=epilog, allow_abbrev=False)
    load_command(command).add_arguments(parser)
    return parser


def find_out_of_refused_run(argv: Sequence[str]) -> Path | None:
    """Return the reports directory of a `run` whose other arguments could not be parsed."""
    own_args, _ = _split_pytest_args(argv)
    if own_args[:1] == ["run"]:
        parser = _Parser(add_help=False, allow_abbrev=False)
        parser.add_argument("--out", type=Path, default=Path("reports"))
        with contextlib.suppress(UsageError):
            return Path(parser.parse_known_args(own_args)[0].out)
    return None


def _split_pytest_args(argv: Sequence[str]) -> tuple[list[str], list[str]]:
    split = argv.index("--") if "--" in argv else len(argv)
    return list(argv[:split]), list(argv[split + 1 :])


def _reject_missing_command(argv: Sequence[str]) -> NoReturn:
    summaries = "".join(f"  {name:12}{info.summary}\n" for name, info in COMMANDS.items())
    parser = _Parser(
        "dlc-matrix",
        usage="dlc-matrix COMMAND [options]",
        description=f"Run a GPU test suite across framework, CUDA and transformers versions.\n\ncommands:\n{summaries}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dlc-matrix {__version__}")
    if argv and not argv[0].startswith("-"):
        parser.error(f'there is no command "{argv[0]}"; {suggest_choice(argv[0], COMMANDS)}')
    parser.parse_known_args(argv)  # --help and --version exit here
    parser.error(f"name a command first: {', '.join(COMMANDS)}")


def _describe_unknown_option(command: str, argument: str, parser: argparse.ArgumentParser) -> str:
    option = argument.partition("=")[0]
    message = f"{command} has no option {option}"
    if option in ("--without-gpu", "--substitutes"):
        return f"{message}; set {option[2:]} under [defaults] in the matrix"
    if option == "--with" and command == "lock":
        return f"{message}; --with never changes the lock, so pass it to run, or edit the matrix"
    if nearest := find_nearest(option, re.findall(r"--[a-z][a-z-]*", parser.format_help()), cutoff=0.8):
        return f"{message}; did you mean {nearest}?"
    if COMMANDS[command].takes_pytest_args:
        return f"{message}; pytest's options go after --"
    return message
