"""Renders summary.md."""

import re
from collections.abc import Iterable, Iterator, Sequence

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.grids import Grid, build_grids
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.reports.model_outputs import describe_divergence
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.text import (
    STATUS_SYMBOLS,
    describe_blame,
    describe_changes,
    describe_evidence,
    describe_finding,
    describe_origin,
    format_headline,
    format_status,
    format_test_counts,
    format_title,
    list_notes,
    suggest_commands,
    summarize_comparison,
)
from dlc_matrix.results.model import CellResult, Confidence
from dlc_matrix.util.text import format_duration, make_printable

# GitHub discards a step summary that is larger than 1 MiB.
MAX_BYTES = 1000 * 1024
_MAX_CAUSES, _MAX_FINDINGS, _MAX_ITEMS, _MAX_LEFT_OUT = 20, 5, 10, 50


def render_summary(run: RunResult) -> str:
    results = run.results
    lines = [f"## {format_headline(run)}"]
    for omission in list_omissions(run):
        lines += ["", f"**{omission.message}.**"]
    if run.coverage:
        lines += ["", f"{_escape(str(run.coverage))}."]
    for grid in build_grids(results):
        lines += ("", _render_grid(grid)) if grid.column_title else ()
    for cause in run.causes[:_MAX_CAUSES]:
        lines += _render_cause(cause, run)
    lines += _mention_omitted(len(run.causes) - _MAX_CAUSES, "causes")
    lines += _render_divergences(run)
    lines += _render_changes(run.comparison) if run.comparison else ()
    lines += ["", "### Cells", "", "| Cell | Status | Tests | Time | Versions |", "|---|---|---|---|---|"]
    lines += map(_render_cell_row, results)
    for result in results:
        if notes := list_notes(result):
            lines += [
                "",
                f"#### `{result.id}`: {format_status(result)}",
                "",
                *(f"- {_format_code(note)}" for note in notes),
            ]
    lines += _render_left_out([cell.id for cell in run.left_out])
    return _truncate("\n".join(lines) + "\n")


def format_code_block(text: str) -> str:
    fence = "`" * max(3, _count_backticks(text) + 1)
    return f"{fence}text\n{make_printable(text)}\n{fence}\n"


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a table of plain text."""
    head, *body = (_format_row(list(map(_escape, row))) for row in (headings, *rows))
    return "\n".join([head, "|---" * len(headings) + "|", *body])


def format_list(items: Iterable[str]) -> str:
    """Return a list of plain text."""
    return "\n".join(f"- {_escape(item)}" for item in items)


def _render_grid(grid: Grid) -> str:
    headings = [grid.table or "", *(f"{grid.column_title} {column}" for column in grid.columns)]
    rows = (
        [label, *(f"{STATUS_SYMBOLS[cell.status]} {format_status(cell)}" if cell else "" for cell in cells)]
        for label, cells in grid.rows
    )
    return format_table(headings, rows)


def _render_cause(cause: Cause, run: RunResult) -> Iterator[str]:
    yield from ("", f"### {_format_code(format_title(cause))}", "")
    for finding in cause.findings[:_MAX_FINDINGS]:
        yield f"- **{_escape(describe_finding(finding))}.** {_escape(describe_evidence(finding))}".rstrip()
        yield from (
            f"  - {purpose}: {_format_code(line)}" for purpose, line in suggest_commands(finding, run.metadata).items()
        )
    yield from _mention_omitted(len(cause.findings) - _MAX_FINDINGS, "groups of tests")
    if found := cause.diagnosis:
        label = "Cause" if found.confidence is Confidence.CERTAIN else "Likely cause"
        yield from (
            "",
            f"{label} ({_escape(describe_blame(found))}): {_escape_prose(found.cause)}",
            *(("", f"Raised: {_escape(origin)}") if (origin := describe_origin(found)) else ()),
            "",
            f"Fix: {_escape_prose(found.fix)}",
        )
        yield from ("", *(f"> {_format_code(line)}  " for line in found.evidence if line.strip()))


def _render_divergences(run: RunResult) -> Iterator[str]:
    if run.divergences:
        yield from ("", "### Model outputs that differ", "")
    for found in run.divergences[:_MAX_CAUSES]:
        yield f"- {_format_code(found.first.test)}: {_escape(describe_divergence(found))}."
    yield from _mention_omitted(len(run.divergences) - _MAX_CAUSES, "differences")


def _render_changes(comparison: Comparison) -> Iterator[str]:
    yield from ("", f"### {_escape(summarize_comparison(comparison))}", "")
    for change in comparison.cells:
        yield f"- `{change.cell}`"
        yield from (f"  - {heading}: {_format_code(text)}" for heading, text in describe_changes(change, _MAX_ITEMS))


def _render_left_out(cell_ids: list[str]) -> Iterator[str]:
    if cell_ids:
        yield from ("", "### Left out", "", ", ".join(map(_format_code, cell_ids[:_MAX_LEFT_OUT])))
        yield from _mention_omitted(len(cell_ids) - _MAX_LEFT_OUT, "cells that were left out")


def _render_cell_row(result: CellResult) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result.key_versions.items())
    return _format_row(
        [
            f"`{result.id}`",
            format_status(result),
            format_test_counts(result),
            format_duration(result.seconds),
            _escape(versions),
        ]
    )


def _format_row(columns: list[str]) -> str:
    return f"| {' | '.join(columns)} |"


def _mention_omitted(count: int, what: str) -> list[str]:
    return ["", f"index.html has {count} more {what}."] if count > 0 else []


def _truncate(text: str) -> str:
    content = text.encode()
    if len(content) <= MAX_BYTES:
        return text
    return (
        content[:MAX_BYTES].rpartition(b"\n")[0].decode()
        + "\n\nThis summary is truncated; index.html has the full report.\n"
    )


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~@#!:$]", lambda match: f"\\{match[0]}", " ".join(make_printable(text).split()))


def _escape_prose(text: str) -> str:
    """Escape text, but keep the parts between backticks as code."""
    parts = re.split("`([^`]+)`", text)
    return " ".join(_format_code(part) if n % 2 else _escape(part) for n, part in enumerate(parts)).replace("` .", "`.")


def _format_code(text: str) -> str:
    """Return a code span, in which GitHub interprets no markup, links or mentions."""
    fence = "`" * (_count_backticks(text) + 1)
    return f"{fence} {' '.join(make_printable(text).split())} {fence}"


def _count_backticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
