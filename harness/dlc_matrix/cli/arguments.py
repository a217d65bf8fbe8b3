"""The command line."""

import argparse
import contextlib
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from dlc_matrix import __version__
from dlc_matrix.errors import UsageError
from dlc_matrix.runtimes.registry import list_runtimes
from dlc_matrix.util.text import find_nearest

COMMANDS = {
    "init": "write a first matrix.toml, and a tox environment, for this repository",
    "doctor": "check this host, and give the fix for each fault",
    "plan": "list the cells, and the combinations that cannot exist",
    "lock": "pin every cell's packages in matrix.lock",
    "build": "build the cells' images, and print their names",
    "run": "lock and build what is missing, run the tests, and report",
    "report": "merge runs, shards or other tools' JUnit folders into one verdict",
    "explain": "name the cause of a failure in any log",
    "bisect": "find the first bad release of a package, or the packages that broke a cell",
    "command": "print the `docker run` line that repeats one cell",
    "shell": "open a shell in one cell, with the code installed",
    "manifests": "print the Kubernetes Job of each cell",
    "spec": "say what a DLC's URI means, and what a rebuild of it installs",
    "verify": "build the cells' images, and hold each against its spec",
    "clean": "remove the images, containers and caches that this tool made and no run is using",
    "schema": "print the JSON Schema of matrix.toml, for editors",
    "completion": "print the completion script for a shell",
}
WITHOUT_CELLS = ("init", "doctor", "clean", "spec", "schema", "completion", "report", "explain")
TAKE_PYTEST_ARGS = ("run", "command", "bisect")
_SHARDED = ("plan", "build", "verify", "run")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}\nsee `{self.prog} --help`")


def parse(words: Sequence[str]) -> argparse.Namespace:
    words = list(words)
    split = words.index("--") if "--" in words else len(words)
    own, pytest_args = words[:split], words[split + 1 :]
    if not own or own[0] not in COMMANDS:
        top = _top_parser()
        if own and not own[0].startswith("-"):
            near = find_nearest(own[0], COMMANDS)
            fix = f'did you mean "{near}"?' if near else f"choose from {', '.join(COMMANDS)}"
            top.error(f'there is no command "{own[0]}"; {fix}')
        top.parse_known_args(own)  # --help and --version end here
        top.error(f"name a command first: {', '.join(COMMANDS)}")
    parser = command_parser(own[0])
    arguments, unknown = parser.parse_known_intermixed_args(own[1:])
    if unknown:
        parser.error(_unknown_option(own[0], unknown[0], parser))
    if pytest_args and own[0] not in TAKE_PYTEST_ARGS:
        parser.error(f"{own[0]} runs no tests, so it takes nothing after --")
    arguments.command, arguments.pytest_args = own[0], tuple(pytest_args)
    return arguments


def out_of_refused_run(words: Sequence[str]) -> Path | None:
    """Return the reports folder of a `run` whose other arguments could not be parsed."""
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("reports"))
    with contextlib.suppress(UsageError):
        if list(words[:1]) == ["run"]:
            return Path(parser.parse_known_args(list(itertools.takewhile("--".__ne__, words)))[0].out)
    return None


def _unknown_option(command: str, word: str, parser: _Parser) -> str:
    option = word.partition("=")[0]
    near = find_nearest(option, re.findall(r"--[a-z][a-z-]*", parser.format_help()), cutoff=0.8)
    fix = f"; did you mean {near}?" if near else "; pytest's options go after --" * (command in TAKE_PYTEST_ARGS)
    if option in ("--without-gpu", "--substitutes"):
        fix = f"; set {option[2:]} under [defaults] in the matrix"
    elif option == "--with" and command == "lock":
        fix = "; --with never changes the lock, so pass it to run, or edit the matrix"
    elif option == "--runtime" and command in ("shell", "command"):
        fix = "; it needs Docker. Or source bin/activate in the folder that `build --runtime venv CELL` prints"
    return f"{command} has no option {option}{fix}"


