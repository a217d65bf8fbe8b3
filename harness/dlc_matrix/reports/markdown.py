"""summary.md."""

import re
from collections.abc import Sequence

from dlc_matrix.errors import ExitCode
from dlc_matrix.reports.wording import headline, notes_of, printable, status_of, tests_of
from dlc_matrix.results.model import CellResult
from dlc_matrix.support.text import duration


def render_summary(results: Sequence[CellResult], code: ExitCode) -> str:
    lines = [
        f"## {headline(results, code)}",
        "",
        "| Cell | Status | Tests | Time | Versions |",
        "|---|---|---|---|---|",
    ]
    for result in results:
        versions = ", ".join(f"{name} {version}" for name, version in result.key_versions.items())
        columns = [
            f"`{result.id}`",
            status_of(result),
            tests_of(result),
            duration(result.seconds),
            _text(versions),
        ]
        lines.append(f"| {' | '.join(columns)} |")
    for result in results:
        if notes := notes_of(result):
            lines += [
                "",
                f"### `{result.id}`: {status_of(result)}",
                "",
                *(f"- {_code(note)}" for note in notes),
            ]
    return "\n".join(lines) + "\n"


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~@#!:]", lambda sign: f"\\{sign[0]}", " ".join(printable(text).split()))


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention is live."""
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {' '.join(text.split())} {fence}"
