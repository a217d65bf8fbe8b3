"""Prints the result of a run. The verdict comes last, so that it is on the screen when the command ends."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.grids import Grid, build_grids
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.cli.github import add_to_summary, find_workspace, print_workflow_command
from dlc_matrix.cli.output import align_columns, print_styled
from dlc_matrix.cli.progress import get_status_style
from dlc_matrix.reports.github import render_annotations
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.reports.model_outputs import describe_divergence
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.text import (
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
from dlc_matrix.results.model import CellResult, Diagnosis
from dlc_matrix.util.text import format_duration, make_printable

_MAX_CAUSES, _MAX_FINDINGS, _MAX_CELLS, _MAX_ITEMS = 10, 3, 10, 4


def print_verdict(run: RunResult, out: Path, *, github: bool) -> None:
    _print_cells(run.results)
    for grid in build_grids(run.results):
        if len(grid.rows) > 1 and grid.column_title:
            print("", *_format_grid(grid), sep="\n")
    if run.comparison and run.comparison.compared:
        print("", *map(make_printable, _format_changes(run.comparison)), sep="\n")
    # Leave out the causes of cells that did not run, because the table already gives their reasons.
    causes = [cause for cause in run.causes if cause.findings[0].attribution]
    for cause in causes[:_MAX_CAUSES]:
        _print_cause(cause, run)
    if len(causes) > _MAX_CAUSES:
        print(f"\nindex.html has {len(causes) - _MAX_CAUSES} more causes")
    for found in run.divergences[:_MAX_CAUSES]:
        print()
        print_styled(make_printable(f"the output of {found.first.model} differs in {found.first.test}"), "bold yellow")
        print(make_printable(f"    {describe_divergence(found)}."))
    if len(run.divergences) > _MAX_CAUSES:
        print(f"\nindex.html has {len(run.divergences) - _MAX_CAUSES} more differences between models")
    print()
    if run.coverage:
        print(make_printable(str(run.coverage)))
    for omission in list_omissions(run):
        print_styled(omission.message, "yellow")
    print_styled(f"{format_headline(run)}; reports and logs are in {out}", "bold")
    if github:
        add_to_summary(render_summary(run))
        for line in render_annotations(run, find_workspace()):
            print_workflow_command(line)


def format_diagnosis(diagnosis: Diagnosis) -> list[str]:
    lines = [f"kind:   {describe_blame(diagnosis)}", f"cause:  {diagnosis.cause} ({diagnosis.confidence})"]
    if origin := describe_origin(diagnosis):
        lines.append(f"raised: {origin}")
    lines.append(f"fix:    {diagnosis.fix}")
    lines += [f"      | {line}" for line in diagnosis.evidence]
    return list(map(make_printable, lines))


def _print_cells(results: Sequence[CellResult]) -> None:
    rows = [("cell", "status", "tests", "time")]
    for result in results:
        duration = format_duration(result.seconds) if result.seconds else ""
        rows.append((result.id, format_status(result), format_test_counts(result), duration))
    header, *lines = align_columns(rows)
    print()
    print_styled(header, "bold")
    for result, line in zip(results, lines, strict=True):
        print_styled(line, get_status_style(result.status))
        if versions := _list_resolved_versions(result):
            print(make_printable(f"    with {', '.join(versions)}"))
        for note in list_notes(result):
            print(f"    {note}")


def _list_resolved_versions(result: CellResult) -> list[str]:
    """Return the versions that the cell's id does not show. "latest", for example, may resolve to an old release."""
    return [
        f"{name} {version}"
        for name, version in result.key_versions.items()
        if name not in ("python", "cuda") and name in result.id and result.axes.get(name, version) not in version
    ]


def _format_grid(grid: Grid) -> list[str]:
    corner = f"{grid.table}, by {grid.column_title}:" if grid.table else f"{grid.column_title}:"
    rows = [[label, *(cell.status if cell else "-" for cell in cells)] for label, cells in grid.rows]
    return list(map(make_printable, align_columns([[corner, *grid.columns], *rows])))


def _format_changes(comparison: Comparison) -> Iterator[str]:
    yield summarize_comparison(comparison)
    # Metrics move a little in every run, so cells in which nothing else changed come last.
    changes = sorted(comparison.cells, key=lambda change: (not change.new_failures, change.before == change.after))
    for change in changes[:_MAX_CELLS]:
        yield f"  {change.cell}"
        yield from (f"    {heading}: {text}" for heading, text in describe_changes(change, _MAX_ITEMS))


def _print_cause(cause: Cause, run: RunResult) -> None:
    print()
    for finding in cause.findings[:_MAX_FINDINGS]:
        print_styled(make_printable(describe_finding(finding)), "bold red")
        if evidence := describe_evidence(finding):
            print(f"    {make_printable(evidence)}")
            if command := suggest_commands(finding, run.metadata).get("settle"):
                print(make_printable(f"    settle: {command}"))
        elif finding.passing:
            more = ", ..." if len(finding.cells) > _MAX_ITEMS else ""
            print(f"    in {', '.join(finding.cells[:_MAX_ITEMS])}{more}")
    lines = []
    if len(cause.findings) > _MAX_FINDINGS:
        lines.append(f"and {len(cause.findings) - _MAX_FINDINGS} more groups of tests")
    lines += [f"test:   {test}" for test in cause.findings[0].tests[:1]]
    lines.append(f"error:  {format_title(cause)}")
    if cause.diagnosis:
        lines += [line for line in format_diagnosis(cause.diagnosis) if line.strip("| ") != cause.message]
    commands = suggest_commands(cause.findings[0], run.metadata)
    lines += [f"{purpose}: {line}" for purpose, line in commands.items() if purpose != "settle"]
    print(*(f"    {make_printable(line)}" for line in lines), sep="\n")
