"""Merging the cells' measurements, and the files in reports/coverage/."""

import hashlib
import json

import pytest

from dlc_matrix.reports import coverage_files, ownership
from dlc_matrix.reports.coverage_writer import write_reports
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.results.coverage import CoverageSummary
from support.memory_runtime import PYTHON

SOURCE = "a = 1\nb = 2\n"


@pytest.fixture
def merge(project, tmp_path, monkeypatch):
    """Each argument is a cell, with the lines that it ran in each file."""
    for name in ("lib/__init__.py", "lib/unused.py", "tests/test_it.py"):
        project.write(name, SOURCE)
    monkeypatch.chdir(project.root)

    def merge(**cells):
        digest = hashlib.sha256(SOURCE.encode()).hexdigest()
        for cell, lines in cells.items():
            files = [{"path": path, "sha256": digest, "lines": found, "arcs": []} for path, found in lines.items()]
            (tmp_path / cell).write_text(json.dumps({"format": 1, "branch": False, "files": files}))
        (tmp_path / "report").mkdir()
        return write_reports({cell: [str(tmp_path / cell)] for cell in cells}, tmp_path / "report")

    return merge


@pytest.mark.parametrize(
    ("settings", "percent"),
    [
        ("", 50),
        ("[run]\nomit = */unused.py\nplugins = absent", 100),
        ("[report]\nomit = */unused.py", 100),
        ("[run]\nsource = .\nrelative_files = true\nparallel = true", 50),
        ("[run]\ninclude = tests/*", 50),
        ("[run]\nsource = lib.unused", 0),
    ],
)
def test_the_projects_settings_choose_the_files(project, merge, settings, percent):
    project.write(".coveragerc", settings)
    summary = merge(old={"lib/__init__.py": [1], "tests/test_it.py": [1]}, new={"lib/__init__.py": [2]})
    assert (summary.percent, summary.cells, summary.incomplete) == (percent, ("old", "new"), ())


def test_a_changed_file_and_a_cell_without_data_are_named(project, merge):
    project.write("lib/__init__.py", "import os\n" + SOURCE)
    summary = merge(one={"lib/__init__.py": [1, 2], "../outside.py": [1]}, silent={})
    assert (summary.left_out, summary.incomplete) == (("lib/__init__.py",), ("silent",))


def test_without_the_source_only_the_data_is_written(merge, tmp_path):
    assert "checkout" in merge(one={"elsewhere.py": [1]}).problem
    assert [path.name for path in (tmp_path / "report").iterdir()] == [".coverage"]


def test_almost_everything_is_not_shown_as_everything():
    assert str(CoverageSummary(99.99, cells=("one",))).startswith("Coverage: 99.9% ")


def test_the_next_run_removes_only_our_files(project, merge, tmp_path):
    reports = ReportDirectory(project.root / "reports")
    merge(one={"lib/__init__.py": [1]})
    coverage_files.install(tmp_path / "report", reports.path)
    assert ownership.find_own_paths(reports.path) == [reports.path]
    notes = project.write("reports/coverage/notes.txt", "mine")
    reports.check_ownership((), coverage=True)
    reports.begin([])
    assert list(notes.parent.iterdir()) == [notes]


def test_the_users_own_report_is_in_the_way_only_if_a_cell_is_measured(project, memory):
    own = project.write("reports/coverage/index.html", "mine")
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"')
    project.cli("run", "--runtime", "memory")
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\ncoverage = true')
    assert "reports/coverage/index.html" in project.cli("run", "--runtime", "memory", exits=2).stderr
    assert own.read_text() == "mine"
