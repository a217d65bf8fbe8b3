"""Take real libraries from `init` to `run` with no edit, and compare every test's outcome with plain pytest."""

import argparse
import dataclasses
import shlex
import tempfile
from pathlib import Path

from dlc_matrix.util.text import pluralize

from .sources import TrialError, listed_libraries, parse_library
from .trial import CellReport, Trial

# A library passes with this many green cells, and this many of the listed libraries may fall short.
_LEAST_GREEN_CELLS, _ALLOWED_SHORTFALLS = 2, 1
_MOST_DIFFERENCES = 20


def main() -> int:
    parser = argparse.ArgumentParser(prog="scripts/tox -e libraries --", description=__doc__)
    parser.add_argument("libraries", nargs="*", metavar="NAME[==VERSION][:TEST]", help="default: all that are listed")
    parser.add_argument("--runtime", choices=["venv", "docker"], default="venv", help="where the cells run")
    parser.add_argument("--whole-suite", action="store_true", help="run every test instead of the listed file")
    parser.add_argument("--pytest-args", type=shlex.split, default=[], help="more options, as --pytest-args='-k fast'")
    parser.add_argument("--work", type=Path, metavar="DIR", help="keep the repositories and logs, and reuse downloads")
    arguments = parser.parse_args()
    try:
        libraries = [parse_library(text) for text in arguments.libraries or listed_libraries()]
    except ValueError as error:
        parser.error(str(error))
    if arguments.whole_suite:
        libraries = [dataclasses.replace(library, test=None) for library in libraries]

    with tempfile.TemporaryDirectory(prefix="libraries-") as temporary:
        work = (arguments.work or Path(temporary)).resolve()
        grids = [_try(Trial(library, work, arguments.runtime, tuple(arguments.pytest_args))) for library in libraries]

    score = sum(sum(cell.green for cell in grid) >= _LEAST_GREEN_CELLS for grid in grids)
    disagreeing = sum(bool(cell.differences) for grid in grids for cell in grid)
    needed = len(libraries) if arguments.libraries else len(libraries) - _ALLOWED_SHORTFALLS
    print(f"\nlibraries with {_LEAST_GREEN_CELLS} or more green cells: {score} of {len(libraries)} ({needed} needed)")
    print(f"cells that disagree with plain pytest: {disagreeing}")
    return 1 if disagreeing or score < needed else 0


def _try(trial: Trial) -> list[CellReport]:
    """A library that cannot be checked to the end has no green cells."""
    cells = []
    try:
        print(f"{trial.library!s:20} init took {trial.init():.1f}s", flush=True)
        for cell in trial.run():
            cells.append(cell)
            _print_cell(trial, cell)
    except TrialError as error:
        print(f"{trial.library!s:20} error: {error}", flush=True)
        return [cell for cell in cells if not cell.green or cell.differences]
    return cells


def _print_cell(trial: Trial, cell: CellReport) -> None:
    if cell.differences is None:
        agreement = "not compared"
    else:
        agreement = pluralize(len(cell.differences), "difference") if cell.differences else "agrees"
    print(f"{trial.library!s:20} {cell.id:44} {cell.status:12} {cell.counts or 'no tests':28} {agreement}")
    details = [] if cell.green else [cell.reason]
    details += (cell.differences or [])[:_MOST_DIFFERENCES]
    print("".join(f"    {line}\n" for line in details), end="", flush=True)


if __name__ == "__main__":
    raise SystemExit(main())
