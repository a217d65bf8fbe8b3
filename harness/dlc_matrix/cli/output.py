"""Prints tables, JSON, warnings and errors. Cell ids are never cut or wrapped, so that they can be copied."""

import json
import os
import sys
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from dlc_matrix.errors import CellError, ExitCode
from dlc_matrix.util.text import make_printable


def print_json(document: object) -> None:
    # Escape the "#" of "##[", so that GitHub's runner does not take it for a workflow command.
    print(json.dumps(document, indent=2).replace("##[", "#\\u0023["))


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip() for row in rows]


def print_styled(line: str, style: str) -> None:
    if sys.stdout.isatty() or os.environ.get("FORCE_COLOR"):
        from rich.console import Console  # slow to import, and `plan` does not need it
        from rich.text import Text

        Console().print(Text(line, style), soft_wrap=True)
    else:
        print(line)


def print_warning(warning: str) -> None:
    print(f"warning: {make_printable(warning)}", file=sys.stderr)


def print_warnings(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print_warning(warning)


def print_cell_errors(outcomes: Mapping[str, object]) -> ExitCode:
    """Print each outcome that is a CellError, and return the exit code of the worst. The keys are cell ids."""
    errors = {cell_id: outcome for cell_id, outcome in outcomes.items() if isinstance(outcome, CellError)}
    for cell_id, error in errors.items():
        summary, _, detail = make_printable(error.message).partition("\n")
        print(f"error: {cell_id}: {summary}\n{textwrap.indent(detail, '    ')}".rstrip(), file=sys.stderr)
    codes = {error.exit_code for error in errors.values()}
    for code in (ExitCode.CANCELLED, ExitCode.FAILED, ExitCode.NOT_RUN):
        if code in codes:
            return code
    return ExitCode.OK
