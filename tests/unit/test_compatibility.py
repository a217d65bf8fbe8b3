"""compatibility.md and badge.json never show more than the run proved."""

import json
from dataclasses import replace

import pytest

from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reports.compatibility import render_badge, render_compatibility
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.results.model import LeftOutCell, Reason, Status
from support.memory_runtime import PYTHON, ScriptedTest
from support.results import cell, explained, failed, passed, write_run

GREEN = cell({"torch": "2.5"}, passed(), installed={"torch": "2.5.1", "python": "3.11.9"})
OTHER = cell({"torch": "2.6"}, passed())
NO_GPU = (Deviation("gpus", "1", "0"),)


def read_badge(run):
    badge = json.loads(render_badge(run))
    return badge["color"], badge["message"]


def test_a_run_writes_the_installed_versions_and_a_badge(project, memory, index):
    index.add("lib", "1.0.0", "2.0.0")
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\npackages = {{ lib = ["1.0", "latest"] }}')
    project.cli("run", "--runtime", "memory")
    badge = {"schemaVersion": 1, "label": "dlc-matrix", "message": "2 passed", "color": "brightgreen"}
    assert json.loads((project.root / "reports/badge.json").read_text()) == badge

    memory.tests = lambda job: [ScriptedTest("test_it", "passed" if job.locked.versions["lib"] < "2" else "failed")]
    project.cli("run", "--runtime", "memory", exits=1)
    project.cli("report", "reports", "--out", "merged", exits=1)
    for out in (project.root / "reports", project.root / "merged"):
        assert json.loads((out / "badge.json").read_text()) == badge | {"message": "1 passed, 1 failed", "color": "red"}
        assert (out / "compatibility.md").read_text().splitlines()[-4:] == [
            "| python | lib | Result |",
            "|---|---|---|",
            f"| {PYTHON} | 1.0.0 | ✓ passed |",
            f"| {PYTHON} | 2.0.0 | ✗ failed |",
        ]


def test_a_partial_cell_is_not_shown_as_passed():
    run = explained(replace(GREEN, status=Status.PARTIAL, deviations=NO_GPU))
    assert read_badge(run) == ("yellow", "1 partial")
    table = render_compatibility(run)
    assert "| 2.5.1 | 3.11.9 | ◐ partial | gpus\\: wanted 1, got 0 |" in table
    assert "passed" not in table
    assert "✓" not in table


@pytest.mark.parametrize(
    ("other", "metadata", "message", "text"),
    [
        (OTHER, {"left_out": (LeftOutCell("x", {"torch": "2.7"}),)}, "2 passed (not the full grid)", "○ left out"),
        (replace(OTHER, only_failed=True), {}, "2 passed (last failures only)", "◐ some tests only"),
        (
            cell({"torch": "2.6"}, status=Status.NOT_RUN, reason=Reason("over-budget", "no time"), allowed=True),
            {},
            "1 passed, 1 not-run (over budget)",
            "○ not-run | over-budget",
        ),
        (cell({"torch": "2.6"}, failed(), allowed=True, allow_failure=True), {}, "1 passed, 1 failed", "✗ failed"),
        (OTHER, {"shard": "1/2"}, "2 passed (shard 1/2)", "only shard 1/2"),
        (OTHER, {"replacements": ("numpy=2",)}, "2 passed (other versions)", "--with numpy=2"),
        (OTHER, {"pytest_args": ("-k", "fast")}, "2 passed (extra pytest arguments)", "-k fast"),
    ],
)
def test_a_reduced_run_is_not_green_and_says_why(other, metadata, message, text):
    run = explained(GREEN, other, **metadata)
    assert (run.code, read_badge(run)) == (ExitCode.OK, ("yellow", message))
    table = render_compatibility(run)
    assert text in table
    assert all(omission.message in table.replace("\\", "") for omission in list_omissions(run))


def test_a_merge_keeps_the_pytest_arguments_of_one_run(project):
    write_run(project.root / "all", GREEN)
    write_run(project.root / "some", OTHER, pytest_args=("-k", "fast"))
    project.cli("report", "all", "some")
    assert json.loads((project.root / "reports/badge.json").read_text())["color"] == "yellow"
    assert "ran with the pytest arguments -k fast" in (project.root / "reports/compatibility.md").read_text()


@pytest.mark.parametrize(("code", "label"), [(ExitCode.NOT_RUN, "incomplete"), (ExitCode.CANCELLED, "cancelled")])
def test_a_run_that_has_not_ended_is_not_green(code, label):
    assert read_badge(replace(explained(GREEN), code=code)) == ("lightgrey", f"1 passed ({label})")


def test_the_last_pass_is_gone_before_any_cell_starts(tmp_path):
    out = write_run(tmp_path / "out", GREEN)
    ReportDirectory(out).begin([replace(GREEN, status=Status.NOT_RUN, reason=Reason("unfinished", "waiting"))])
    assert "passed" not in (out / "badge.json").read_text() + (out / "compatibility.md").read_text()


def test_values_stay_text_and_cells_without_axes_are_named():
    table = render_compatibility(explained(cell({"env.MODE": "a|<b>\n[c](d)"}, passed(), id="one")))
    assert table.splitlines()[-1] == "| a\\|\\<b\\> \\[c\\](d) | ✓ passed |"
    assert render_compatibility(explained(cell({}, passed(), id="one"))).splitlines()[-1] == "| one | ✓ passed |"


@pytest.mark.parametrize("name", ["badge.json", "compatibility.md"])
def test_a_users_own_file_of_the_same_name_is_kept_and_does_not_stop_the_run(project, memory, name):
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"')
    mine = project.write(f"reports/{name}", "mine")
    for _ in range(2):
        assert f"{name} is left as it is" in project.cli("run", "--runtime", "memory").stderr
    project.cli("report", "reports")
    ReportDirectory(project.root / "reports").remove()
    assert mine.read_text() == "mine"
