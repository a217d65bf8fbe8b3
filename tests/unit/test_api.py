"""The Python API."""

import json
import logging
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import dlc_matrix
from support.memory_runtime import PYTHON, ScriptedTest
from support.project import CHECKOUT

GOOD, BAD = f"good-py{PYTHON}", f"bad-py{PYTHON}"


@pytest.fixture(autouse=True)
def two_cells(project, monkeypatch):
    project.matrix(f'[defaults]\npython = "{PYTHON}"\n[[matrix]]\nname = "good"\n[[matrix]]\nname = "bad"')
    monkeypatch.chdir(project.root)


def one_cell_fails(job):
    return [ScriptedTest("test_it", "failed" if job.cell.id == BAD else "passed", metrics={"loss": 0.5})]


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_plan_lists_the_same_cells_as_the_command(project):
    printed = json.loads(project.cli("plan", "--json").stdout)["cells"]
    assert [{"id": cell.id, "axes": cell.axes} for cell in dlc_matrix.plan("matrix.toml")] == printed
    assert [cell.id for cell in dlc_matrix.plan(cells=["bad"])] == [BAD]
    assert sorted(cell.id for number in (1, 2) for cell in dlc_matrix.plan(shard=(number, 2))) == [BAD, GOOD]


def test_run_returns_what_it_stores_and_leaves_the_process_alone(project, memory, capfd, monkeypatch):
    memory.tests = one_cell_fails
    with monkeypatch.context() as patch:
        patch.delattr(signal, "signal")
        results = dlc_matrix.run("matrix.toml", runtime="memory")
    assert capfd.readouterr() == ("", "")
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("dlc-matrix")]
    assert results.exit_code == 1
    assert {cell.id: cell.status for cell in results.cells} == {GOOD: "passed", BAD: "failed"}
    assert results.cells[0].metrics == [{"test": "test_it.py::test_it", "name": "loss", "value": 0.5}]
    for cell in results.cells:
        for name in ("axes", "versions", "metrics", "tests"):
            assert getattr(cell, name) == project.results[cell.id][name]
    stored = read_files(project.root)
    assert dlc_matrix.load_results("reports") == results
    assert read_files(project.root) == stored


def test_warnings_are_logged(project, memory, caplog):
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\ntests = "test_missing.py"')
    with caplog.at_level(logging.WARNING, "dlc_matrix"):
        dlc_matrix.run(runtime="memory")
    assert "test_missing.py" in caplog.text


def test_a_directory_of_shards_is_merged_and_a_missing_shard_is_not_a_pass(memory):
    first = dlc_matrix.run(runtime="memory", shard=(1, 2), out="reports/1")
    assert first.exit_code == 0
    assert dlc_matrix.load_results("reports/1") == first
    incomplete = dlc_matrix.load_results("reports")
    assert (incomplete.exit_code, sorted(cell.reason_code for cell in incomplete.cells)) == (3, ["missing", "passed"])


def test_a_refused_run_does_not_leave_the_last_pass_in_place(project, memory):
    assert dlc_matrix.run(runtime="memory").exit_code == 0
    project.matrix("[[matrix]]\ntroch = '2.5'")
    with pytest.raises(dlc_matrix.MatrixError, match="troch"):
        dlc_matrix.run(runtime="memory")
    assert dlc_matrix.load_results().exit_code == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"file": "absent.toml"}, "cannot read the matrix"),
        ({"file": None}, "file must be a path"),
        ({"runtime": "dcoker"}, 'did you mean "docker"'),
        ({"cells": "good"}, "cells must be a list of strings"),
        ({"cells": ["god"]}, "no table or cell matches"),
        ({"pytest_args": "-x"}, "pytest_args must be a list of strings"),
        ({"with_versions": {"torch": "2.5"}}, "with_versions must be a list of strings"),
        ({"jobs": 0}, "jobs must be"),
        ({"shard": (3, 2)}, "shard must be"),
        ({"shard": "1/2"}, "shard must be"),
        ({"baseline": "absent"}, "absent is not a"),
    ],
)
def test_bad_input_raises_a_usage_error(arguments, message, capfd):
    with pytest.raises(dlc_matrix.UsageError, match=message):
        dlc_matrix.run(**arguments)
    assert capfd.readouterr() == ("", "")


def test_a_directory_without_reports_raises_a_usage_error():
    with pytest.raises(dlc_matrix.UsageError, match="no reports"):
        dlc_matrix.load_results(".")


def test_cancelling_one_run_leaves_another_alone(memory, tmp_path):
    both_started, cancelled_run_ended = threading.Barrier(3, timeout=60), threading.Event()

    def tests(job):
        both_started.wait()
        if job.cell.id == BAD:
            return [ScriptedTest("test_slow", seconds=60)]
        cancelled_run_ended.wait(60)
        return [ScriptedTest("test_ok")]

    memory.tests, cancellation = tests, dlc_matrix.Cancellation()
    with ThreadPoolExecutor() as pool:
        kept = pool.submit(dlc_matrix.run, cells=["good"], runtime="memory", out=tmp_path / "kept")
        stopped = pool.submit(
            dlc_matrix.run, cells=["bad"], runtime="memory", out=tmp_path / "stopped", cancellation=cancellation
        )
        try:
            both_started.wait()
            with pytest.raises(dlc_matrix.UsageError, match="another run is writing"):
                dlc_matrix.run(runtime="memory", out=tmp_path / "kept")
        finally:
            cancellation.request()
            stopped.exception()
            cancelled_run_ended.set()
    assert (stopped.result().exit_code, kept.result().exit_code) == (130, 0)
    assert dlc_matrix.load_results(tmp_path / "kept") == kept.result()
    assert dlc_matrix.load_results(tmp_path / "stopped") == stopped.result()


def test_a_keyboard_interrupt_cancels_the_run_and_reaches_the_caller(memory):
    def interrupt(job):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return [ScriptedTest("test_slow", seconds=60)]

    memory.tests = interrupt
    with pytest.raises(KeyboardInterrupt):
        dlc_matrix.run(cells=["good"], runtime="memory")
    assert dlc_matrix.load_results().exit_code == 130


def test_every_public_name_exists_and_is_documented():
    page = (CHECKOUT / "docs/reference/api.md").read_text()
    for name in set(dlc_matrix.__all__) - {"__version__"}:
        assert getattr(dlc_matrix, name).__name__ == name
        assert f"`{name}" in page


def test_importing_the_package_does_not_import_the_api():
    script = "import sys, dlc_matrix; print([name for name in sys.modules if name.startswith('dlc_matrix.')])"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "[]\n"
