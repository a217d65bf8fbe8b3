"""A run's explanation in the terminal. The verdict comes last, where the eye is when a command ends."""

from argparse import Namespace
from collections.abc import Iterator, Sequence

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.grids import Grid, build_grids
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.cli.github import add_to_summary, workspace
from dlc_matrix.cli.inert import print_command
from dlc_matrix.cli.tables import STYLES, aligned, print_styled
from dlc_matrix.errors import ExitCode
from dlc_matrix.reports.github import render_annotations
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.reports.text import (
    describe_blame,
    describe_changes,
    describe_evidence,
    describe_finding,
    format_headline,
    format_status,
    format_test_counts,
    format_title,
    list_notes,
    make_printable,
    suggest_commands,
    summarize_comparison,
)
from dlc_matrix.results.model import CellResult, Diagnosis
from dlc_matrix.util.text import format_duration

_MOST_CAUSES, _MOST_FINDINGS, _MOST_CELLS, _MOST_ITEMS = 10, 3, 10, 4


def show_verdict(explanation: RunResult, arguments: Namespace) -> ExitCode:
    _print_cells(explanation.results)
    for grid in build_grids(explanation.results):
        if len(grid.rows) > 1 and grid.column_title:
            print("", *_grid_lines(grid), sep="\n")
    if explanation.comparison and explanation.comparison.compared:
        print("", *map(make_printable, _change_lines(explanation.comparison)), sep="\n")
    # The reason why a cell did not run is under the cell already.
    causes = [cause for cause in explanation.causes if cause.findings[0].attribution]
    for cause in causes[:_MOST_CAUSES]:
        _print_cause(cause, explanation)
    if len(causes) > _MOST_CAUSES:
        print(f"\nindex.html has {len(causes) - _MOST_CAUSES} more causes")
    print()
    print_styled(
        f"{format_headline(explanation.results, explanation.code)}; reports and logs are in {arguments.out}", "bold"
    )
    if arguments.github:
        add_to_summary(render_summary(explanation))
        for line in render_annotations(explanation, workspace()):
            print_command(line)
    return explanation.code


def diagnosis_lines(diagnosis: Diagnosis) -> list[str]:
    lines = [f"kind:   {describe_blame(diagnosis)}", f"cause:  {diagnosis.cause}", f"fix:    {diagnosis.fix}"]
    return list(map(make_printable, [*lines, *(f"      | {line}" for line in diagnosis.evidence)]))


def _print_cells(results: Sequence[CellResult]) -> None:
    rows = [("cell", "status", "tests", "time")]
    rows += [
        (r.id, format_status(r), format_test_counts(r), format_duration(r.seconds) if r.seconds else "")
        for r in results
    ]
    lines = aligned(rows)
    print()
    print_styled(lines[0], "bold")
    for result, line in zip(results, lines[1:], strict=True):
        print_styled(line, STYLES[result.status])
        # "latest" is the newest that the cell allows, which may be an old one.
        versions = {name: version for name, version in result.key_versions.items() if name not in ("python", "cuda")}
        if chosen := [f"{n} {v}" for n, v in versions.items() if result.axes.get(n, v) not in v and n in result.id]:
            print(make_printable(f"    with {', '.join(chosen)}"))
        for note in list_notes(result):
            print(f"    {note}")


def _grid_lines(grid: Grid) -> list[str]:
    corner = f"{grid.table}, by " * bool(grid.table) + f"{grid.column_title}:"
    rows = [[label, *(cell.status if cell else "-" for cell in cells)] for label, cells in grid.rows]
    return list(map(make_printable, aligned([[corner, *grid.columns], *rows])))


def _change_lines(comparison: Comparison) -> Iterator[str]:
    yield summarize_comparison(comparison)
    # A metric moves a little in every run, so cells with nothing else to tell come last.
    for change in sorted(comparison.cells, key=lambda one: (not one.new_failures, one.before == one.after))[
        :_MOST_CELLS
    ]:
        yield f"  {change.cell}"
        yield from (f"    {heading}: {text}" for heading, text in describe_changes(change, _MOST_ITEMS))


def _print_cause(cause: Cause, explanation: RunResult) -> None:
    print()
    for finding in cause.findings[:_MOST_FINDINGS]:
        print_styled(make_printable(describe_finding(finding)), "bold red")
        if evidence := describe_evidence(finding):
            print(f"    {make_printable(evidence)}")
        elif finding.passing:
            print(f"    in {', '.join(finding.cells[:_MOST_ITEMS])}" + ", ..." * (len(finding.cells) > _MOST_ITEMS))
    lines = [f"and {len(cause.findings) - _MOST_FINDINGS} more groups of tests"] * (
        len(cause.findings) > _MOST_FINDINGS
    )
    lines += [f"test:   {test}" for test in cause.findings[0].tests[:1]]
    lines.append(f"error:  {format_title(cause)}")
    lines += (
        [line for line in diagnosis_lines(cause.diagnosis) if line.strip("| ") != cause.message]
        if cause.diagnosis
        else []
    )
    lines += [f"{why}: {line}" for why, line in suggest_commands(cause.findings[0], explanation.metadata).items()]
    print(*(f"    {make_printable(line)}" for line in lines), sep="\n")
