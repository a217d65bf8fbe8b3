"""Groups a run's failures by their cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache

from dlc_matrix.analysis.attribution import Attribution, attribute_failure, get_lacking_package, list_suspects
from dlc_matrix.analysis.diagnosis import diagnose, diagnose_reason, is_recognised
from dlc_matrix.analysis.gates import list_baselines
from dlc_matrix.analysis.rules import Rules
from dlc_matrix.analysis.traits import collect_traits, make_comparable
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import Case, CellResult, Diagnosis, Outcome, Status
from dlc_matrix.util.text import first_line

# Addresses, paths and numbers vary between occurrences of the same error.
_VARIABLE_PARTS = re.compile(r"0x[0-9a-f]+|(?<![\w.])/[\w./-]+|\d[\d.]*(?:e[-+]?\d+)?")
_ASSERTION = re.compile(r"(in \w+: )?(assert\b|AssertionError|Failed\b|exited with|$)")
_EXCEPTION = re.compile(r"(in \w+: )?[\w.]+(?=:)")
# A frame in the code under test, as pytest prints it. The paths of installed packages start with "/" or "..".
_PROJECT_FRAME = re.compile(r"^(?![/.])(\S+\.py:\d+):(?: |$)", re.MULTILINE)
_MIN_SIMILARITY = 0.6
_MAX_COMPARISONS = 20


@cache
def normalize_message(message: str) -> str:
    return _VARIABLE_PARTS.sub("#", first_line(message)[:300])


class FailureGrouper:
    """Assigns the same key to failures with the same message, or with similar messages from the same line."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], object] = {}
        self._seen: dict[tuple[str, ...], list[tuple[list[str], object]]] = defaultdict(list)

    def get_key(self, case: Case, diagnosis: Diagnosis | None) -> object:
        if diagnosis and is_recognised(diagnosis):
            return diagnosis.kind, normalize_message(diagnosis.cause)
        # Failed assertions in different tests are unrelated, even if their messages are equal.
        assertion = bool(_ASSERTION.match(case.message))
        exact_key = (normalize_message(case.message), case.id.partition("[")[0] if assertion else "")
        if exact_key not in self._keys:
            self._keys[exact_key] = self._find_similar_key(case, exact_key, assertion=assertion)
        return self._keys[exact_key]

    def _find_similar_key(self, case: Case, exact_key: tuple[str, str], *, assertion: bool) -> object:
        """Return the key of an earlier, similar failure, or `exact_key` if there is none.

        Messages are compared by similarity because they can contain random names, which no pattern can recognise.
        """
        summary, test = exact_key
        line = "".join(_PROJECT_FRAME.findall(case.text)[-1:])
        exception = None if assertion else _EXCEPTION.match(summary)
        earlier = self._seen[exception[0] if exception else "", test, line or case.id.partition("[")[0]]
        words = summary.split()
        for other, key in earlier:
            if (assertion and line) or SequenceMatcher(None, words, other).ratio() >= _MIN_SIMILARITY:
                return key
        if len(earlier) < _MAX_COMPARISONS:
            earlier.append((words, exact_key))
        return exact_key


@dataclass(frozen=True)
class Finding:
    """Tests that fail for the same cause in the same cells. If `tests` is empty, the cells failed as a whole."""

    tests: tuple[str, ...]
    cells: tuple[str, ...]
    passing: int  # the number of cells in which the tests pass
    attribution: Attribution | None  # None if the failure is unrelated to the versions
    example: Case  # from the first of the cells
    other_failures: int = 0  # cells in which the tests fail for another cause; attribution ignores them
    status: Status = Status.FAILED
    baselines: tuple[str, ...] = ()  # the cells that are needed to evaluate the first cell's gate
    has_gates: bool = False  # whether the first cell has gates
    settling_cells: tuple[str, ...] = ()  # the cells to run, if those that were left out would show the cause


@dataclass(frozen=True)
class Cause:
    """One error, and the groups of tests or cells that fail with it."""

    message: str
    diagnosis: Diagnosis | None
    findings: tuple[Finding, ...]


class Diagnostician:
    """Diagnoses tests and cells. It caches by text, because the same failure often occurs in every cell."""

    def __init__(self, rules: Callable[[], Rules]) -> None:
        self._rules = rules
        self._diagnose_texts = cache(
            lambda *texts: diagnose((line for text in texts for line in text.splitlines()), rules())
        )

    def diagnose_case(self, case: Case) -> Diagnosis | None:
        found = self._diagnose_texts(case.text or case.message, case.output)
        # The report already shows the message and traceback of an exception that involves no package.
        return found if found and (is_recognised(found) or found.raised_in or found.missing) else None

    def diagnose_cell(self, result: CellResult, log: Callable[[], Iterable[str]]) -> Diagnosis | None:
        """Diagnose a cell. If failed tests explain its status, return their most common diagnosis and skip the log."""
        if result.status.passing or result.over_budget:
            return None
        diagnoses = Counter(filter(None, map(self.diagnose_case, result.failed_cases)))
        kinds = Counter(found.kind for found in diagnoses.elements())
        most_common = max(
            diagnoses, key=lambda found: (is_recognised(found), kinds[found.kind], diagnoses[found]), default=None
        )
        if result.explained_by_cases:
            return most_common
        from_reason = diagnose_reason(result.reason.code, result.reason.message, self._rules())
        if result.status is Status.NOT_RUN or (from_reason and result.status is not Status.TIMED_OUT):
            return from_reason
        from_log = diagnose(log(), self._rules())
        if is_recognised(from_log):
            return from_log
        return from_reason or (from_log if from_log and from_log.raised_in else None)


