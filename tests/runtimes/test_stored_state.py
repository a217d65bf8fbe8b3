"""Which of the user's files a run sees, and what its reports contain when it is interrupted."""

import json
import time

import pytest

pytestmark = pytest.mark.parametrize("runtime", ["host"])

FAILING = "def test_bad(): assert 0"
WAITING = """
import os, time

def test_first(): pass
def test_second(): assert 0
def test_waiting():
    while not os.path.exists({release!r}):
        time.sleep(0.05)
def test_last(): pass
"""


def test_tests_in_the_reports_directory_behind_a_link_and_in_an_ignored_directory_all_run(repo, tmp_path):
    repo.write("reports/test_totals.py", FAILING)
    (tmp_path / "shared.py").write_text(FAILING)
    (repo.root / "test_linked.py").symlink_to("../shared.py")
    repo.write("data/test_loader.py", FAILING)
    repo.commit()
    repo.write(".gitignore", "data/")
    repo.run("[[matrix]]", exits=1, GIT_TEST_ASSUME_DIFFERENT_OWNER="1")
    [result] = repo.results.values()
    assert (result["tests"]["passed"], result["tests"]["failed"]) == (1, 3)


def test_a_pass_can_be_resumed_after_a_refused_run(repo):
    repo.write(
        "test_it.py", "import os\ndef test_ok(): open(os.environ['DLC_MATRIX_ARTIFACTS'] + '/made', 'w').close()"
    )
    repo.run("[[matrix]]")
    for _ in range(2):
        repo.run("[[matrix]]", "mistyped", exits=2)
    repo.run("[[matrix]]", "--resume")
    [(cell, result)] = repo.results.items()
    assert result["reused"]
    assert (repo.root / "reports/cells" / cell / "artifacts/made").exists()
    repo.run("[[matrix]]")


def test_a_killed_run_keeps_the_outcomes_that_it_had_received(repo, runtime, tmp_path):
    repo.run('[[matrix]]\ntimeout = "2m"')
    [cell] = repo.results
    repo.write("test_it.py", WAITING.format(release=str(tmp_path / "release")))
    process = repo.start("run", "--runtime", runtime)
    try:
        deadline, junit = time.monotonic() + 100, repo.root / "reports/junit.xml"
        while not (repo.results[cell]["tests"]["errors"] and repo.results[cell]["tests"]["failed"]):
            assert time.monotonic() < deadline, junit.read_text()
            time.sleep(0.05)
    finally:
        process.kill()
        (tmp_path / "release").touch()
        process.communicate()
    repo.cli("report", "reports", "--out", "merged", exits=3)
    for folder in ("reports", "merged"):
        [result] = json.loads((repo.root / folder / "results.json").read_text())["cells"]
        assert (result["status"], result["reason"]["code"]) == ("not-run", "unfinished")
        assert result["tests"] == {"passed": 1, "failed": 1, "errors": 1, "skipped": 1}


def test_a_configuration_above_the_temporary_directory_cannot_hide_a_test(repo, tmp_path):
    (tmp_path / "temp").mkdir()
    (tmp_path / "temp/pytest.ini").write_text("[pytest]\naddopts = --ignore=test_b.py")
    repo.write("test_b.py", FAILING)
    assert "temp/pytest.ini" in repo.run("[[matrix]]", exits=3, TMPDIR=str(tmp_path / "temp")).stdout
    repo.write("pytest.ini", "")
    repo.run("[[matrix]]", exits=1, TMPDIR=str(tmp_path / "temp"))
