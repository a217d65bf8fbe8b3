"""`dlc-matrix bisect` finds the release that broke a cell."""

import dataclasses
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence

from dlc_matrix.cli import options
from dlc_matrix.cli.github import add_to_summary, print_workflow_command
from dlc_matrix.cli.output import print_json
from dlc_matrix.cli.progress import show_progress
from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.axes import AXES
from dlc_matrix.reports.github import format_command
from dlc_matrix.reports.markdown import format_code_block
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import join_names, make_printable, pluralize
from dlc_matrix.workflows.bisect import Bisection, BisectRequest, Culprit, bisect
from dlc_matrix.workflows.planning import plan_to_build
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.trials import TrialOptions


def add_arguments(parser: ArgumentParser) -> None:
    options.add_json(parser)
    options.add_cells_to_build(parser)
    options.add_runtime(parser, "bisect")
    options.add_out(parser)
    options.add_github(parser)
    parser.add_argument(
        "--package", metavar="NAME", help="search this package's releases; without it, find the packages too"
    )
    parser.add_argument(
        "--good",
        metavar="G",
        help="a release that passes; without --package, a date or a lock file "
        "(default: the release with the name that the last run lacked)",
    )
    parser.add_argument("--bad", metavar="B", help="like --good, but one that fails (default: what the matrix has now)")


def execute(arguments: Namespace, cancellation: Cancellation) -> ExitCode:
    project = Project(arguments.file, cancellation)
    with show_progress() as progress:
        plan = plan_to_build(project, options.read_plan_request(arguments), progress)
        request = BisectRequest(arguments.package, arguments.good, arguments.bad)
        trial_options = TrialOptions(arguments.out, arguments.pytest_args, arguments.runtime, plan.replacements)
        bisection = bisect(project, plan, request, trial_options, progress)
    _print_bisection(bisection, as_json=arguments.json, github=arguments.github)
    return ExitCode.FAILED if bisection.problem else ExitCode.OK


def _print_bisection(bisection: Bisection, *, as_json: bool, github: bool) -> None:
    text = make_printable("\n".join(_format_bisection(bisection)))
    if as_json:
        print_json(_encode_bisection(bisection))
    elif text:
        print(text)
    if bisection.problem:
        print(f"error: {make_printable(bisection.problem)}", file=sys.stderr)
    if github:
        summary = "\n".join(filter(None, [text, bisection.problem]))
        add_to_summary(f"## Bisection of `{bisection.cell}`\n\n{format_code_block(summary)}\n")
        if not as_json:
            print_workflow_command(format_command("notice", summary, title=f"Bisection of {bisection.cell}"))


def _format_bisection(bisection: Bisection) -> Iterator[str]:
    for culprit in bisection.culprits:
        first = "first bad release that could be tried" if culprit.untested else "first bad release"
        yield f"{culprit.package} {culprit.first_bad} is the {first}; {culprit.last_good} is the last good one"
        if culprit.untested:
            yield f"    it could also be {', '.join(culprit.untested)}: not installable, or the tests gave no answer"
        if culprit.with_it:
            yield f"    other packages changed with it: {', '.join(culprit.with_it)}"
    if bisection.culprits and not bisection.problem:
        yield from ("", "To avoid the bad releases, put this in a requirements or constraints file:")
        yield from (f"    {culprit.package}{culprit.specifier}" for culprit in bisection.culprits)
        yield "Or put this in the cell's table of the matrix, in place of any version that it has now:"
        yield from (f"    {line}" for line in format_matrix_entries(bisection.culprits))
    if bisection.trials:
        runs, directory = pluralize(len(bisection.trials), "run"), bisection.trials[0].directory.parent
        yield f"\n{runs} of {bisection.cell}; their reports are in {directory}"
    if deviations := _list_deviations(bisection):
        yield f"They ran with deviations: {join_names(deviations)}"


def format_matrix_entries(culprits: Sequence[Culprit]) -> list[str]:
    entries = {culprit.package: f'{culprit.package} = "{culprit.specifier}"' for culprit in culprits}
    others = ", ".join(entry for name, entry in entries.items() if name not in AXES)
    lines = [entry for name, entry in entries.items() if name in AXES]
    if others:
        lines.append(f"packages = {{ {others} }}")
    return lines


def _list_deviations(bisection: Bisection) -> list[str]:
    return list(dict.fromkeys(str(one) for trial in bisection.trials for one in trial.result.deviations))


def _encode_bisection(bisection: Bisection) -> dict[str, object]:
    return {
        "format": 1,
        "cell": bisection.cell,
        "culprits": [
            {**dataclasses.asdict(culprit), "constraint": culprit.package + culprit.specifier}
            for culprit in bisection.culprits
        ],
        "steps": len(bisection.trials),
        "trials": [
            {
                "label": trial.label,
                "passed": trial.passed,
                "status": trial.result.status,
                "reports": str(trial.directory),
            }
            for trial in bisection.trials
        ],
        "deviations": _list_deviations(bisection),
        "problem": bisection.problem,
    }