def find_causes(results: Sequence[CellResult], diagnostician: Diagnostician) -> list[Cause]:
    """Group the failures by cause. The most widespread causes come first, and cells that did not run come last."""
    traits, primary = collect_traits(results)
    by_id = {result.id: result for result in results}

    @cache
    def attribute(failing: tuple[str, ...], passing: tuple[str, ...], suspects: tuple[str, ...]) -> Attribution:
        compared = [by_id[cell] for cell in (*failing, *passing)]
        comparable = make_comparable(traits, compared) if passing else traits
        return attribute_failure(failing, passing, comparable, list(dict.fromkeys([*primary, *suspects])), suspects)

    grouped: dict[object, Cause] = {}
    findings: dict[object, dict[object, tuple[Finding, list[str]]]] = defaultdict(dict)
    for failure in (*_find_cell_failures(results), *_find_test_failures(results, diagnostician)):
        # A package that lacks a name is as good a suspect as an axis, even if it is only a dependency.
        lacking = traits[failure.cells[0]].keys() & {get_lacking_package(failure.diagnosis)}
        suspects = list_suspects(failure.example.message, failure.diagnosis, [*primary, *lacking])
        attribution = None if failure.passing is None else attribute(failure.cells, failure.passing, suspects)
        first = by_id[failure.cells[0]]
        finding = Finding(
            (),
            failure.cells,
            len(failure.passing or ()),
            attribution,
            failure.example,
            failure.other_failures,
            failure.status,
            baselines=list_baselines(first, failure.test),
            has_gates=bool(first.gates),
        )
        grouped.setdefault(failure.key, Cause(first_line(failure.example.message), failure.diagnosis, ()))
        group_key = (failure.cells, finding.passing, attribution, failure.other_failures, failure.test is None)
        findings[failure.key].setdefault(group_key, (finding, []))[1].extend(filter(None, [failure.test]))
    causes = [
        replace(
            cause, findings=tuple(replace(finding, tests=tuple(tests)) for finding, tests in findings[key].values())
        )
        for key, cause in grouped.items()
    ]
    return sorted(causes, key=_rank_cause, reverse=True)


def _rank_cause(cause: Cause) -> tuple[bool, int]:
    ran = any(finding.attribution for finding in cause.findings)
    return ran, sum(len(finding.cells) * max(1, len(finding.tests)) for finding in cause.findings)


@dataclass(frozen=True)
class _Failure:
    key: object
    test: str | None
    cells: tuple[str, ...]
    passing: tuple[str, ...] | None
    example: Case
    diagnosis: Diagnosis | None
    other_failures: int = 0
    status: Status = Status.FAILED


def _find_test_failures(results: Sequence[CellResult], diagnostician: Diagnostician) -> Iterator[_Failure]:
    grouper = FailureGrouper()
    failed: dict[str, dict[object, list[tuple[str, Case]]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for case in (*result.failed_cases, *result.gate_cases):
            # A test that was interrupted when its cell stopped is reported as part of the cell's failure.
            if case.outcome.failing and (result.explained_by_cases or not case.unfinished):
                failed[case.id][grouper.get_key(case, diagnostician.diagnose_case(case))].append((result.id, case))
    passed = _find_passing_cells(results, failed.keys())
    for test, groups in failed.items():
        total = sum(map(len, groups.values()))
        for key, found in groups.items():
            cells, example = tuple(cell for cell, _ in found), found[0][1]
            yield _Failure(
                key, test, cells, tuple(passed[test]), example, diagnostician.diagnose_case(example), total - len(cells)
            )


def _find_passing_cells(results: Sequence[CellResult], tests: Iterable[str]) -> dict[str, list[str]]:
    """Return the cells in which each test passed.

    A file that failed to collect in some cells counts as passing in the cells that ran one of its tests.
    """
    passed: dict[str, list[str]] = {test: [] for test in tests}
    files = {test for test in passed if "::" not in test}
    for result in results if passed else ():
        good = {case.id for case in result.checks if case.id in passed and case.outcome is Outcome.PASSED}
        if files:
            ran = {case.id.partition("::")[0] for case in result.cases if case.outcome is not Outcome.SKIPPED}
            good |= (files & ran) - {case.id for case in result.failed_cases}
        for test in good:
            passed[test].append(result.id)
    return passed


def _find_cell_failures(results: Sequence[CellResult]) -> Iterator[_Failure]:
    groups: dict[object, list[CellResult]] = defaultdict(list)
    for result in results:
        if not (result.status.passing or result.explained_by_cases or result.over_budget):
            summary = result.diagnosis.cause if result.diagnosis else result.reason.message
            groups[result.status, result.reason.code, normalize_message(summary)].append(result)
    for key, group in groups.items():
        first = group[0]
        # The cells that got past the stage at which this group stopped count as passing.
        build_failed = first.status is Status.BUILD_FAILED
        got_further = [
            result.id
            for result in results
            if result.status.passing or result.explained_by_cases or (build_failed and result.cases)
        ]
        # A cell that could not run, or whose report was lost, gives no evidence about its versions.
        passing = (
            None
            if first.status is Status.NOT_RUN or first.reason.code in (ReasonCode.NO_REPORT, ReasonCode.BAD_REPORT)
            else tuple(got_further)
        )
        other_failures = sum(
            result.status is first.status and not result.explained_by_cases for result in results
        ) - len(group)
        stacks = [case.text for case in first.notable_cases if case.unfinished]
        text = "\n".join([first.reason.message, *stacks[:1]]).strip()
        example = Case(first.id, Outcome.ERROR, message=first.reason.message, text=text)
        yield _Failure(
            key,
            None,
            tuple(result.id for result in group),
            passing,
            example,
            first.diagnosis,
            other_failures if passing else 0,
            first.status,
        )
