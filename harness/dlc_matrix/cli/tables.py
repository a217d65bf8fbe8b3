"""What the commands print when they are done. No id is ever cut or wrapped, so that each can be copied."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import Dropped
from dlc_matrix.reports.wording import headline, notes_of, status_of, tests_of
from dlc_matrix.results.model import CellResult, Status
from dlc_matrix.support.text import counted, duration

STYLES = {status: "green" if status is Status.PASSED else "red" if status.red else "yellow" for status in Status}


def print_plan(cells: Sequence[Cell], dropped: Sequence[Dropped]) -> None:
    for cell in cells:
        print(cell.id)
    for entry in dropped:
        print(f"dropped {entry.cell.id}: {entry.reason}")
    print(counted(len(cells), "cell") + (f", {len(dropped)} dropped" if dropped else ""))


def print_results(results: Sequence[CellResult], code: ExitCode, folder: Path) -> None:
    rows = [("cell", "status", "tests", "time")]
    rows += [(r.id, status_of(r), tests_of(r), duration(r.seconds) if r.seconds else "") for r in results]
    lines = aligned(rows)
    print()
    print_styled(lines[0], "bold")
    for result, line in zip(results, lines[1:], strict=True):
        print_styled(line, STYLES[result.status])
        # "latest" is the newest that the cell allows, which may be an old one.
        versions = {name: version for name, version in result.key_versions.items() if name not in ("python", "cuda")}
        if chosen := [f"{n} {v}" for n, v in versions.items() if result.axes.get(n, v) not in v and n in result.id]:
            print(f"    with {', '.join(chosen)}")
        for note in notes_of(result):
            print(f"    {note}")
    print()
    print_styled(f"{headline(results, code)}; reports and logs are in {folder}", "bold")


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def print_styled(line: str, style: str) -> None:
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        from rich.console import Console  # slow to import, and `plan` has no use for it
        from rich.text import Text

        Console().print(Text(line, style), soft_wrap=True)
    else:
        print(line)
