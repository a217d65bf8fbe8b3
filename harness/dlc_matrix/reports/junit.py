"""Renders JUnit XML that conforms to junit-10.xsd. It is written as text, because ElementTree is much slower."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from dlc_matrix.reports.omissions import ONLY_FAILED_NOTE, Omission
from dlc_matrix.results.model import HARNESS_NAME, ONLY_FAILED_CASE, Case, CellResult, Outcome, Status
from dlc_matrix.util.text import first_line, make_printable

# No cell has this name, because an id has no spaces.
OMISSIONS_SUITE = "left out"
_ELEMENTS = {Outcome.FAILED: "failure", Outcome.ERROR: "error", Outcome.SKIPPED: "skipped"}
_TEXT_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_ATTRIBUTE_ENTITIES = {**_TEXT_ENTITIES, '"': "&quot;", "\r": "&#13;", "\n": "&#10;", "\t": "&#09;"}
_NEEDS_ESCAPING = re.compile('[^ -~]|[&<>"]')
# `<` is escaped in all text, so this occurs only at the start of a case.
_CASE_START = b'<testcase classname="'
_BATCH_SIZE = 1000


class _Suite(NamedTuple):
    content: bytes
    counts: tuple[int, int, int]  # the tests, failures and errors


class JunitRenderer:
    """Remembers each cell's latest suite, because the run's report repeats it, and is written many times."""

    def __init__(self) -> None:
        self._suites: dict[str, tuple[CellResult, _Suite]] = {}

    def render_cell(self, result: CellResult) -> bytes:
        return _render_document([self._get_suite(result)])

    def render_run(self, results: Sequence[CellResult], omissions: Sequence[Omission] = ()) -> bytes:
        suites = [_add_prefix(self._get_suite(result), result.id) for result in results]
        if omissions:
            suites.append(_render_suite(OMISSIONS_SUITE, list(map(_make_omission_case, omissions)), "0", {}))
        return _render_document(suites)

    def _get_suite(self, result: CellResult) -> _Suite:
        known = self._suites.get(result.id)
        if not (known and known[0] is result):
            cases = (*result.checks, *_list_harness_cases(result))
            suite = _render_suite(result.id, cases, f"{result.seconds:.3f}", _collect_properties(result))
            known = self._suites[result.id] = result, suite
        return known[1]


def _render_document(suites: Sequence[_Suite]) -> bytes:
    totals = _format_counts(*(sum(suite.counts[column] for suite in suites) for column in range(3)))
    head = f"<?xml version='1.0' encoding='utf-8'?>\n<testsuites name=\"{HARNESS_NAME}\" {totals}>\n"
    return b"".join([head.encode(), *(suite.content for suite in suites), b"</testsuites>\n"])


def _render_suite(name: str, cases: Sequence[Case], time: str, properties: dict[str, str]) -> _Suite:
    passed = Outcome.PASSED
    others = Counter([case.outcome for case in cases if case.outcome is not passed])
    counts = len(cases), others[Outcome.FAILED], others[Outcome.ERROR]
    totals = f'{_format_counts(*counts)} skipped="{others[Outcome.SKIPPED]}"'
    lines = [f'  <testsuite name="{_escape(name)}" {totals} time="{time}">']
    if properties:
        lines.append("    <properties>")
        lines += (f'      <property name="{_escape(k)}" value="{_escape(v)}" />' for k, v in properties.items())
        lines.append("    </properties>")
    # Encoding a batch at a time keeps a large suite from being in memory three times.
    batches = (cases[start : start + _BATCH_SIZE] for start in range(0, len(cases), _BATCH_SIZE))
    return _Suite(b"".join(["\n".join(lines).encode(), *map(_render_cases, batches), b"\n  </testsuite>\n"]), counts)


def _render_cases(cases: Sequence[Case]) -> bytes:
    passed = Outcome.PASSED
    parts = [""] * (3 * len(cases))
    parts[0::3] = map(_format_start, [case.id for case in cases])
    parts[1::3] = map(_format_time, [case.seconds for case in cases])
    parts[2::3] = [
        _format_children(case) if case.outcome is not passed or case.flaky or case.output else " />" for case in cases
    ]
    return "".join(parts).encode()


def _add_prefix(suite: _Suite, cell_id: str) -> _Suite:
    """JUnit readers merge cases with the same class and name across suites, so each class starts with its cell's id."""
    start = _CASE_START + _escape(cell_id).encode()
    content = suite.content.replace(_CASE_START, start + b".").replace(start + b'."', start.rstrip(b".") + b'"')
    return _Suite(content, suite.counts)


