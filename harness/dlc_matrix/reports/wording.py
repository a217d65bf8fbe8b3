"""The words that every report uses for a result."""

import re
from collections import Counter
from collections.abc import Sequence

from dlc_matrix.errors import ExitCode
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import NOT_REACHED, CellResult, Outcome, Status
from dlc_matrix.util.text import first_line, pluralize

# So that no report relies on colour.
MARKS = dict.fromkeys(Status, "✗") | {Status.PASSED: "✓", Status.PARTIAL: "◐", Status.NOT_RUN: "○"}
_MOST_FLAKY = 10
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# What XML 1.0 forbids, and what a terminal would act on.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"#x{ord(found[0]):02X}", _COLOURS.sub("", text))


def headline(results: Sequence[CellResult], code: ExitCode) -> str:
    tally = Counter(result.status for result in results)
    parts = ", ".join(f"{tally[status]} {status}" for status in Status if tally[status])
    return f"{pluralize(len(results), 'cell')}: {parts} ({'cancelled, ' * (code is ExitCode.CANCELLED)}exit {code})"


def status_of(result: CellResult) -> str:
    return result.status + " (allowed)" * result.allowed + " (reused)" * result.reused


def tests_of(result: CellResult) -> str:
    unreached = sum(case.outcome is Outcome.SKIPPED and case.message.startswith(NOT_REACHED) for case in result.cases)
    # The numbers are those of results.json, where a flaky test has passed and one that was not reached is skipped.
    among = {"passed": (len(result.flaky), "flaky"), "skipped": (unreached, NOT_REACHED)}
    words = []
    for outcome, count in result.counts.items():
        some, remark = among.get(outcome, (0, ""))
        if count:
            tally = pluralize(count, "error") if outcome == "errors" else f"{count} {outcome}"
            words.append(f"{tally} ({some} {remark})" if some else tally)
    return ", ".join(words) or "none ran"


def notes_of(result: CellResult) -> list[str]:
    """All that keeps a cell from a plain pass, a line each. Its failed tests are told with their causes."""
    notes = (
        []
        if result.status.green or result.reason.code == ReasonCode.TESTS_FAILED
        else [first_line(result.reason.message)]
    )
    notes += map(str, result.deviations)
    notes += [f"ignored the bound {bound}" for bound in result.ignored_bounds]
    notes += result.notes
    notes += [f"flaky: {test} passed on a retry" for test in result.flaky[:_MOST_FLAKY]]
    if len(result.flaky) > _MOST_FLAKY:
        notes.append(f"flaky: {len(result.flaky) - _MOST_FLAKY} more, which results.json lists")
    if result.skipped_for_gpus:
        notes.append(f"{pluralize(result.skipped_for_gpus, 'test')} skipped for want of GPUs")
    if result.skipped_for_packages:
        notes.append(f"{pluralize(result.skipped_for_packages, 'test')} skipped by dlc-matrix's requires mark")
    notes += [
        f"dlc-matrix took over the project's own {mark} mark, and skipped {pluralize(count, 'test')}; "
        f'to leave the mark to the project, set env.DLC_MATRIX_DISABLE_MARKS = "{mark}"'
        for mark, count in result.skipped_by_shared_marks.items()
    ]
    return [printable(note) for note in notes]
