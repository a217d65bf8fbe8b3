"""Renders JUnit XML that conforms to junit-10.xsd. It is written as text, which is ten times as fast as ElementTree."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

from dlc_matrix.reports.omissions import ONLY_FAILED_NOTE, Omission
from dlc_matrix.results.model import HARNESS_NAME, ONLY_FAILED_CASE, Case, CellResult, Outcome, Status
from dlc_matrix.util.text import first_line, make_printable

# No cell has this name, because an id has no spaces.
OMISSIONS_SUITE = "left out"
_ELEMENTS = {Outcome.FAILED: "failure", Outcome.ERROR: "error", Outcome.SKIPPED: "skipped"}
_TEXT_ENTITIES = {"&": "&amp;", "<": "&lt;", ">": "&gt;"}
_ATTRIBUTE_ENTITIES = {**_TEXT_ENTITIES, '"': "&quot;", "\r": "&#13;", "\n": "&#10;", "\t": "&#09;"}
_NEEDS_ESCAPING = re.compile('[^ -~]|[&<>"]')


class _Document:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._totals: Counter[Outcome] = Counter()

    def add_cell(self, result: CellResult, prefix: str) -> None:
        cases = (*result.checks, *_list_harness_cases(result))
        self.add_suite(result.id, cases, f"{result.seconds:.3f}", _collect_properties(result), prefix)

    def add_suite(
        self, suite: str, cases: Sequence[Case], time: str, properties: dict[str, str], prefix: str = ""
    ) -> None:
        lines, outcomes = self._lines, Counter([case.outcome for case in cases])
        self._totals += outcomes
        counts = f'{_format_counts(outcomes)} skipped="{outcomes[Outcome.SKIPPED]}"'
        lines.append(f'  <testsuite name="{_escape(suite)}" {counts} time="{time}">')
        if properties:
            lines.append("    <properties>")
            lines += (f'      <property name="{_escape(k)}" value="{_escape(v)}" />' for k, v in properties.items())
            lines.append("    </properties>")
        prefix = _escape(prefix)
        only_prefix = prefix.rstrip(".")
        for case in cases:
            names = _format_names(case.id)
            classname = only_prefix if names[0] == '"' else prefix
            end = _format_children(case) if case.outcome in _ELEMENTS or case.flaky or case.output else " />"
            lines.append(f'    <testcase classname="{classname}{names} time="{case.seconds:.3f}"{end}')
        lines.append("  </testsuite>")

    def render(self) -> bytes:
        root = f'<testsuites name="{HARNESS_NAME}" {_format_counts(self._totals)}>'
        return "\n".join(["<?xml version='1.0' encoding='utf-8'?>", root, *self._lines, "</testsuites>\n"]).encode()


def render_cell(result: CellResult) -> bytes:
    document = _Document()
    document.add_cell(result, prefix="")
    return document.render()


def render_run(results: Sequence[CellResult], omissions: Sequence[Omission] = ()) -> bytes:
    document = _Document()
    for result in results:
        # JUnit readers merge cases with the same class and name across suites, so each class starts with its cell's id.
        document.add_cell(result, prefix=f"{result.id}.")
    if omissions:
        document.add_suite(OMISSIONS_SUITE, list(map(_make_omission_case, omissions)), "0", {})
    return document.render()


def _make_omission_case(omission: Omission) -> Case:
    """An omission is a skipped test, because viewers show those and hide properties. Its text lists the cells."""
    test = f"{HARNESS_NAME}::left-out[{omission.kind}]"
    return Case(test, Outcome.SKIPPED, message=omission.message, text="\n".join(omission.cells))


def _format_counts(outcomes: Counter[Outcome]) -> str:
    return f'tests="{outcomes.total()}" failures="{outcomes[Outcome.FAILED]}" errors="{outcomes[Outcome.ERROR]}"'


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


@lru_cache(maxsize=2**17)  # every cell has much the same tests
def _format_names(test_id: str) -> str:
    """Return a case's attributes from the value of `classname` to the end of `name`."""
    classname, name = split_test_id(test_id)
    return f'{_escape(classname).rstrip(".")}" name="{_escape(name)}"'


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
