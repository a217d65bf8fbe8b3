import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reports.junit import JunitRenderer
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.reports.results_json import render_results
from dlc_matrix.results.model import Case, CellResult, Outcome, Reason, Status, exit_code
from support.junit import Report
from support.results import explained

PASS = Case("tests/test_a.py::Group::test_b[x::y.py]", Outcome.PASSED)


def result(status, *cases, name="cell", **rest):
    return CellResult(name, {"torch": "2.8"}, Status(status), Reason("code", "why"), cases=cases, **rest)


@pytest.mark.parametrize(
    ("results", "code"),
    [
        ([result("passed", PASS), result("partial", PASS)], 0),
        ([result("passed", PASS), result("not-run")], 3),
        ([result("not-run"), result("timed-out")], 1),
        ([result("passed", PASS), result("build-failed", allowed=True), result("not-run", allowed=True)], 0),
        ([result("failed", Case("t", Outcome.FAILED), allowed=True)], 0),
        ([result("build-failed", allowed=True)], 1),
        ([result("not-run", allowed=True)], 3),
    ],
)
def test_exit_codes(results, code):
    assert exit_code(results) == code
    assert exit_code(results, cancelled=True) == 130


@pytest.mark.parametrize("status", Status)
def test_the_junit_report_passes_only_if_the_cell_does(status):
    assert Report(JunitRenderer().render_cell(result(status, PASS))).red is not status.passing


def test_properties_prefer_the_imported_version():
    versions = {"torch": "2.8.0", "python": "3.12.1", "six": "1"}
    report = Report(
        JunitRenderer().render_cell(result("passed", PASS, versions=versions, imported={"torch": "2.8.0+cu128"}))
    )
    assert {k: v for k, v in report.properties.items() if "." not in k} == {"torch": "2.8.0+cu128", "python": "3.12.1"}


def test_one_test_in_two_cells_stays_two_tests():
    report = Report(JunitRenderer().render_run([result("passed", PASS, name="a"), result("passed", PASS, name="b")]))
    assert list(report.cases) == ["a.tests.test_a.Group::test_b[x::y.py]", "b.tests.test_a.Group::test_b[x::y.py]"]


def test_a_newer_result_replaces_the_remembered_suite():
    renderer = JunitRenderer()
    renderer.render_cell(result("passed", PASS))
    assert Report(renderer.render_run([result("failed", Case(PASS.id, Outcome.FAILED))])).red


def test_only_the_class_names_get_the_cell_id():
    markup = '<testcase classname="'
    cases = Case("", Outcome.ERROR, message=markup, text=markup), Case(f"a.py::b[{markup}]", Outcome.PASSED)
    first, second, _ = Report(JunitRenderer().render_run([result("failed", *cases)])).root.iter("testcase")
    assert (first.get("classname"), first[0].get("message"), first[0].text) == ("cell", markup, markup)
    assert (second.get("classname"), second.get("name")) == ("cell.a", f"b[{markup}]")


def test_a_deviation_shows_in_every_report():
    partial = result("partial", PASS, deviations=(Deviation("gpus", "1", "0"),))
    report = Report(JunitRenderer().render_cell(partial))
    assert report.outcomes["dlc-matrix::deviation[gpus]"] == "skipped"
    assert report.message("dlc-matrix::deviation[gpus]") == "gpus: wanted 1, got 0"
    assert "gpus: wanted 1, got 0" in render_summary(explained(partial))
    [stored] = json.loads(render_results(explained(partial)))["cells"]
    assert stored["deviations"] == [{"kind": "gpus", "wanted": "1", "got": "0"}]
    assert stored["tests"] == {"passed": 1, "failed": 0, "errors": 0, "skipped": 0}


texts = st.text(st.characters(exclude_categories=()), max_size=20) | st.just("\x1b[31m]]></failure>\0\ud800")


@given(st.lists(st.builds(Case, texts, st.sampled_from(Outcome), st.floats(0, 1e6), texts, texts, texts), max_size=4))
def test_any_text_gives_valid_junit_with_true_counts(cases):
    root = Report(JunitRenderer().render_cell(result("passed", *cases))).root
    for attribute, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error")):
        assert int(root.get(attribute)) == len(list(root.iter(tag)))
    assert int(root.get("tests")) == len(cases)


def test_markup_in_a_test_name_stays_text():
    summary = render_summary(explained(result("failed", Case("t[`<b>\n# x]", Outcome.FAILED, message="@all `x`"))))
    assert "### `` @all `x` ``\n" in summary
    assert "- **t\\[\\`\\<b\\> \\# x\\] fails in the only cell" in summary


def test_a_summary_is_never_too_long_for_github():
    cells = [result("not-run", name=f"cell-{n}-{'x' * 100}") for n in range(5000)]
    summary = render_summary(explained(*cells))
    assert 900_000 < len(summary.encode()) < 2**20
    assert summary.startswith("## 5000 cells: 5000 not-run (exit 3)")


def test_a_metric_that_is_not_a_number_survives_as_json():
    case = Case("t", Outcome.PASSED, metrics=(("loss", float("nan")), ("f1", 0.5)))
    [stored] = json.loads(render_results(explained(result("passed", case))))["cells"]
    assert stored["metrics"] == [
        {"test": "t", "name": "loss", "value": "nan"},
        {"test": "t", "name": "f1", "value": 0.5},
    ]
