"""summary.md."""

import re
from collections.abc import Iterator

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.explanation import Explanation
from dlc_matrix.analysis.grids import Grid, grids_of
from dlc_matrix.reports import differences
from dlc_matrix.reports.findings import blame_of, commands_of, evidence_of, sentence_of, title_of
from dlc_matrix.reports.wording import MARKS, headline, notes_of, printable, status_of, tests_of
from dlc_matrix.results.model import CellResult
from dlc_matrix.util.text import format_duration

# GitHub drops a step's summary whole if it is over 1 MiB.
MOST_BYTES = 1000 * 1024
_MOST_CAUSES, _MOST_FINDINGS, _MOST_ITEMS = 20, 5, 10


def render_summary(explanation: Explanation) -> str:
    results = explanation.results
    lines = [f"## {headline(results, explanation.code)}"]
    for grid in grids_of(results):
        lines += _grid(grid) if grid.column_title else ()
    for cause in explanation.causes[:_MOST_CAUSES]:
        lines += _cause(cause, explanation)
    lines += _more(len(explanation.causes) - _MOST_CAUSES, "causes")
    lines += _changes(explanation.comparison) if explanation.comparison else ()
    lines += ["", "### Cells", "", "| Cell | Status | Tests | Time | Versions |", "|---|---|---|---|---|"]
    lines += map(_row, results)
    for result in results:
        if notes := notes_of(result):
            lines += ["", f"#### `{result.id}`: {status_of(result)}", "", *(f"- {_code(note)}" for note in notes)]
    return _within_limit("\n".join(lines) + "\n")


def block(text: str) -> str:
    fence = "`" * max(3, _most_ticks(text) + 1)
    return f"{fence}text\n{printable(text)}\n{fence}\n"


def _grid(grid: Grid) -> Iterator[str]:
    heads = [grid.table or "", *(f"{grid.column_title} {column}" for column in grid.columns)]
    yield from ("", _table_row(list(map(_text, heads))), "|---" * len(heads) + "|")
    for label, cells in grid.rows:
        yield _table_row([_text(label), *(f"{MARKS[c.status]} {status_of(c)}" if c else "" for c in cells)])


def _cause(cause: Cause, explanation: Explanation) -> Iterator[str]:
    yield from ("", f"### {_code(title_of(cause))}", "")
    for finding in cause.findings[:_MOST_FINDINGS]:
        yield f"- **{_text(sentence_of(finding))}.** {_text(evidence_of(finding))}".rstrip()
        yield from (f"  - {why}: {_code(line)}" for why, line in commands_of(finding, explanation.origin).items())
    yield from _more(len(cause.findings) - _MOST_FINDINGS, "groups of tests")
    if found := cause.diagnosis:
        yield from ("", f"Cause ({_text(blame_of(found))}): {_prose(found.cause)}", "", f"Fix: {_prose(found.fix)}")
        yield from ("", *(f"> {_code(line)}  " for line in found.evidence if line.strip()))


def _changes(comparison: Comparison) -> Iterator[str]:
    yield from ("", f"### {_text(differences.summary_of(comparison))}", "")
    for change in comparison.cells:
        yield f"- `{change.cell}`"
        yield from (f"  - {heading}: {_code(text)}" for heading, text in differences.lines_of(change, _MOST_ITEMS))


def _row(result: CellResult) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result.key_versions.items())
    return _table_row(
        [f"`{result.id}`", status_of(result), tests_of(result), format_duration(result.seconds), _text(versions)]
    )


def _table_row(columns: list[str]) -> str:
    return f"| {' | '.join(columns)} |"


def _more(count: int, what: str) -> list[str]:
    return ["", f"index.html has {count} more {what}."] if count > 0 else []


def _within_limit(text: str) -> str:
    content = text.encode()
    if len(content) <= MOST_BYTES:
        return text
    return content[:MOST_BYTES].rpartition(b"\n")[0].decode() + "\n\nCut short here; index.html has it all.\n"


def _text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~@#!:$]", lambda sign: f"\\{sign[0]}", " ".join(printable(text).split()))


def _prose(text: str) -> str:
    """What is between backticks stays code."""
    parts = re.split("`([^`]+)`", text)
    return " ".join(_code(part) if n % 2 else _text(part) for n, part in enumerate(parts)).replace("` .", "`.")


def _code(text: str) -> str:
    """A code span, in which no markup, link or mention is live."""
    fence = "`" * (_most_ticks(text) + 1)
    return f"{fence} {' '.join(printable(text).split())} {fence}"


def _most_ticks(text: str) -> int:
    return max(map(len, re.findall("`+", text)), default=0)
