"""Reads another tool's JUnit report as a cell's result."""

import contextlib
import itertools
import re
import sys
from pathlib import Path

from dlc_matrix.incell.junit import INTERRUPTED, JunitCases, parse_report, read_cases
from dlc_matrix.matrix.axes import parse_axis_value
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.model import (
    HARNESS_NAME,
    ONLY_FAILED_CASE,
    Case,
    CellResult,
    Outcome,
    Reason,
    Status,
    infer_case_kind,
)
from dlc_matrix.results.verdict import Verdict, judge_failures, judge_pass

_SHORT_NAMES = {"py": "python", "cu": "cuda", "pytorch": "torch"}


def read_external_report(cell_id: str, path: Path) -> CellResult:
    root = parse_report(str(path))
    found = read_cases(root)
    cases = _convert_cases(found)
    # The file may be one that dlc-matrix wrote, copied without its result.json. Its deviations still count.
    own = [case for case in cases if HARNESS_NAME in case.id]
    deviation_cases = [case for case in own if case.id.startswith(f"{HARNESS_NAME}::deviation[")]
    deviations = tuple(_parse_deviation(case.message) for case in deviation_cases)
    cases = [case for case in cases if case not in deviation_cases] if deviation_cases else cases
    properties = {
        element.get("name", ""): element.get("value", "")
        for suite in root.iter("testsuite")
        if suite is not root
        for group in suite.findall("properties")
        for element in group.findall("property")
    }
    versions = {name: value for name, value in properties.items() if re.fullmatch(r"\d+\.\d[\w.+]*", value)}
    axes = _parse_axes(cell_id)
    return CellResult(
        cell_id,
        axes,
        *_decide_status(cases, deviated=bool(deviations)),
        deviations,
        tuple(cases),
        {**axes, **(versions if f"{HARNESS_NAME}.status" in properties else {})},
        seconds=sum(found.seconds),
        only_failed=any(case.id == ONLY_FAILED_CASE for case in own),
    )


def _decide_status(cases: list[Case], *, deviated: bool) -> Verdict:
    passing = Outcome.PASSED
    others = [case for case in cases if case.outcome is not passing]
    if any(case.message == INTERRUPTED for case in others):
        return Status.CRASHED, Reason(
            ReasonCode.LEFT_EARLY, "the run was interrupted: its report has a test with no result"
        )
    if failed := sum(case.outcome.failing for case in others):
        return judge_failures(failed)
    if passed := len(cases) - len(others):
        return judge_pass(passed, deviated=deviated)
    return Status.FAILED, Reason(
        ReasonCode.NO_TEST_PASSED, "every test was skipped" if cases else "its report has no test"
    )


def _convert_cases(found: JunitCases) -> list[Case]:
    pairs = zip(found.classnames, found.names, strict=True)
    tests = [sys.intern(f"{classname}::{name}" if classname else name) for classname, name in pairs]
    cases = list(map(Case, tests, itertools.repeat(Outcome.PASSED), found.seconds))
    for index, (word, message, text, output, flaky, _) in found.results.items():
        outcome = Outcome(word)
        kind = infer_case_kind(outcome, message)
        cases[index] = Case(tests[index], outcome, found.seconds[index], message, text, output, (), flaky, kind)
    return cases


def _parse_deviation(message: str) -> Deviation:
    found = re.fullmatch(r"(.*?): wanted (.*?), got (.*)", message, re.S)
    return Deviation(*found.groups()) if found else Deviation("report", "what the matrix asks for", message)


def _parse_axes(name: str) -> dict[str, str]:
    """Return the versions in a name such as py310-torch2.1-cu118."""
    axes = {}
    for word, version in re.findall(r"(?<![^-_ ])([a-z]+)[-_=]?(\d+(?:\.\d+)*)(?![^-_ ])", name.lower()):
        axis = _SHORT_NAMES.get(word, word)
        with contextlib.suppress(InvalidValueError):
            axes[axis] = parse_axis_value(axis, version) if axis in ("python", "cuda") else version
    return axes
