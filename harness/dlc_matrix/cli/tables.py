"""What the commands print when they are done. No id is ever cut or wrapped, so that each can be copied."""

import json
import os
import sys
from collections.abc import Sequence

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import DroppedCell
from dlc_matrix.results.model import Status
from dlc_matrix.util.text import pluralize

STYLES = {status: "green" if status is Status.PASSED else "red" if status.failing else "yellow" for status in Status}


def print_plan(cells: Sequence[Cell], dropped: Sequence[DroppedCell]) -> None:
    for cell in cells:
        print(cell.id, *(f"    {note}" for note in cell.notes), sep="\n")
    for entry in dropped:
        print(f"dropped {entry.cell.id}: {entry.reason}")
    print(pluralize(len(cells), "cell") + (f", {len(dropped)} dropped" if dropped else ""))


def print_json(document: object) -> None:
    # The same JSON, spelled so that GitHub's runner finds no command in it.
    print(json.dumps(document, indent=2).replace("##[", "#\\u0023["))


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
