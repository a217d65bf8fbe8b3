"""Works out what `run --last-failed` repeats."""

import dataclasses
from collections.abc import Mapping

from dlc_matrix.matrix.cover import add_baselines
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.loader import load_last_run
from dlc_matrix.results.model import CellResult, Status
from dlc_matrix.scheduling.shards import Shard
from dlc_matrix.workflows.project import Plan

# The ids of the tests to repeat in each cell. A cell with no ids runs all of its tests.
Failures = Mapping[str, tuple[str, ...]]


def load_failures(reports: ReportDirectory) -> Failures:
    """Return what failed in the last run. Call this before that run's reports are withdrawn."""
    run = load_last_run(reports)
    if run is None:
        return {}
    failures = {}
    for result, _ in run.cells:
        # A command that was refused, as for a mistyped option, has set the last results aside.
        if result.reason.code in (ReasonCode.REFUSED, ReasonCode.UNFINISHED):
            result = reports.load_withdrawn(result.id) or result
        # If the last run was to repeat a failure and did not get to it, the failure still stands.
        postponed = result.status is Status.NOT_RUN and run.metadata is not None and run.metadata.last_failed
        if result.status.failing or postponed:
            failures[result.id] = _list_failed_tests(result)
    return failures


def select_failures(plan: Plan, shard: Shard | None, failures: Failures) -> tuple[Plan, Failures]:
    """Return the failures among the selected cells, and a plan that has their cells even if a cover left them out."""
    cells = shard.cells if shard else (*plan.cells, *plan.left_out)
    # A command is not pytest, so its tests cannot be selected.
    selected = {cell.id: () if cell.settings.command else failures[cell.id] for cell in cells if cell.id in failures}
    # Only a cell that runs all of its tests has its gates judged, and those may need other cells.
    whole = add_baselines([cell_id for cell_id, tests in selected.items() if not tests], cells)
    selected |= {cell.id: () for cell in cells if cell.id in whole}
    restored = tuple(cell for cell in plan.left_out if cell.id in selected)
    left_out = tuple(cell for cell in plan.left_out if cell.id not in selected)
    return dataclasses.replace(plan, cells=(*plan.cells, *restored), left_out=left_out), selected


def _list_failed_tests(result: CellResult) -> tuple[str, ...]:
    """Return nothing if more is wrong than some tests: a crash, a failed gate, or a file that was not collected."""
    failed = tuple(case.id for case in result.cases if case.outcome.failing)
    only_tests = result.reason.code == ReasonCode.TESTS_FAILED and all("::" in test for test in failed)
    return failed if only_tests and not any(gate.outcome.failing for gate in result.gate_cases) else ()
