"""Builds results without running anything, for the tests of analysis and reports."""

from pathlib import Path

from dlc_matrix.analysis.rules import load_rules
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.results.model import Case, CellResult, Outcome, Reason, RunMetadata, Status
from dlc_matrix.workflows.explain import Baseline, Explainer


def passed(test="t.py::test_ok", **metrics):
    return Case(test, Outcome.PASSED, metrics=tuple(metrics.items()))


def failed(test="t.py::test_it", message="assert 1 == 2", text=""):
    return Case(test, Outcome.FAILED, message=message, text=text)


def skipped(test):
    return Case(test, Outcome.SKIPPED, message="not here")


def cell(axes, *cases, installed=(), **rest):
    """Return the result of a cell that ran with the versions in `axes`. Its status follows from `cases`."""
    red = any(case.outcome.failing for case in cases)
    fields = {
        "id": "-".join(name + value for name, value in axes.items()) or "cell",
        "status": Status.FAILED if red else Status.PASSED,
        "reason": Reason("tests-failed" if red else "passed", "as its tests say"),
        "versions": {**{name: value for name, value in axes.items() if value != "none"}, **dict(installed)},
    }
    return CellResult(**{**fields, **rest}, axes=axes, cases=cases)


def explained(*results, earlier=None, **origin):
    explainer = Explainer(ReportDirectory(Path("no-reports")), load_rules, earlier and Baseline("before", earlier))
    cells = {result.id: result for result in results}
    judged = [explainer.judged(result, cells) for result in results]
    return explainer.explain(judged, RunMetadata(**{"planned": tuple(cells), **origin}), cancelled=False)


def write_run(path, *results, **origin):
    folder, explanation = ReportDirectory(path), explained(*results, **origin)
    folder.begin(results)
    for result in explanation.results:
        folder.write_cell(result)
        folder.log(result.id).write_text(f"{result.status} in {path.name}\n")
    folder.write_run(explanation)
    return path
