"""Renders compatibility.md and badge.json, which are meant for a project's README.

Their readers see no other report, so each file says by itself how the run fell short of a full one.
"""

import json
import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.axes import ENV_PREFIX, sort_axes
from dlc_matrix.reports.markdown import format_list, format_table
from dlc_matrix.reports.omissions import ONLY_FAILED_NOTE, PYTEST_ARGUMENTS_NOTE, list_omissions
from dlc_matrix.reports.text import STATUS_SYMBOLS, format_status_counts
from dlc_matrix.results.model import COVER, LAST_FAILED, CellResult, Status
from dlc_matrix.util.text import pluralize

# reports/ownership.py recognises the two files by these texts.
_HEADER = "<!-- Written by dlc-matrix. The next run replaces this file. -->"
_LABEL = "dlc-matrix"
_OMISSION_LABELS = {COVER: "not the full grid", "budget": "over budget", LAST_FAILED: "last failures only"}


class _Caveat(NamedTuple):
    label: str  # for the badge
    sentence: str


class _Row(NamedTuple):
    cell: str
    values: Mapping[str, str]
    result: str
    notes: str = ""


def render_badge(run: RunResult) -> str:
    """Return the document for a shields.io endpoint badge. That service rejects any key that it does not know."""
    labels = [caveat.label for caveat in _list_caveats(run)]
    statuses = {result.status for result in run.results}
    if any(result.status.failing and not result.allowed for result in run.results) or run.code is ExitCode.FAILED:
        color = "red"
    elif run.code is not ExitCode.OK:
        color = "lightgrey"
    else:
        color = "brightgreen" if statuses == {Status.PASSED} and not labels else "yellow"
    message = _count_statuses(run) + (f" ({', '.join(labels)})" if labels else "")
    return json.dumps({"schemaVersion": 1, "label": _LABEL, "message": message, "color": color}, indent=1) + "\n"


def render_compatibility(run: RunResult) -> str:
    tables: dict[str | None, list[_Row]] = defaultdict(list)
    for result in run.results:
        tables[result.table].append(_make_row(result))
    for cell in run.left_out:
        tables[cell.table].append(_Row(cell.id, cell.axes, f"{STATUS_SYMBOLS[Status.NOT_RUN]} left out"))
    blocks = [_HEADER, f"**{pluralize(len(run.results), 'cell')}: {_count_statuses(run)}.**"]
    blocks.append(format_list(f"{caveat.sentence}." for caveat in _list_caveats(run)))
    blocks += [_render_table(rows, name if len(tables) > 1 else None) for name, rows in tables.items()]
    if any(result.status is Status.PARTIAL for result in run.results):
        blocks.append("A partial cell did not run on everything that the matrix asks for. Its notes say what differed.")
    return "\n\n".join(filter(None, blocks)) + "\n"


def _count_statuses(run: RunResult) -> str:
    return format_status_counts(run.results) or "nothing ran"


def _list_caveats(run: RunResult) -> Iterator[_Caveat]:
    if run.code is ExitCode.CANCELLED:
        yield _Caveat("cancelled", "The run was cancelled")
    elif run.code is ExitCode.NOT_RUN:
        yield _Caveat("incomplete", "The run is incomplete: it was refused, has not finished, or could not run a cell")
    for omission in list_omissions(run):
        yield _Caveat(_OMISSION_LABELS.get(omission.kind, omission.kind), omission.message)
    metadata = run.metadata
    if metadata and metadata.shard:
        yield _Caveat(f"shard {metadata.shard}", f"This is only shard {metadata.shard} of the run")
    if metadata and metadata.replacements:
        arguments = " ".join(f"--with {replacement}" for replacement in metadata.replacements)
        yield _Caveat("other versions", f"The run had {arguments} in place of the matrix's versions")
    if metadata and metadata.pytest_args:
        sentence = f"pytest had the extra arguments {shlex.join(metadata.pytest_args)}, which may leave out tests"
        yield _Caveat("extra pytest arguments", sentence)
    elif any(map(_list_argument_notes, run.results)):
        yield _Caveat("extra pytest arguments", "In some cells pytest had extra arguments, which may leave out tests")


def _list_argument_notes(result: CellResult) -> list[str]:
    return [note for note in result.notes if note.startswith(PYTEST_ARGUMENTS_NOTE)]


def _make_row(result: CellResult) -> _Row:
    """Show the versions that were installed. A cell that did not get that far shows those that it asked for."""
    versions = {
        name: version for name, version in result.key_versions.items() if name in result.axes or name == "python"
    }
    notes = [*map(str, result.deviations), *(f"ignored the bound {bound}" for bound in result.ignored_bounds)]
    notes += _list_argument_notes(result)
    if result.status is Status.NOT_RUN:
        notes.append(result.reason.code)
    if result.only_failed:
        notes.append(ONLY_FAILED_NOTE)
    if result.skipped_for_gpus:
        notes.append(f"{pluralize(result.skipped_for_gpus, 'test')} skipped for lack of GPUs")
    if result.flaky:
        notes.append(f"{pluralize(len(result.flaky), 'test')} needed a retry")
    status = f"{STATUS_SYMBOLS[result.status]} {result.status}"
    if result.only_failed and result.status is Status.PASSED:
        status = f"{STATUS_SYMBOLS[Status.PARTIAL]} some tests only"
    return _Row(result.id, {**result.axes, **versions}, status, "; ".join(notes))


def _render_table(rows: Sequence[_Row], name: str | None) -> str:
    axes = sort_axes({axis for row in rows for axis in row.values})
    columns = [(axis.removeprefix(ENV_PREFIX), [row.values.get(axis, "") for row in rows]) for axis in axes]
    if len(set(zip(*(values for _, values in columns), strict=True))) < len(rows):
        columns.insert(0, ("Cell", [row.cell for row in rows]))
    if name:
        columns.insert(0, ("Matrix", [name] * len(rows)))
    columns.append(("Result", [row.result for row in rows]))
    if any(row.notes for row in rows):
        columns.append(("Notes", [row.notes for row in rows]))
    return format_table([heading for heading, _ in columns], zip(*(values for _, values in columns), strict=True))
