"""Merges several results of one cell. A passing result never hides a failing one."""

from collections.abc import Sequence
from dataclasses import replace

from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import OUTCOME_RANKS, Case, CellResult, Status
from dlc_matrix.results.verdict import judge_failures, judge_pass


def rank_result(result: CellResult) -> tuple[bool, ...]:
    """Return a sort key. The result with the highest key represents the cell.

    Failures rank highest, then full passes, then partial passes, and then cells that did not run.
    """
    status = result.status
    failure_rank = (
        status.failing and not result.allowed,
        status.failing,
        status.failing and result.reason.code != ReasonCode.GATES_FAILED,
    )
    pass_rank = (status.passing and not result.only_failed, status is Status.PASSED, status.passing)
    return (*failure_rank, *pass_rank, not result.allowed, bool(result.cases), not result.only_failed)


def merge_results(results: Sequence[CellResult]) -> CellResult:
    main = max(results, key=rank_result)
    result = _add_other_cases(main, results) if len(results) > 1 else main
    failed = len(result.failed_cases)
    if failed and (main.status.passing or main.explained_by_cases):
        status, reason = judge_failures(failed)
        return replace(result, status=status, reason=reason, allowed=main.allowed or main.allow_failure)
    if main.status.passing and result.counts != main.counts:
        return replace(result, reason=judge_pass(result.counts["passed"], deviated=main.status is Status.PARTIAL)[1])
    return result


def _add_other_cases(main: CellResult, results: Sequence[CellResult]) -> CellResult:
    cases = {case.id: case for case in main.cases}
    for other in results:
        same_verdict = other.status is main.status and other.deviations == main.deviations
        for case in other.cases if other is not main else ():
            known = cases.get(case.id)
            worse = known is None or OUTCOME_RANKS[case.outcome] > OUTCOME_RANKS[known.outcome]
            if worse and (same_verdict or _is_real_failure(case, other)):
                cases[case.id] = case
    matches = {test: patterns for other in results for test, patterns in other.masked_matches.items()}
    return replace(main, cases=tuple(cases.values()), masked_matches=matches)


def _is_real_failure(case: Case, result: CellResult) -> bool:
    """A test that was interrupted because the run was cancelled does not count as a failure."""
    return case.outcome.failing and (result.status.failing or not case.unfinished)
