"""Groups a run's failures by their cause."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cache

from dlc_matrix.analysis.attribution import Suspects, find_mentioned_packages, find_suspects
from dlc_matrix.analysis.diagnosis import diagnose, diagnose_reason
from dlc_matrix.analysis.gates import list_baselines
from dlc_matrix.analysis.rules import Rules
from dlc_matrix.analysis.traits import collect_traits, make_comparable
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import Case, CellResult, Diagnosis, Outcome, Status
from dlc_matrix.util.text import first_line

# Addresses, paths and numbers differ between two instances of one error.
_VARIABLE_PARTS = re.compile(r"0x[0-9a-f]+|(?<![\w.])/[\w./-]+|\d[\d.]*(?:e[-+]?\d+)?")
_ASSERTION = re.compile(r"(in \w+: )?(assert\b|AssertionError|Failed\b|exited with|$)")
_EXCEPTION = re.compile(r"(in \w+: )?[\w.]+(?=:)")
# A frame in the code under test, as pytest prints it. The paths of installed packages start with "/" or "..".
_OWN_FRAME = re.compile(r"^(?![/.])(\S+\.py:\d+):(?: |$)", re.MULTILINE)
_MIN_SIMILARITY = 0.6
_MAX_COMPARISONS = 20


@cache
def normalize_message(message: str) -> str:
    return _VARIABLE_PARTS.sub("#", first_line(message)[:300])


class FailureGrouper:
    """Gives one key to failures with the same message, or with similar messages from the same line."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], object] = {}
        self._seen: dict[tuple[str, ...], list[tuple[list[str], object]]] = defaultdict(list)

    def get_key(self, case: Case, diagnosis: Diagnosis | None) -> object:
        if diagnosis:
            return diagnosis.kind, normalize_message(diagnosis.cause)
        # The assertions of two tests have nothing in common, even if they read the same.
        assertion = bool(_ASSERTION.match(case.message))
        own = (normalize_message(case.message), case.id.partition("[")[0] if assertion else "")
        if own not in self._keys:
            self._keys[own] = self._similar(case, own, assertion=assertion)
        return self._keys[own]

    def _similar(self, case: Case, own: tuple[str, str], *, assertion: bool) -> object:
        """A message may hold a random name, which no pattern can tell from a word."""
        gist, test = own
        line = "".join(_OWN_FRAME.findall(case.text)[-1:])
        exception = None if assertion else _EXCEPTION.match(gist)
        earlier = self._seen[exception[0] if exception else "", test, line or case.id.partition("[")[0]]
        words = gist.split()
        for other, key in earlier:
            if (assertion and line) or SequenceMatcher(None, words, other).ratio() >= _MIN_SIMILARITY:
                return key
        if len(earlier) < _MAX_COMPARISONS:
            earlier.append((words, own))
        return own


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

    def diagnose_case(self, case: Case) -> Diagnosis | None:
        return self._of_text(case.text or case.message, case.output)

    def diagnose_cell(self, result: CellResult, log: Callable[[], Iterable[str]]) -> Diagnosis | None:
        """Of failed tests, the commonest. The log is read only where they do not tell the whole."""
        if result.status.passing:
            return None
        of_cases = Counter(
            found for case in result.cases if case.outcome.failing and (found := self.diagnose_case(case))
        )
        kinds = Counter(found.kind for found in of_cases.elements())
        commonest = max(of_cases, key=lambda found: (kinds[found.kind], of_cases[found]), default=None)
        if result.explained_by_cases:
            return commonest
        own = diagnose_reason(result.reason.code, result.reason.message, self._rules())
        if result.status is Status.NOT_RUN or (own and result.status is not Status.TIMED_OUT):
            return own
        return diagnose(log(), self._rules()) or own


