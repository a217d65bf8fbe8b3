"""No command replaces a file that it did not write, and none leaves an earlier verdict that looks current."""

import json
import shutil
from pathlib import Path

import pytest

from dlc_matrix.errors import UsageError
from dlc_matrix.reports import ownership
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.workflows.reproduce import prepare_results_directory
from support.junit import Report
from support.results import cell, passed, write_run

CELL = "py3.12"
PYTEST_REPORT = '<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite/></testsuites>'


@pytest.fixture
def repo(project):
    project.matrix('[[matrix]]\npython = "3.12"')
    return project


def green_run(path, **origin):
    return write_run(path, cell({"python": "3.12"}, passed(), id=CELL, seconds=5), **origin)


def assert_nothing_is_green(out):
    results = json.loads((out / "results.json").read_text())
    assert results["exit_code"] != 0
    assert [(one["status"], one["reason"]["code"]) for one in results["cells"]] == [("not-run", "refused")]
    assert all(Report((out / name).read_bytes()).red for name in ("junit.xml", f"cells/{CELL}/junit.xml"))
    assert "1 passed" not in (out / "summary.md").read_text() + (out / "index.html").read_text()
    assert "passed" not in (out / "compatibility.md").read_text() + (out / "badge.json").read_text()
    assert json.loads((out / "badge.json").read_text())["color"] == "lightgrey"


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in ownership.SIGNATURES if name not in ownership.OPTIONAL_REPORTS),
        *(f"cells/{CELL}/{name}" for name in ("junit.xml", "log.txt", "artifacts/notes.txt")),
    ],
)
def test_a_run_refuses_to_replace_the_users_file(repo, name):
    mine = repo.write(f"reports/{name}", PYTEST_REPORT)
    assert f"would replace reports/{name}" in repo.cli("run", exits=2).stderr
    assert [path for path in (repo.root / "reports").rglob("*") if path.is_file()] == [mine]
    assert mine.read_text() == PYTEST_REPORT


@pytest.mark.parametrize("name", ["junit.xml", f"cells/{CELL}/junit.xml", f"cells/{CELL}/artifacts/notes.txt"])
def test_a_users_file_among_the_reports_survives_later_runs(repo, name):
    green_run(repo.root / "reports")
    mine = repo.write(f"reports/{name}", PYTEST_REPORT)
    for _ in range(2):
        assert f"would replace reports/{name}" in repo.cli("run", exits=2).stderr
    assert mine.read_text() == PYTEST_REPORT
    assert repo.verdicts == {CELL: ("not-run", "refused")}
    mine.unlink()
    repo.cli("run", exits=3)


def test_a_link_in_place_of_a_log_is_not_written_through(repo):
    log, mine = green_run(repo.root / "reports") / "cells" / CELL / "log.txt", repo.write("notes.txt", "mine")
    log.unlink()
    log.symlink_to(mine)
    repo.cli("run", exits=2)
    assert (log.is_symlink(), mine.read_text()) == (True, "mine")


def test_a_copy_of_a_cells_directory_stays(repo):
    cells = green_run(repo.root / "reports") / "cells"
    copy = shutil.copytree(cells / CELL, cells / "before-the-fix")
    repo.cli("run", exits=3)
    assert json.loads((copy / "result.json").read_text())["status"] == "passed"


def test_every_report_is_recognised_as_generated(tmp_path):
    out = green_run(tmp_path / "out")
    assert {path.name for path in out.iterdir()} == {*ownership.SIGNATURES, "cells", ".gitignore"}
    assert (ownership.find_external_files(out, [CELL]), ownership.find_own_paths(out)) == ([], [out])


def test_a_run_can_write_into_the_directory_of_the_first_release(project):
    shutil.copytree(Path(__file__).with_name("formats") / "1/run", project.root, dirs_exist_ok=True)
    old = project.write("reports/cells/py3.11-six1.16.0/artifacts/model.txt", "from the earlier run")
    project.cli("run", "--locked", "--runtime", "docker", "py3.11-six1.17.0", exits=3)
    assert project.verdicts == {"py3.11-six1.17.0": ("not-run", "no-engine")}
    assert not old.parents[1].exists()


@pytest.mark.parametrize("out", ["merged", "shard"])
def test_report_refuses_to_replace_the_users_file(project, out):
    green_run(project.root / "shard")
    mine = project.write(f"{out}/index.html", "<!doctype html>mine")
    assert f"would replace {out}/index.html" in project.cli("report", "shard", "--out", out, exits=2).stderr
    assert mine.read_text() == "<!doctype html>mine"


def test_removing_a_bisection_step_keeps_other_files(tmp_path):
    plain, annotated = green_run(tmp_path / "step-01"), green_run(tmp_path / "step-02")
    (annotated / "notes.txt").write_text("mine")
    for step in (plain, annotated):
        ReportDirectory(step).remove()
    assert not plain.exists()
    assert sorted(path.name for path in annotated.iterdir()) == [".gitignore", "notes.txt"]


def test_a_manual_run_never_uses_a_directory_that_holds_the_users_files(project):
    project.write(f"reports/by-hand/{CELL}/junit.xml", PYTEST_REPORT)
    with pytest.raises(UsageError, match="did not write"):
        prepare_results_directory(ReportDirectory(project.root / "reports"), CELL)


@pytest.mark.parametrize(
    "words",
    [["--locked"], ["no-such-cell"], ["-f", "missing.toml"], ["--baseline", "missing"], ["--no-such-flag"]],
    ids=" ".join,
)
def test_a_refused_run_invalidates_the_previous_verdict(repo, words):
    out = green_run(repo.root / "out")
    durations = (out / "durations.json").read_text()
    repo.cli("run", *words, "--out", "out", exits=2)
    assert_nothing_is_green(out)
    assert (out / "durations.json").read_text() == durations
    assert not (repo.root / "reports").exists()


def test_a_refused_run_leaves_the_reports_of_an_active_run_alone(repo):
    with ReportDirectory(green_run(repo.root / "reports")).locked():
        repo.cli("run", "--no-such-flag", exits=2)
        assert "another run is writing" in repo.cli("run", exits=2).stderr
    assert repo.verdicts == {CELL: ("passed", "passed")}


def test_a_refused_merge_invalidates_the_previous_merge_but_never_a_run(project):
    for name in ("first", "second"):
        green_run(project.root / name, code=name)
    project.cli("report", "first", "--out", "merged")
    project.cli("report", "first", "second", "--out", "merged", exits=2)
    assert_nothing_is_green(project.root / "merged")
    project.cli("report", "missing", "--out", "first", exits=2)
    project.cli("report", "first", "--out", "merged")