def _top_parser() -> _Parser:
    parser = _Parser(
        "dlc-matrix",
        usage="dlc-matrix COMMAND [options]",
        description="Run a GPU test suite across framework, CUDA and transformers versions.\n\ncommands:\n"
        + "".join(f"  {name:12}{summary}\n" for name, summary in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"dlc-matrix {__version__}")
    return parser


def command_parser(command: str) -> _Parser:
    epilog = "Anything after -- goes to pytest." if command in TAKE_PYTEST_ARGS else None
    parser = _Parser(f"dlc-matrix {command}", description=COMMANDS[command], epilog=epilog, allow_abbrev=False)
    add = parser.add_argument
    if command in ("plan", "spec", "doctor", "explain", "bisect"):
        add("--json", action="store_true", help="print JSON, and nothing else, on standard output")
    if command not in ("spec", "clean", "schema", "completion"):
        about = "the matrix (default: matrix.toml); its folder is the code under test, and gpu.toml has gpu.lock"
        about = "the matrix, beside which your own rules are" if command in ("report", "explain") else about
        add("-f", "--file", type=Path, default=Path("matrix.toml"), help=about)
    if command in WITHOUT_CELLS:
        _add_own_options(parser, command)
    else:
        _add_cell_options(parser, command)
    _add_report_options(parser, command)
    if command == "bisect":
        add("--package", metavar="NAME", help="search this package's releases; without it, find the packages too")
        add("--good", metavar="G", required=True, help="a release that passes; with no package, a date or a lock file")
        add("--bad", metavar="B", help="as --good, but one that fails (default: what the matrix has now)")
    return parser


def _add_own_options(parser: _Parser, command: str) -> None:
    add = parser.add_argument
    if command == "spec":
        add("uri", metavar="URI", help="a DLC's URI, or its repository:tag")
    elif command == "completion":
        add("shell", choices=["bash", "zsh", "fish"])
    elif command == "clean":
        add("--dry-run", action="store_true", help="only list what would be removed")
        add("--leftovers", action="store_true", help="only what killed runs left; keep the images and caches")
    elif command == "doctor":
        add("--strict", action="store_true", help="also check what the matrix can do without")
        add("--runtime", choices=list_runtimes(command), help="check only what this runtime needs")
    elif command == "init":
        add("--substitutes", action="store_true", help="allow another base, CUDA build or runtime where need be")
        add("--without-gpu", choices=["require", "skip", "cpu"], help="what to do on a host with too few GPUs")
        add("--github", action="store_true", help="write a GitHub Actions workflow too, or for a matrix that exists")
    elif command == "report":
        add("folders", nargs="+", type=Path, metavar="DIR", help="a run's reports, a folder of those, or of cells")
        add("--plan", type=Path, metavar="FILE", help="what `plan --json` printed; fail if a cell of it is missing")
    elif command == "explain":
        add("log", metavar="LOG", help="a file, or - for standard input")
        add("--rules", type=Path, metavar="FILE", help="your own rules (default: matrix.rules.toml)")


def _add_cell_options(parser: _Parser, command: str) -> None:
    add = parser.add_argument
    add(
        "cells",
        nargs="*",
        default=[],
        metavar="CELL",
        help="a table's or entry's name, a cell's id, or a glob",
    )
    add("--all", action="store_true", help="take the tables with default = false too")
    if command != "lock":
        add(
            "--with",
            dest="replacements",
            action="append",
            default=[],
            metavar="NAME=VERSION",
            help="try another version, a git address or a local folder; the matrix and its lock do not change",
        )
    if command in _SHARDED:
        add("--shard", type=_shard, metavar="K/N", help="take the Kth of N parts of the cells")
        add("--durations", type=Path, metavar="FILE", help="to balance by (default: matrix.durations.json)")
    if command == "plan":
        add("--github", action="store_true", help="print the jobs of a GitHub Actions matrix, as JSON")
        add("--jobs", type=_positive, metavar="N", help="with --github, so many jobs (default: one per framework)")
    else:
        add("--strict", action="store_true", help="allow no substitutes, and require the GPUs")
    if command == "lock":
        add("--upgrade", action="store_true", help="move to the newest releases that fit")
    elif command != "plan":
        add("--locked", action="store_true", help="never write the lock; exit 2 if it is stale")
    if command == "run":
        add(
            "--jobs",
            type=_positive,
            metavar="N",
            help="cells tested at once (default: one per GPU or 4 cores; 64 Jobs)",
        )
        add("--resume", action="store_true", help="keep the results in --out that passed on the same inputs")
    if command in ("run", "build", "bisect"):
        runtimes = list_runtimes(command)
        add("--runtime", choices=runtimes, help="what runs the cells (default: docker, with venv as its substitute)")


def _add_report_options(parser: _Parser, command: str) -> None:
    add = parser.add_argument
    if command in ("run", "command", "shell", "report", "bisect"):
        add("--out", type=Path, default=Path("reports"), metavar="DIR", help="where results go (default: reports)")
    if command in ("run", "report"):
        add("--baseline", type=Path, metavar="DIR", help="the reports to compare with (default for run: the last)")
    if command in ("run", "report", "bisect"):
        add("--github", action="store_true", help="also write the step summary and annotations of GitHub Actions")


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise argparse.ArgumentTypeError(f'expected K/N with K from 1 to N, such as 1/4, found "{text}"')
    return int(found[1]), int(found[2])


def _positive(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text)):
        raise argparse.ArgumentTypeError(f'expected a whole number from 1, found "{text}"')
    return int(text)
