"""Warnings and errors, on standard error."""

import sys
import textwrap
from collections.abc import Iterable, Mapping

from dlc_matrix.errors import CellError, ExitCode
from dlc_matrix.reports.text import make_printable
from dlc_matrix.util.text import pluralize
from dlc_matrix.workflows.project import Plan


def warn_of_plan(plan: Plan) -> None:
    warn(plan.warnings)
    if plan.dropped:
        print(
            f"dropped {pluralize(len(plan.dropped), 'combination')}; `dlc-matrix plan` says why",
            file=sys.stderr,
        )


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        print(f"warning: {make_printable(warning)}", file=sys.stderr)


def report_problems(outcomes: Mapping[str, object]) -> ExitCode:
    problems = {cell_id: found for cell_id, found in outcomes.items() if isinstance(found, CellError)}
    for cell_id, problem in problems.items():
        summary, _, detail = make_printable(problem.message).partition("\n")
        print(f"error: {cell_id}: {summary}\n{textwrap.indent(detail, '    ')}".rstrip(), file=sys.stderr)
    codes = {problem.exit_code for problem in problems.values()}
    return next(
        (code for code in (ExitCode.CANCELLED, ExitCode.FAILED, ExitCode.NOT_RUN) if code in codes),
        ExitCode.OK,
    )
