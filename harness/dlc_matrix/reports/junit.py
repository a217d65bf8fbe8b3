"""Renders JUnit XML that conforms to junit-10.xsd."""

from collections.abc import Sequence
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from dlc_matrix.reports.omissions import ONLY_FAILED_NOTE, Omission
from dlc_matrix.reports.text import make_printable
from dlc_matrix.results.model import HARNESS_NAME, ONLY_FAILED_CASE, Case, CellResult, Outcome, Status
from dlc_matrix.util.text import first_line

# No cell has this name, because an id has no spaces.
OMISSIONS_SUITE = "left out"
_ELEMENTS = {Outcome.FAILED: "failure", Outcome.ERROR: "error", Outcome.SKIPPED: "skipped"}


def render_cell(result: CellResult) -> bytes:
    return _render_document([_build_suite(result, prefix="")])


def render_run(results: Sequence[CellResult], omissions: Sequence[Omission] = ()) -> bytes:
    # JUnit readers merge cases with the same class and name across suites, so each class starts with its cell's id.
    suites = [_build_suite(result, prefix=f"{result.id}.") for result in results]
    return _render_document([*suites, _build_omissions_suite(omissions)] if omissions else suites)


def _build_omissions_suite(omissions: Sequence[Omission]) -> Element:
    """Each omission is a skipped test, because viewers show those and hide properties. Its text lists the cells."""
    count = str(len(omissions))
    suite = Element("testsuite", name=OMISSIONS_SUITE, tests=count, failures="0", errors="0", skipped=count, time="0")
    for omission in omissions:
        test = f"{HARNESS_NAME}::left-out[{omission.kind}]"
        case = Case(test, Outcome.SKIPPED, message=omission.message, text="\n".join(omission.cells))
        suite.append(_build_case(case, prefix=""))
    return suite


def _render_document(suites: list[Element]) -> bytes:
    totals = {key: str(sum(int(suite.attrib[key]) for suite in suites)) for key in ("tests", "failures", "errors")}
    root = Element("testsuites", {"name": HARNESS_NAME, **totals})
    root.extend(suites)
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _build_suite(result: CellResult, *, prefix: str) -> Element:
    cases = [*result.checks, *_list_harness_cases(result)]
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
    for name, value in _collect_properties(result).items():
        SubElement(properties, "property", name=make_printable(name), value=make_printable(value))
    suite.extend([_build_case(case, prefix) for case in cases])
    return suite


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


def _build_case(case: Case, prefix: str) -> Element:
    classname, name = split_test_id(case.id)
    classname = make_printable(prefix + classname).rstrip(".")
    element = Element("testcase", classname=classname, name=make_printable(name), time=f"{case.seconds:.3f}")
    if case.outcome in _ELEMENTS:
        SubElement(element, _ELEMENTS[case.outcome], message=make_printable(case.message)).text = make_printable(
            case.text
        )
    elif case.flaky:
        SubElement(element, "flakyFailure", message=make_printable(case.flaky), type="retry").text = make_printable(
            case.text
        )
    if case.output:
        SubElement(element, "system-out").text = make_printable(case.output)
    return element


def split_test_id(test_id: str) -> tuple[str, str]:
    """Return the class name and test name that pytest's own JUnit report would use."""
    address, bracket, parameters = test_id.partition("[")
    path, *inner = address.split("::")
    *classes, name = [path.removesuffix(".py").replace("/", "."), *inner]
    return ".".join(classes), name + bracket + parameters or "collection"
