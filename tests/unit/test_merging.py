"""The `report` command: merging runs, reading other tools' JUnit files, and comparing two runs."""

import csv
import json
import shutil
from dataclasses import replace

import pytest
from msgspec import structs

from dlc_matrix.cli.main import main
from dlc_matrix.incell.junit import BadReport
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reports.text import describe_changes
from dlc_matrix.results.junit_reader import read_external_report
from dlc_matrix.results.model import Case, CaseKind, Outcome, Reason, Status
from support.junit import SCHEMA
from support.project import CHECKOUT
from support.results import cell, explained, failed, passed, skipped, write_run

GREEN, RED = cell({"x": "1"}, passed("t.py::test_it")), cell({"x": "1"}, failed())
OTHER = cell({"x": "2"}, passed("t.py::test_it"))
PASSING = '<testsuite><testcase classname="t" name="test_it"/></testsuite>'


@pytest.fixture
def report(project, monkeypatch, capsys):
    monkeypatch.chdir(project.root)

    def run(*words, exits):
        assert main(["report", *map(str, words)]) == exits
        return "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize("order", [(RED, GREEN), (GREEN, RED)])
def test_a_passing_result_never_hides_a_failing_one(project, report, order):
    folders = [write_run(project.root / f"run{n}", result) for n, result in enumerate(order)]
    report(*folders, exits=1)
    assert project.verdicts == {"x1": ("failed", "tests-failed")}
    assert project.junit("x1").red
    assert project.log("x1").startswith("failed in")


def test_a_failure_in_a_cancelled_run_counts_and_a_test_that_it_cut_short_does_not(project, report):
    def cancelled(case):
        return replace(GREEN, status=Status.NOT_RUN, reason=Reason("cancelled", "cancelled"), cases=(case,))

    cut = Case("t.py::test_it", Outcome.ERROR, message="did not finish: cancelled", kind=CaseKind.UNFINISHED)
    later = write_run(project.root / "later", GREEN)
    report(write_run(project.root / "cut", cancelled(cut)), later, exits=0)
    report(write_run(project.root / "red", cancelled(failed())), later, exits=1)


def test_shards_make_one_run_and_a_missing_one_fails(project, report):
    for number, result in enumerate([RED, OTHER], 1):
        write_run(project.root / f"shards/{number}", result, planned=("x1", "x2"), shard=f"{number}/2")
    assert "test_it fails exactly when x is 1" in report("shards", exits=1)
    report("shards/2", exits=3)
    assert project.verdicts == {"x1": ("not-run", "missing"), "x2": ("passed", "passed")}
    assert project.junit("x1").red


def test_a_plan_names_the_cells_even_if_no_shard_left_anything(project, report):
    project.write("plan.json", json.dumps({"include": [{"cells": ["x1"]}]}))
    report("nothing", "--plan", "plan.json", exits=3)
    assert project.verdicts == {"x1": ("not-run", "missing")}
    project.write("plan.json", '{"include": []}')
    assert "nothing was tested" in report("nothing", "--plan", "plan.json", exits=2)
    project.write("plan.json", json.dumps({"include": [{"cells": ["../x"]}]}))
    assert "not a plan" in report("nothing", "--plan", "plan.json", exits=2)


@pytest.mark.parametrize("name", ["junit.xml", "result.json"])
@pytest.mark.parametrize("damage", [None, b"", b"<testsuites><test", b"<testsuite><error/></testsuite>"])
def test_a_missing_or_broken_file_is_an_error_in_that_cell(project, report, name, damage):
    file = write_run(project.root / "run", replace(GREEN, allow_failure=True), OTHER) / "cells/x1" / name
    file.unlink() if damage is None else file.write_bytes(damage)
    assert name in report("run", exits=1)
    assert project.verdicts == {
        "x1": ("crashed", "no-report" if damage is None else "bad-report"),
        "x2": ("passed", "passed"),
    }
    assert project.junit("x1").red


@pytest.mark.parametrize(
    ("one", "other", "words"),
    [
        ({"code": "a"}, {"code": "b"}, "different code"),
        ({"matrix": "a"}, {"matrix": "b"}, "different matrix files"),
        ({"lock": {"q": "a"}}, {"lock": {"q": "b", "r": "c"}}, "different locks"),
    ],
)
def test_shards_of_different_inputs_are_refused(project, report, one, other, words):
    folders = write_run(project.root / "a", GREEN, **one), write_run(project.root / "b", OTHER, **other)
    assert words in report(*folders, exits=2)
    assert not (project.root / "reports").exists()