def find_causes(results: Sequence[CellResult], diagnostician: Diagnostician) -> list[Cause]:
    """Those that touch most first, and what did not run last."""
    traits, named = collect_traits(results)
    by_id = {result.id: result for result in results}

    @cache
    def suspects(failing: tuple[str, ...], passing: tuple[str, ...], mentioned: frozenset[str]) -> Suspects:
        compared = [by_id[cell] for cell in (*failing, *passing)]
        return find_suspects(
            failing, passing, make_comparable(traits, compared) if passing else traits, named, mentioned
        )

    grouped: dict[object, Cause] = {}
    findings: dict[object, dict[object, tuple[Finding, list[str]]]] = defaultdict(dict)
    for failure in (*_find_cell_failures(results), *_find_test_failures(results, diagnostician)):
        mentioned = find_mentioned_packages(failure.example.message, named)
        found = None if failure.passing is None else suspects(failure.cells, failure.passing, mentioned)
        finding = Finding(
            (), failure.cells, len(failure.passing or ()), found, failure.example, failure.otherwise, failure.status
        )
        first = by_id[failure.cells[0]]
        finding = replace(finding, baselines=list_baselines(first, failure.test), gated=bool(first.gates))
        grouped.setdefault(failure.key, Cause(first_line(failure.example.message), failure.diagnosis, ()))
        alike = (failure.cells, finding.passing, found, failure.otherwise, failure.test is None)
        findings[failure.key].setdefault(alike, (finding, []))[1].extend(filter(None, [failure.test]))
    causes = [
        replace(cause, findings=tuple(replace(one, tests=tuple(tests)) for one, tests in findings[key].values()))
        for key, cause in grouped.items()
    ]
    return sorted(causes, key=_rank_cause, reverse=True)


def _rank_cause(cause: Cause) -> tuple[bool, int]:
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


def _find_test_failures(results: Sequence[CellResult], diagnostician: Diagnostician) -> Iterator[_Failure]:
    grouper = FailureGrouper()
    failed: dict[str, dict[object, list[tuple[str, Case]]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        for case in result.checks:
            # A test that was cut short with its cell is that cell's failure.
            if case.outcome.failing and (result.explained_by_cases or not case.unfinished):
                failed[case.id][grouper.get_key(case, diagnostician.diagnose_case(case))].append((result.id, case))
    passed = _find_passing_cells(results, failed.keys())
    for test, ways in failed.items():
        total = sum(map(len, ways.values()))
        for key, found in ways.items():
            cells, example = tuple(cell for cell, _ in found), found[0][1]
            yield _Failure(
                key, test, cells, tuple(passed[test]), example, diagnostician.diagnose_case(example), total - len(cells)
            )


def _find_passing_cells(results: Sequence[CellResult], tests: Iterable[str]) -> dict[str, list[str]]:
    """The cells in which each passed. A file that some cells could not collect passes where a test of it ran."""
    passed: dict[str, list[str]] = {test: [] for test in tests}
    files = {test for test in passed if "::" not in test}
    for result in results if passed else ():
        good = {case.id for case in result.checks if case.outcome is Outcome.PASSED}
        if files:
            ran = {case.id.partition("::")[0] for case in result.cases if case.outcome is not Outcome.SKIPPED}
            good |= (files & ran) - {case.id for case in result.cases if case.outcome.failing}
        for test in good & passed.keys():
            passed[test].append(result.id)
    return passed


def _find_cell_failures(results: Sequence[CellResult]) -> Iterator[_Failure]:
    ways: dict[object, list[CellResult]] = defaultdict(list)
    for result in results:
        if not (result.status.passing or result.explained_by_cases):
            gist = result.diagnosis.cause if result.diagnosis else result.reason.message
            ways[result.status, result.reason.code, normalize_message(gist)].append(result)
    for key, alike in ways.items():
        first = alike[0]
        # Those that got past the point at which these stopped.
        built = first.status is Status.BUILD_FAILED
        past = [r.id for r in results if r.status.passing or r.explained_by_cases or (built and r.cases)]
        # Neither a host that could not run a cell nor a lost report says anything of its versions.
        passing = (
            None
            if first.status is Status.NOT_RUN or first.reason.code in (ReasonCode.NO_REPORT, ReasonCode.BAD_REPORT)
            else tuple(past)
        )
        otherwise = sum(r.status is first.status and not r.explained_by_cases for r in results) - len(alike)
        stacks = [case.text for case in first.cases if case.unfinished]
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