def _make_omission_case(omission: Omission) -> Case:
    """An omission is a skipped test, because viewers show those and hide properties. Its text lists the cells."""
    test = f"{HARNESS_NAME}::left-out[{omission.kind}]"
    return Case(test, Outcome.SKIPPED, message=omission.message, text="\n".join(omission.cells))


def _format_counts(tests: int, failures: int, errors: int) -> str:
    return f'tests="{tests}" failures="{failures}" errors="{errors}"'


def _collect_properties(result: CellResult) -> dict[str, str]:
    own = {
        "status": result.status,
        "reason": result.reason.code,
        "imported": " ".join(result.imported),
        "runtime": result.runtime,
        "ignored-bounds": "; ".join(result.ignored_bounds),
        "notes": "\n".join(result.notes),
        "image": result.image,
        "digest": result.digest,
        "gpus": ", ".join(result.gpus),
        "skipped-for-gpus": str(result.skipped_for_gpus or ""),
        "reused": "true" if result.reused else None,
        "diagnosis": result.diagnosis.kind if result.diagnosis else None,
    }
    return {**result.key_versions, **{f"{HARNESS_NAME}.{name}": value for name, value in own.items() if value}}


def _list_harness_cases(result: CellResult) -> list[Case]:
    """Return extra cases for the deviations, and for a cell failure that no test shows."""
    cases = [Case(f"{HARNESS_NAME}::deviation[{d.kind}]", Outcome.SKIPPED, message=str(d)) for d in result.deviations]
    if result.only_failed:
        cases.append(Case(ONLY_FAILED_CASE, Outcome.SKIPPED, message=ONLY_FAILED_NOTE))
    if not result.status.passing and not result.explained_by_cases:
        outcome = Outcome.SKIPPED if result.allowed and result.status is Status.NOT_RUN else Outcome.ERROR
        message = f"{result.status}: {first_line(result.reason.message)}"
        cases.append(Case(f"{HARNESS_NAME}::cell", outcome, message=message, text=result.reason.message))
    return cases


@lru_cache(maxsize=2**14)  # every cell has much the same tests
def _format_start(test_id: str) -> str:
    classname, name = split_test_id(test_id)
    return f'\n    <testcase classname="{_escape(classname).rstrip(".")}" name="{_escape(name)}" '


@lru_cache(maxsize=2**14)
def _format_time(seconds: float) -> str:
    return f'time="{seconds:.3f}"'


def _format_children(case: Case) -> str:
    children = ""
    if case.outcome in _ELEMENTS:
        children = _format_child(_ELEMENTS[case.outcome], f' message="{_escape(case.message)}"', case.text)
    elif case.flaky:
        children = _format_child("flakyFailure", f' message="{_escape(case.flaky)}" type="retry"', case.text)
    if case.output:
        children += _format_child("system-out", "", case.output)
    return f">{children}\n    </testcase>"


def _format_child(tag: str, attributes: str, text: str) -> str:
    end = f">{_escape(text, _TEXT_ENTITIES)}</{tag}>" if text else " />"
    return f"\n      <{tag}{attributes}{end}"


def _escape(text: str, entities: dict[str, str] = _ATTRIBUTE_ENTITIES) -> str:
    if _NEEDS_ESCAPING.search(text):
        text = make_printable(text)
        for character, entity in entities.items():
            text = text.replace(character, entity)
    return text


def split_test_id(test_id: str) -> tuple[str, str]:
    """Return the class name and test name that pytest's own JUnit report would use."""
    address, bracket, parameters = test_id.partition("[")
    path, *inner = address.split("::")
    *classes, name = [path.removesuffix(".py").replace("/", "."), *inner]
    return ".".join(classes), name + bracket + parameters or "collection"
