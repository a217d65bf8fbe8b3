"""Reads another tool's JUnit report. A cell's commands and the `report` command both use these rules."""

import math
import re
from collections import Counter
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


class JunitCase(NamedTuple):
    classname: str
    name: str
    outcome: str
    seconds: float
    message: str = ""
    text: str = ""
    output: str = ""
    flaky: str = ""  # the first failure's message, if the test passed on a retry
    properties: Sequence[Tuple[str, str]] = ()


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


def read_cases(root: Element) -> List[JunitCase]:
    cases = []
    unnamed = []
    for element in root.iter("testcase"):
        get = element.attrib.get
        name = get("name")
        if name and not len(element) and get("status") is None:  # most cases are like this
            cases.append(JunitCase(get("classname", ""), name, PASSED, _parse_number(get("time"))))
        else:
            if not name:
                unnamed.append((len(cases), element))
            cases.append(_read_case(element))
    # pytest writes a case with no name for the test that was running when it was interrupted.
    if len(unnamed) < len(cases) or any(suite.get("name") == "pytest" for suite in root.iter("testsuite")):
        for position, element in unnamed:
            if cases[position].outcome == PASSED and not element.get("classname"):
                cases[position] = cases[position]._replace(outcome=ERROR, message=INTERRUPTED)
    # A suite can fail as a whole, for example in its setup.
    for suite in (*root.iter("testsuite"), *root.iter("testsuites")):
        if suite.find("error") is not None or suite.find("failure") is not None:
            cases.append(_read_case(suite)._replace(seconds=0))
    _check_totals(root, cases)
    return _number_duplicates(cases)


def _read_case(element: Element) -> JunitCase:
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
    return JunitCase(
        element.get("classname", ""),
        element.get("name") or "unnamed",
        outcome,
        _parse_number(element.get("time")),
        _strip_colours(message)[:_MAX_MESSAGE_LENGTH],
        text,
        _strip_colours("\n".join(printed)).strip()[-_MAX_TEXT_LENGTH:] if outcome in (FAILED, ERROR) else "",
        _strip_colours(earlier[0].get("message") or "failed") if earlier else "",
        [(found.get("name", ""), found.get("value", "")) for found in element.iter("property")],
    )


def _strip_colours(text: str) -> str:
    return re.sub(_COLOURS, "", text) if "[" in text else text


def _number_duplicates(cases: List[JunitCase]) -> List[JunitCase]:
    """Number the cases that share a name, so that a later pass cannot replace an earlier failure."""
    if len({case[:2] for case in cases}) == len(cases):
        return cases
    seen: Dict[object, int] = Counter()
    numbered = []
    for case in cases:
        key = (case.classname, case.name)
        seen[key] += 1
        numbered.append(case if seen[key] == 1 else case._replace(name="{} (#{})".format(case.name, seen[key])))
    return numbered


def _check_totals(root: Element, cases: List[JunitCase]) -> None:
    """Check the declared totals against the cases. Tools count differently, so only hidden failures are errors."""
    suites = [root, *root.iter("testsuite")]
    tests = int(max(_parse_number(suite.get("tests")) for suite in suites))
    failures = int(max(_parse_number(suite.get("failures")) + _parse_number(suite.get("errors")) for suite in suites))
    if tests and not cases:
        raise BadReport("declares {} test{} but contains none".format(tests, "" if tests == 1 else "s"))
    if failures and not any(case.outcome in (FAILED, ERROR) or case.flaky for case in cases):
        raise BadReport("declares {} failure{} but contains none".format(failures, "" if failures == 1 else "s"))


def _parse_number(text: Optional[str]) -> float:
    if not text:
        return 0.0
    try:
        number = float(text.replace(",", "" if "." in text else ".") if "," in text else text)
    except ValueError:
        return 0.0
    return number if 0 < number < math.inf else 0.0