def test_runs_merge_if_the_lock_only_gained_entries(project, report):
    write_run(project.root / "a", GREEN, lock={"q": "a"})
    write_run(project.root / "b", OTHER, lock={"q": "a", "r": "b"})
    report("a", "b", exits=0)


def test_a_run_can_be_reported_in_place_and_loses_nothing(project, report):
    write_run(project.root / "reports", GREEN)
    artifact = project.write("reports/cells/x1/artifacts/model.txt", "kept")
    report("reports", write_run(project.root / "more", OTHER), exits=0)
    assert (artifact.read_text(), project.log("x1"), project.log("x2")) == (
        "kept",
        "passed in reports\n",
        "passed in more\n",
    )


@pytest.mark.parametrize("out", ["x", "x/merged", "x/1"])
def test_no_shard_is_lost_or_skipped_wherever_the_output_goes(project, report, out):
    for number, result in enumerate([OTHER, GREEN], 1):
        write_run(project.root / f"x/{number}", result, planned=("x1", "x2"))
    assert "2 cells: 2 passed" in report("x", "--out", out, exits=0)
    write_run(project.root / "x/2", RED, planned=("x1", "x2"))
    assert "2 cells: 1 passed, 1 failed" in report("x", "--out", out, exits=1)


def test_every_junit_file_of_an_external_cell_counts(project, report):
    project.write("ci/a/junit.xml", PASSING)
    project.write("ci/a/junit-2.xml", PASSING.replace("/>", "><failure/></testcase>"))
    report("ci", exits=1)
    assert "would be written over" in report("ci", "--out", "ci/a", exits=2)


def test_the_reports_of_the_first_release_can_be_merged_and_compared_with(project, report):
    first = json.loads((CHECKOUT / "tests/unit/formats/1/result.json").read_text())
    shutil.copy(
        CHECKOUT / "tests/unit/formats/1/result.json", project.write(f"old/cells/{first['id']}/result.json", "")
    )
    project.write(f"old/cells/{first['id']}/junit.xml", PASSING)
    project.write("old/results.json", json.dumps({"format": 1, "dlc_matrix": "0.1.0", "cells": [{"id": first["id"]}]}))
    assert "0 of 1 cell changed" in report("old", "--baseline", "old", exits=0)
    assert project.results[first["id"]]["status"] == first["status"]


def test_external_reports_are_explained_by_the_versions_in_their_directory_names(project, report):
    failing = PASSING.replace("/>", '><failure message="no"/></testcase>')
    for name, text in {"py39-torch2.1": PASSING, "py310-torch2.1": PASSING, "py310-torch2.2": failing}.items():
        project.write(f"ci/{name}/junit.xml", text)
    assert "test_it fails exactly when torch is 2.2" in report("ci", exits=1)
    assert project.results["py39-torch2.1"]["axes"] == {"python": "3.9", "torch": "2.1"}
    assert "would be written over" in report("ci", "--out", "ci", exits=2)
    project.write("ci/odd `name`/other.xml", PASSING)
    assert "junit.xml is missing" in report("ci", exits=1)
    assert [verdict for name, verdict in project.verdicts.items() if "odd_name" in name] == [("crashed", "no-report")]


def test_a_partial_cell_stays_partial_when_only_its_junit_file_is_left(project, report):
    partial = replace(GREEN, status=Status.PARTIAL, deviations=(Deviation("gpus", "1", "0"),))
    project.write("ci/a/junit.xml", (write_run(project.root / "run", partial) / "cells/x1/junit.xml").read_text())
    report("ci", exits=0)
    assert project.results["a"]["deviations"] == [{"kind": "gpus", "wanted": "1", "got": "0"}]


@pytest.mark.parametrize(
    ("xml", "status"),
    [
        ('<testsuite><testcase name="a"><failure/></testcase><testcase name="a"/></testsuite>', "failed"),
        ('<testsuite><testcase name="a"/><error message="setup"/></testsuite>', "failed"),
        ('<testsuite errors="1"><testcase name="a"/></testsuite>', "crashed"),
        ('<testsuite><testcase name="a" status="disabled"/></testsuite>', "failed"),
        ('<testsuite xmlns="urn:x"><testcase name="a" time="1,5"/></testsuite>', "passed"),
        ("<testsuites/>", "failed"),
        ("<html/>", "crashed"),
    ],
)
def test_an_external_file_passes_only_if_it_shows_a_pass_and_hides_nothing(project, report, xml, status):
    project.write("ci/a/junit.xml", xml)
    report("ci", exits=int(status != "passed"))
    assert project.results["a"]["status"] == status


