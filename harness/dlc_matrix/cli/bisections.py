"""What a bisection found."""

import dataclasses
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence

from dlc_matrix.cli.github import add_to_summary
from dlc_matrix.cli.inert import print_command
from dlc_matrix.cli.tables import print_json
from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.axes import AXES
from dlc_matrix.reports.github import format_command
from dlc_matrix.reports.markdown import format_code_block
from dlc_matrix.reports.text import make_printable
from dlc_matrix.util.text import join_names, pluralize
from dlc_matrix.workflows.bisect import Bisection, Culprit


def show_bisection(bisection: Bisection, arguments: Namespace) -> ExitCode:
    text = make_printable("\n".join(_lines(bisection)))
    if arguments.json:
        print_json(_document(bisection))
    elif text:
        print(text)
    if bisection.problem:
        print(f"error: {make_printable(bisection.problem)}", file=sys.stderr)
    if arguments.github:
        told = "\n".join(filter(None, [text, bisection.problem]))
        add_to_summary(f"## Bisection of `{bisection.cell}`\n\n{format_code_block(told)}\n")
        if not arguments.json:
            print_command(format_command("notice", told, title=f"Bisection of {bisection.cell}"))
    return ExitCode.FAILED if bisection.problem else ExitCode.OK


def _lines(bisection: Bisection) -> Iterator[str]:
    for culprit in bisection.culprits:
        first = "first bad release that could be tried" if culprit.untested else "first bad release"
        yield f"{culprit.package} {culprit.first_bad} is the {first}; {culprit.last_good} is the last good one"
        if culprit.untested:
            yield f"    it could also be {', '.join(culprit.untested)}: not installable, or the tests gave no answer"
        if culprit.with_it:
            yield f"    it takes these along: {', '.join(culprit.with_it)}"
    if bisection.culprits and not bisection.problem:
        yield from ("", "To avoid them, in a requirement or constraint file:")
        yield from (f"    {culprit.package}{culprit.specifier}" for culprit in bisection.culprits)
        yield "or in the cell's table of the matrix, in place of any version that it has now:"
        yield from (f"    {line}" for line in matrix_lines(bisection.culprits))
    if bisection.trials:
        runs, folder = pluralize(len(bisection.trials), "run"), bisection.trials[0].folder.parent
        yield f"\n{runs} of {bisection.cell}; their reports are in {folder}"
    if deviations := _deviations(bisection):
        yield f"They ran with deviations: {join_names(deviations)}"


def matrix_lines(culprits: Sequence[Culprit]) -> list[str]:
    entries = {culprit.package: f'{culprit.package} = "{culprit.specifier}"' for culprit in culprits}
    others = ", ".join(entry for name, entry in entries.items() if name not in AXES)
    return [entry for name, entry in entries.items() if name in AXES] + [f"packages = {{ {others} }}"] * bool(others)


def _deviations(bisection: Bisection) -> list[str]:
    return list(dict.fromkeys(str(one) for trial in bisection.trials for one in trial.result.deviations))


def _document(bisection: Bisection) -> dict[str, object]:
    return {
        "format": 1,
        "cell": bisection.cell,
        "culprits": [
            {**dataclasses.asdict(culprit), "constraint": culprit.package + culprit.specifier}
            for culprit in bisection.culprits
        ],
        "steps": len(bisection.trials),
        "trials": [
            {"label": trial.label, "passed": trial.passed, "status": trial.result.status, "reports": str(trial.folder)}
            for trial in bisection.trials
        ],
        "deviations": _deviations(bisection),
        "problem": bisection.problem,
    }
