"""Groups a run's failures by their cause."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

from dlc_matrix.analysis.diagnosis import diagnose, diagnose_reason
from dlc_matrix.analysis.gates import baselines_for
from dlc_matrix.analysis.likeness import Grouper, gist_of
from dlc_matrix.analysis.rules import Rules
from dlc_matrix.analysis.suspects import Suspects, find_mentioned_packages, suspects_of
from dlc_matrix.analysis.traits import comparable, traits_of
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.diagnosis import Diagnosis
from dlc_matrix.results.model import DID_NOT_FINISH, Case, CellResult, Outcome, Status
from dlc_matrix.util.text import first_line


@dataclass(frozen=True)
class Finding:
    """Tests that fail for one cause in the same cells. With no tests, it is the cells themselves that do."""

    tests: tuple[str, ...]
    cells: tuple[str, ...]
    passing: int
    suspects: Suspects | None  # None where the versions have no part in it
    example: Case  # from the first of the cells
    otherwise: int = 0  # cells in which they fail for another cause, and which count for neither side
    status: Status = Status.FAILED
    baselines: tuple[str, ...] = ()  # the cells without which a gate of the first cell cannot be judged
    gated: bool = False  # whether the first cell has gates


@dataclass(frozen=True)
class Cause:
    message: str
    diagnosis: Diagnosis | None
    findings: tuple[Finding, ...]


class Diagnostician:
    """Diagnoses each distinct text once: one failure is often in every cell."""

    def __init__(self, rules: Callable[[], Rules]) -> None:
        self._rules = rules
        self._of_text = cache(lambda *texts: diagnose((line for text in texts for line in text.splitlines()), rules()))

    def of_case(self, case: Case) -> Diagnosis | None:
        return self._of_text(case.text or case.message, case.output)

    def of_cell(self, result: CellResult, log: Callable[[], Iterable[str]]) -> Diagnosis | None:
        """Of failed tests, the commonest. The log is read only where they do not tell the whole."""
        if result.status.green:
            return None
        of_cases = Counter(found for case in result.cases if case.outcome.bad and (found := self.of_case(case)))
        kinds = Counter(found.kind for found in of_cases.elements())
        commonest = max(of_cases, key=lambda found: (kinds[found.kind], of_cases[found]), default=None)
        if result.told_by_cases:
            return commonest
        own = diagnose_reason(result.reason.code, result.reason.message, self._rules())
        if result.status is Status.NOT_RUN or (own and result.status is not Status.TIMED_OUT):
            return own
        return diagnose(log(), self._rules()) or own


def causes_of(results: Sequence[CellResult], diagnostician: Diagnostician) -> list[Cause]:
    """Those that touch most first, and what did not run last."""
    traits, named = traits_of(results)
    by_id = {result.id: result for result in results}

    @cache
    def suspects(failing: tuple[str, ...], passing: tuple[str, ...], mentioned: frozenset[str]) -> Suspects:
        compared = [by_id[cell] for cell in (*failing, *passing)]
        return suspects_of(failing, passing, comparable(traits, compared) if passing else traits, named, mentioned)

    grouped: dict[object, Cause] = {}
    findings: dict[object, dict[object, tuple[Finding, list[str]]]] = defaultdict(dict)
    for failure in (*_of_cells(results), *_of_tests(results, diagnostician)):
        mentioned = find_mentioned_packages(failure.example.message, named)
        found = None if failure.passing is None else suspects(failure.cells, failure.passing, mentioned)
        finding = Finding(
            (), failure.cells, len(failure.passing or ()), found, failure.example, failure.otherwise, failure.status
        )
        first = by_id[failure.cells[0]]
        finding = replace(finding, baselines=baselines_for(first, failure.test), gated=bool(first.gates))
        grouped.setdefault(failure.key, Cause(first_line(failure.example.message), failure.diagnosis, ()))
        alike = (failure.cells, finding.passing, found, failure.otherwise, failure.test is None)
        findings[failure.key].setdefault(alike, (finding, []))[1].extend(filter(None, [failure.test]))
    causes = [
        replace(cause, findings=tuple(replace(one, tests=tuple(tests)) for one, tests in findings[key].values()))
        for key, cause in grouped.items()
    ]
    return sorted(causes, key=_weight, reverse=True)


def _weight(cause: Cause) -> tuple[bool, int]:
    ran = any(finding.suspects for finding in cause.findings)
    return ran, sum(len(finding.cells) * max(1, len(finding.tests)) for finding in cause.findings)


@dataclass(frozen=True)
class _Failure:
    key: object
    test: str | None
    cells: tuple[str, ...]
    passing: tuple[str, ...] | None
    example: Case
    diagnosis: Diagnosis | None
    otherwise: int = 0
    status: Status = Status.FAILED


def _of_tests(results: Sequence[CellResult], diagnostician: Diagnostician) -> Iterator[_Failure]:
    grouper = Grouper()
    failed: dict[str, dict[object, list[tuple[str, Case]]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for case in result.checks:
            # A test that was cut short with its cell is that cell's failure.
            if case.outcome.bad and (result.told_by_cases or not case.message.startswith(DID_NOT_FINISH)):
                failed[case.id][grouper.key_of(case, diagnostician.of_case(case))].append((result.id, case))
    passed = _passes(results, failed.keys())
    for test, ways in failed.items():
        total = sum(map(len, ways.values()))
        for key, found in ways.items():
            cells, example = tuple(cell for cell, _ in found), found[0][1]
            yield _Failure(
                key, test, cells, tuple(passed[test]), example, diagnostician.of_case(example), total - len(cells)
            )


def _passes(results: Sequence[CellResult], tests: Iterable[str]) -> dict[str, list[str]]:
    """The cells in which each passed. A file that some cells could not collect passes where a test of it ran."""
    passed: dict[str, list[str]] = {test: [] for test in tests}
    files = {test for test in passed if "::" not in test}
    for result in results if passed else ():
        good = {case.id for case in result.checks if case.outcome is Outcome.PASSED}
        if files:
            ran = {case.id.partition("::")[0] for case in result.cases if case.outcome is not Outcome.SKIPPED}
            good |= (files & ran) - {case.id for case in result.cases if case.outcome.bad}
        for test in good & passed.keys():
            passed[test].append(result.id)
    return passed


def _of_cells(results: Sequence[CellResult]) -> Iterator[_Failure]:
    ways: dict[object, list[CellResult]] = defaultdict(list)
    for result in results:
        if not (result.status.green or result.told_by_cases):
            gist = result.diagnosis.cause if result.diagnosis else result.reason.message
            ways[result.status, result.reason.code, gist_of(gist)].append(result)
    for key, alike in ways.items():
        first = alike[0]
        # Those that got past the point at which these stopped.
        built = first.status is Status.BUILD_FAILED
        past = [r.id for r in results if r.status.green or r.told_by_cases or (built and r.cases)]
        # Neither a host that could not run a cell nor a lost report says anything of its versions.
        passing = (
            None
            if first.status is Status.NOT_RUN or first.reason.code in (ReasonCode.NO_REPORT, ReasonCode.BAD_REPORT)
            else tuple(past)
        )
        otherwise = sum(r.status is first.status and not r.told_by_cases for r in results) - len(alike)
        stacks = [case.text for case in first.cases if case.message.startswith(DID_NOT_FINISH)]
        text = "\n".join([first.reason.message, *stacks[:1]]).strip()
        example = Case(first.id, Outcome.ERROR, message=first.reason.message, text=text)
        yield _Failure(
            key,
            None,
            tuple(result.id for result in alike),
            passing,
            example,
            first.diagnosis,
            otherwise * bool(passing),
            first.status,
        )