def public_files():
    sources = SCHEMA.with_name("SOURCES.tsv")
    return list(csv.DictReader(sources.read_text().splitlines(), delimiter="\t")) if sources.exists() else []


REFUSED = {
    "enricomi__no-cases-but-tests.xml": "declares 6 tests but contains none",
    "enricomi__non-junit.xml": "is not JUnit",
    "junit-10.xsd": "is not JUnit",
}
# The list counts result elements. Here a case has one outcome, its worst, and a disabled one is skipped.
DIFFERING = {
    "enricomi__junit.multiresult.xml": [4, 1, 1, 1],
    "enricomi__tst_disabled.xml": [31, 19, 1, 5],
}


@pytest.mark.parametrize("row", public_files(), ids=lambda row: row["file"])
def test_public_junit_files_give_their_recorded_counts(row):
    path = SCHEMA.with_name(row["file"])
    if row["file"] in REFUSED:
        with pytest.raises(BadReport, match=REFUSED[row["file"]]):
            read_external_report("cell", path)
        return
    result = read_external_report("cell", path)
    listed = [int(row[column]) for column in ("testcases", "failures", "errors", "skipped")]
    counts = [len({case.id for case in result.cases}), *map(result.counts.get, ("failed", "errors", "skipped"))]
    assert counts == DIFFERING.get(row["file"], listed)


def changes(before, after, **origin):
    comparison = explained(after, earlier=[before], **origin).comparison
    return [dict(describe_changes(change, 9)) for change in comparison.cells]


def test_each_kind_of_change_is_reported():
    old = [passed("breaks", loss=0.5), failed("mends"), passed("goes"), passed("skips"), failed("stays"), skipped("s")]
    new = [
        structs.replace(failed("breaks"), metrics=(("loss", 0.500001),)),
        passed("mends"),
        skipped("skips"),
        *old[4:],
    ]
    before = cell({"x": "1"}, *old, pins={"x": "1.0", "numpy": "1.26.4", "six": "1"})
    assert changes(before, cell({"x": "1"}, *new, pins={"x": "1.1", "numpy": "2.0.0"})) == [
        {
            "new failures": "breaks",
            "fixed": "mends",
            "vanished": "goes",
            "began to skip": "skips",
            "packages": "x 1.0 -> 1.1, numpy 1.26.4 -> 2.0.0, six 1 -> none",
            "metrics": "loss of breaks 0.5 -> 0.500001",
        }
    ]
    assert changes(before, before) == []


def test_a_deselected_or_unreached_test_is_not_reported_as_removed():
    before = cell({}, passed("a"), passed("b"))
    assert changes(before, cell({}, passed("a")), pytest_args=("-k", "a")) == []
    unbuilt = cell({}, status=Status.BUILD_FAILED, reason=Reason("build-failed", "no"))
    assert changes(before, unbuilt) == [{"status": "passed -> build-failed"}]


def test_a_failing_test_that_was_deselected_before_is_not_a_new_failure():
    before, after = (
        cell({}, passed("t.py::a"), failed("t.py::b")),
        cell({}, *map(failed, ["t.py::a", "t.py::c", "t.py"])),
    )
    assert changes(before, after, pytest_args=("-k", "a or c")) == [
        {"new failures": "a, t.py", "failing, and not run before": "c"}
    ]
    assert changes(before, after)[0]["new failures"] == "a, c, t.py"


FAILING = PASSING.replace("/>", '><failure message="no"/></testcase>')


@pytest.mark.parametrize(
    "path",
    [
        "in/junit.xml",
        "in/results.xml",
        "in/a/TEST-Other.xml",
        "in/a/report.XML",
        "in/a/integration/junit.xml",
        "in/job/b/junit.xml",
        "in/cells/b/junit.xml",
        "in/run/junit-lint.xml",
        "in/run/lint/deep/report.xml",
        "in/run/cells/x1/junit-2.xml",
    ],
)
def test_a_failure_counts_wherever_its_file_is(project, report, path):
    project.write("in/a/junit.xml", PASSING)
    project.write("in/a/coverage.xml", "<coverage/>")
    write_run(project.root / "in/run", GREEN)
    project.write("in/run/cells/x1/artifacts/junit.xml", FAILING)
    project.write("in/run/again/junit.xml", FAILING)
    (project.root / "in/a/loop").symlink_to("..")
    assert "2 cells: 2 passed" in report("in", exits=0)
    project.write(path, FAILING)
    report("in", exits=1)
    assert sum(result["tests"]["failed"] for result in project.results.values()) == 1
    assert {status for status, _ in project.verdicts.values()} == {"passed", "failed"}


