"""The options that several commands share."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dlc_matrix.runtimes.registry import list_runtimes

if TYPE_CHECKING:
    from dlc_matrix.workflows.planning import PlanRequest

DEFAULT_MATRIX = Path("matrix.toml")


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")


def add_file(parser: ArgumentParser) -> None:
    about = "the matrix (default: matrix.toml); its directory is the code under test, and gpu.toml has gpu.lock"
    parser.add_argument("-f", "--file", type=Path, default=DEFAULT_MATRIX, help=about)


def add_file_for_rules(parser: ArgumentParser) -> None:
    about = "the matrix, which is used only to find the files beside it, such as your own diagnosis rules"
    parser.add_argument("-f", "--file", type=Path, default=DEFAULT_MATRIX, help=about)


def add_selection(parser: ArgumentParser) -> None:
    """Add the matrix file and the choice of its cells."""
    add_file(parser)
    parser.add_argument(
        "cells", nargs="*", default=[], metavar="CELL", help="a table's or entry's name, a cell's id, or a glob"
    )
    parser.add_argument("--all", action="store_true", help="include the tables with default = false")


def add_with(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--with",
        dest="replacements",
        action="append",
        default=[],
        metavar="NAME=VERSION",
        help="try another version, a git URL or a local directory; the matrix and its lock do not change",
    )


def add_strict(parser: ArgumentParser) -> None:
    parser.add_argument("--strict", action="store_true", help="allow no substitutes, and require the GPUs")


def add_cells_to_build(parser: ArgumentParser) -> None:
    """Add the options of every command that locks and builds cells."""
    add_selection(parser)
    add_with(parser)
    add_strict(parser)
    parser.add_argument("--locked", action="store_true", help="never write the lock; exit 2 if it is stale")


def add_cover(parser: ArgumentParser) -> None:
    about = "take all cells, or a few that have every pair of axis values (default: the matrix's cover)"
    parser.add_argument("--cover", choices=["all", "pairs"], help=about)


def add_shard(parser: ArgumentParser) -> None:
    parser.add_argument("--shard", type=_parse_shard, metavar="K/N", help="take the Kth of N parts of the cells")
    parser.add_argument(
        "--durations",
        type=Path,
        metavar="FILE",
        help="the durations, or a history, that balance shards (default: matrix.durations.json)",
    )


def add_runtime(parser: ArgumentParser, command: str) -> None:
    about = "what runs the cells (default: docker, or podman if only that is installed, with venv as the substitute)"
    parser.add_argument("--runtime", choices=list_runtimes(command), help=about)


def add_container_runtime(parser: ArgumentParser, command: str) -> None:
    choices = list_runtimes(command)

    def parse(name: str) -> str:
        if name not in choices:
            raise ArgumentTypeError(
                f"{command} needs {' or '.join(choices)}. "
                "For a virtual environment, source bin/activate in the directory that `build --runtime venv` prints"
            )
        return name

    about = "the container engine (default: docker, or podman if only that is installed)"
    parser.add_argument("--runtime", type=parse, choices=choices, help=about)


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("reports"), metavar="DIR", help="where results go (default: reports)"
    )


def add_baseline(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--baseline", type=Path, metavar="DIR", help="the reports to compare with (default for run: the last run)"
    )


def add_github(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--github", action="store_true", help="also write the step summary and annotations of GitHub Actions"
    )


def read_plan_request(arguments: Namespace) -> "PlanRequest":
    """Return the cells that the arguments ask for. An option that the command does not have keeps its default."""
    # These are slow to import, and commands without cells do not need them.
    from dlc_matrix.matrix.selection import Selection
    from dlc_matrix.workflows.planning import PlanRequest

    given = vars(arguments)
    optional = {name: given[name] for name in ("shard", "durations", "runtime", "strict", "locked") if name in given}
    # A command without --cover looks for one cell, which may be any.
    cover = given.get("cover", "all")
    selection = Selection(tuple(arguments.cells), arguments.all)
    return PlanRequest(selection, tuple(arguments.replacements), cover=cover, **optional)


def parse_whole_number(text: str, minimum: int = 0) -> int:
    if not (text.isascii() and text.isdigit() and int(text) >= minimum):
        raise ArgumentTypeError(f'expected a whole number from {minimum}, found "{text}"')
    return int(text)


def parse_positive_int(text: str) -> int:
    return parse_whole_number(text, minimum=1)


def _parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ArgumentTypeError(f'expected K/N with K from 1 to N, such as 1/4, found "{text}"')
    return int(match[1]), int(match[2])
