"""JUnit XML, as junit-10.xsd has it."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from dlc_matrix.reports.wording import printable
from dlc_matrix.results.model import OWN, Case, CellResult, Outcome, Status
from dlc_matrix.util.text import first_line

_ELEMENTS = {Outcome.FAILED: "failure", Outcome.ERROR: "error", Outcome.SKIPPED: "skipped"}


def render_cell(result: CellResult) -> bytes:
    return _document([_suite(result, prefix="")])


def render_run(results: Sequence[CellResult]) -> bytes:
    # Readers merge cases by class and name, whatever suite they are in.
    return _document([_suite(result, prefix=f"{result.id}.") for result in results])


def _document(suites: list[Element]) -> bytes:
    totals = {key: str(sum(int(suite.attrib[key]) for suite in suites)) for key in ("tests", "failures", "errors")}
    root = Element("testsuites", {"name": OWN, **totals})
    root.extend(suites)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _suite(result: CellResult, *, prefix: str) -> Element:
    cases = [*result.checks, *_own_cases(result)]
    outcomes = [case.outcome for case in cases]
    suite = Element(
        "testsuite",
        name=result.id,
        tests=str(len(cases)),
        failures=str(outcomes.count(Outcome.FAILED)),
        errors=str(outcomes.count(Outcome.ERROR)),
        skipped=str(outcomes.count(Outcome.SKIPPED)),
        time=f"{result.seconds:.3f}",
    )
    properties = SubElement(suite, "properties")
    for name, value in _properties(result).items():
        SubElement(properties, "property", name=printable(name), value=printable(value))
    suite.extend([_case(case, prefix) for case in cases])
    return suite


def _properties(result: CellResult) -> dict[str, str]:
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
        "reused": "true" * result.reused,
        "diagnosis": result.diagnosis.kind if result.diagnosis else None,
    }
    return {**result.key_versions, **{f"{OWN}.{name}": value for name, value in own.items() if value}}


def _own_cases(result: CellResult) -> list[Case]:
    """What the tests alone would not show."""
    cases = [Case(f"{OWN}::deviation[{d.kind}]", Outcome.SKIPPED, message=str(d)) for d in result.deviations]
    if not result.status.green and not result.told_by_cases:
        outcome = Outcome.SKIPPED if result.allowed and result.status is Status.NOT_RUN else Outcome.ERROR
        message = f"{result.status}: {first_line(result.reason.message)}"
        cases.append(Case(f"{OWN}::cell", outcome, message=message, text=result.reason.message))
    return cases


def _case(case: Case, prefix: str) -> Element:
    classname, name = names_of(case.id)
    classname = printable(prefix + classname).rstrip(".")
    element = Element("testcase", classname=classname, name=printable(name), time=f"{case.seconds:.3f}")
    if case.outcome in _ELEMENTS:
        SubElement(element, _ELEMENTS[case.outcome], message=printable(case.message)).text = printable(case.text)
    elif case.flaky:
        SubElement(element, "flakyFailure", message=printable(case.flaky), type="retry").text = printable(case.text)
    if case.output:
        SubElement(element, "system-out").text = printable(case.output)
    return element


def names_of(test_id: str) -> tuple[str, str]:
    """The class and name that pytest's own report gives this test."""
    address, bracket, parameters = test_id.partition("[")
    path, *inner = address.split("::")
    *classes, name = [path.removesuffix(".py").replace("/", "."), *inner]
    return ".".join(classes), name + bracket + parameters or "collection"