@pytest.mark.parametrize("dead", ["in/other-job", "in/job/b"])
def test_a_job_that_left_no_report_fails_at_any_depth(project, report, dead):
    project.write("in/job/a/junit.xml", PASSING)
    project.write("in/job/a/htmlcov/index.html", "")
    report("in", exits=0)
    project.write(f"{dead}/log.txt", "killed")
    assert f"{dead}/junit.xml is missing" in report("in", exits=1)


def test_a_run_at_any_depth_counts(project, report):
    write_run(project.root / "in/a", OTHER)
    write_run(project.root / "in/a/downloads/job/reports", RED)
    assert "2 cells: 1 passed, 1 failed" in report("in", exits=1)


def test_runs_that_were_copied_into_one_directory_are_refused(project, report):
    write_run(project.root / "in", RED)
    shutil.copytree(write_run(project.root / "other", OTHER), project.root / "in", dirs_exist_ok=True)
    assert "several runs were copied into one directory" in report("in", exits=2)


def test_the_junit_files_of_a_run_count_once_without_its_other_files(project, report):
    for file in list(write_run(project.root / "in", RED, OTHER).rglob("*.json")):
        file.unlink()
    assert "2 cells: 1 passed, 1 failed" in report("in", exits=1)


def test_the_files_of_a_cell_are_counted_together(project, report):
    project.write("in/a/junit.xml", PASSING)
    project.write("in/a/TEST-b.xml", PASSING.replace("test_it", "test_b"))
    project.write("in/a/TEST-c.xml", PASSING.replace('"test_it"', '"test_c" status="disabled"'))
    assert "2 passed, 1 skipped" in report("in", exits=0)
    assert project.results["a"]["reason"]["message"] == "2 tests passed"


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"pytest_args": ("-k", "quick")}, "no arguments in one and `-k quick` in the other"),
        ({"planned": ("x2",)}, "only one of them planned the cell x1"),
        ({"planned": ("x2", "x3"), "shard": "2/3"}, "only one of them planned the cell x1"),
        ({"replacements": ("six=1.0",)}, "different --with arguments"),
    ],
)
def test_shards_of_different_selections_are_refused(project, report, other, words):
    write_run(project.root / "in/1", GREEN, planned=("x1", "x2"), shard="1/2")
    write_run(project.root / "in/2", OTHER, **{"planned": ("x1", "x2"), "shard": "2/2", **other})
    assert words in report("in", exits=2)


@pytest.mark.parametrize("shard", [None, "1/1"])
def test_separate_runs_may_choose_different_tests_and_the_report_says_so(project, report, shard):
    write_run(project.root / "in/1", GREEN, shard=shard)
    write_run(project.root / "in/2", OTHER, shard=shard, pytest_args=("-m", "not gpu"))
    report("in", exits=0)
    assert [result["notes"] for result in project.results.values()] == [
        [],
        ["ran with the pytest arguments -m 'not gpu'"],
    ]


def test_the_counts_are_the_same_in_every_report(project, report):
    flaky = structs.replace(passed("t.py::flaky"), flaky="failed once")
    unreached = Case("t.py::late", Outcome.SKIPPED, message="not reached: stopped", kind=CaseKind.NOT_REACHED)
    write_run(project.root / "in", cell({"x": "1"}, passed(), flaky, failed(), skipped("t.py::s"), unreached))
    texts = [report("in", exits=1), *((project.root / "reports" / n).read_text() for n in ("summary.md", "index.html"))]
    assert project.results["x1"]["tests"] == {"passed": 2, "failed": 1, "errors": 0, "skipped": 2}
    assert all("2 passed (1 flaky), 1 failed, 2 skipped (1 not reached)" in text for text in texts)


def test_a_cell_that_now_fails_for_another_reason_has_changed():
    refused = cell({}, status=Status.FAILED, reason=Reason("pytest-refused", "pytest would not start"))
    assert changes(cell({}, passed(), failed()), refused) == [{"reason": "tests-failed -> pytest-refused"}]
