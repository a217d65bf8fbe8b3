"""A table of tests by cells with one letter for each outcome, as the history and the report page store it."""

import itertools
from collections.abc import Callable, Sequence

from dlc_matrix.results.model import Case, CellResult

PASSED, NO_OUTCOME = "p", "-"


def tabulate_outcomes(results: Sequence[CellResult], encode: Callable[[Case], str]) -> tuple[dict[str, int], list[str]]:
    """Return the position of each test and gate, and each cell's letters. `encode` is not called for a simple pass."""
    # Most cells have the same tests, so each distinct list of them is gone through only once.
    lists = dict.fromkeys(ids for result in results for ids in (result.case_ids, _list_gate_ids(result)))
    positions = {test: index for index, test in enumerate(dict.fromkeys(itertools.chain.from_iterable(lists)))}
    all_passed = {}
    columns = []
    for result in results:
        if result.case_ids not in all_passed:
            present = set(result.case_ids)
            all_passed[result.case_ids] = [PASSED if test in present else NO_OUTCOME for test in positions]
        letters = all_passed[result.case_ids].copy()
        for case in (*result.notable_cases, *result.gate_cases):
            letters[positions[case.id]] = encode(case)
        columns.append("".join(letters))
    return positions, columns


def _list_gate_ids(result: CellResult) -> tuple[str, ...]:
    return tuple(case.id for case in result.gate_cases)
