"""Reads another tool's JUnit report. A cell's commands and the `report` command both use these rules."""

import math
import re
from collections import Counter
from functools import lru_cache
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

PASSED, FAILED, ERROR, SKIPPED = "passed", "failed", "error", "skipped"
INTERRUPTED = "did not finish: the run was interrupted"

# The worst comes first, because a case with several results gets the first.
_RESULTS = (("error", ERROR), ("failure", FAILED), ("skipped", SKIPPED))
_STATUSES = {
    **dict.fromkeys(["disabled", "skipped", "skip", "notrun", "ignored", "pending", "untested", "undefined"], SKIPPED),
    **dict.fromkeys(["failed", "failure", "fail"], FAILED),
    **dict.fromkeys(["errored", "error", "aborted", "cancelled", "canceled", "interrupted", "timeout"], ERROR),
}
_MAX_MESSAGE_LENGTH, _MAX_TEXT_LENGTH = 2000, 32000
# An escape character may be written as itself, as a character reference, or as pytest's "#x1B".
_COLOURS = r"(?:\x1b|&#0*27;|&#x0*1[bB];|#x1B)\[[0-9;?]*[A-Za-z]"
_CONTROLS = rb"[\x00-\x08\x0b\x0c\x0e-\x1f]|&#0*(?:[0-8]|1[124-9]|2[0-9]|3[01]);|&#x0*(?i:[0-8bcef]|1[0-9a-f]);"


class BadReport(Exception):
    """The message completes a sentence that starts with the file's name."""


class JunitResult(NamedTuple):
    outcome: str = PASSED
    message: str = ""
    text: str = ""
    output: str = ""
    flaky: str = ""  # the first failure's message, if the test passed on a retry
    properties: Sequence[Tuple[str, str]] = ()


class JunitCases(NamedTuple):
    """A report's cases as columns, because an object for each case takes longer than parsing the file."""

    classnames: List[str]
    names: List[str]
    seconds: List[float]
    results: Dict[int, JunitResult]  # by position, and without the cases that simply passed


def parse_report(path: str) -> Element:
    try:
        with open(path, "rb") as file:
            root = _parse(file.read())
    except FileNotFoundError:
        raise BadReport("is missing") from None
    except (OSError, ElementTree.ParseError, ValueError, LookupError) as error:
        raise BadReport("cannot be read: {}".format(getattr(error, "strerror", error))) from None
    if any("}" in tag for tag in {element.tag for element in root.iter()}):
        for element in root.iter():
            element.tag = element.tag.rpartition("}")[2]  # without the namespace
    if root.tag not in ("testsuites", "testsuite"):
        raise BadReport("is not JUnit: its root is <{}>, not <testsuites> or <testsuite>".format(root.tag))
    return root


def _parse(content: bytes) -> Element:
    try:
        return ElementTree.fromstring(content)
    except ElementTree.ParseError:
        # XML forbids control characters, but many tools copy a test's output into the report as it is.
        return ElementTree.fromstring(re.sub(_CONTROLS, b"?", re.sub(_COLOURS.encode(), b"", content)))


def read_cases(root: Element) -> JunitCases:
    elements = list(root.iter("testcase"))
    seconds = [_parse_number(element.get("time")) for element in elements]
    # A suite can fail as a whole, for example in its setup. Its time is already that of its cases.
    suites = (*root.iter("testsuite"), *root.iter("testsuites"))
    elements += [suite for suite in suites if suite.find("error") is not None or suite.find("failure") is not None]
    seconds += [0.0] * (len(elements) - len(seconds))
    classnames = [element.get("classname", "") for element in elements]
    names = [element.get("name", "") for element in elements]
    results = {n: _read_result(element) for n, element in enumerate(elements) if len(element) or element.get("status")}
    if not all(names):
        # pytest writes a case with no name for the test that was running when it was interrupted.
        named = any(element.get("name") for element in root.iter("testcase"))
        if named or any(suite.get("name") == "pytest" for suite in root.iter("testsuite")):
            for position in (n for n, name in enumerate(names) if not (name or classnames[n])):
                result = results.get(position, JunitResult())
                if result.outcome == PASSED:
                    results[position] = result._replace(outcome=ERROR, message=INTERRUPTED)
        names = [name or "unnamed" for name in names]
    cases = JunitCases(classnames, _number_duplicates(classnames, names), seconds, results)
    _check_totals(root, cases)
    return cases


def _read_result(element: Element) -> JunitResult:
    results = [(child, outcome) for tag, outcome in _RESULTS for child in element.findall(tag)]
    earlier = [child for child in element if child.tag in ("flakyFailure", "flakyError")]
    shown = [child for child, _ in results] or earlier
    text = _strip_colours("\n\n".join("".join(child.itertext()).strip() for child in shown))[-_MAX_TEXT_LENGTH:]
    status = element.get("status", "")
    outcome = _STATUSES.get(status and re.sub(r"[\s_-]", "", status.lower()), PASSED)
    message = "" if outcome == PASSED else 'its status is "{}"'.format(status)
    if results and (results[0][1] != SKIPPED or outcome not in (FAILED, ERROR)):
        worst, outcome = results[0]
        message = worst.get("message") or text.partition("\n")[0] or worst.get("type", "")
    printed = [child.text or "" for child in element if child.tag in ("system-out", "system-err")]
    return JunitResult(
        outcome,
        _strip_colours(message)[:_MAX_MESSAGE_LENGTH],
        text,
        _strip_colours("\n".join(printed)).strip()[-_MAX_TEXT_LENGTH:] if outcome in (FAILED, ERROR) else "",
        _strip_colours(earlier[0].get("message") or "failed") if earlier else "",
        [(found.get("name", ""), found.get("value", "")) for found in element.iter("property")],
    )


def _strip_colours(text: str) -> str:
    return re.sub(_COLOURS, "", text) if "[" in text else text


def _number_duplicates(classnames: List[str], names: List[str]) -> List[str]:
    """Number the cases that share a name, so that a later pass cannot replace an earlier failure."""
    if len(set(names)) == len(names) or len(set(zip(classnames, names))) == len(names):
        return names
    seen: Dict[object, int] = Counter()
    numbered = []
    for key in zip(classnames, names):
        seen[key] += 1
        numbered.append(key[1] if seen[key] == 1 else "{} (#{})".format(key[1], seen[key]))
    return numbered


def _check_totals(root: Element, cases: JunitCases) -> None:
    """Check the declared totals against the cases. Tools count differently, so only hidden failures are errors."""
    suites = [root, *root.iter("testsuite")]
    tests = int(max(_parse_number(suite.get("tests")) for suite in suites))
    failures = int(max(_parse_number(suite.get("failures")) + _parse_number(suite.get("errors")) for suite in suites))
    if tests and not cases.names:
        raise BadReport("declares {} test{} but contains none".format(tests, "" if tests == 1 else "s"))
    if failures and not any(result.outcome in (FAILED, ERROR) or result.flaky for result in cases.results.values()):
        raise BadReport("declares {} failure{} but contains none".format(failures, "" if failures == 1 else "s"))


@lru_cache(maxsize=2**14)  # most durations are the same few milliseconds
def _parse_number(text: Optional[str]) -> float:
    if not text:
        return 0.0
    try:
        number = float(text.replace(",", "" if "." in text else ".") if "," in text else text)
    except ValueError:
        return 0.0
    return number if 0 < number < math.inf else 0.0
