"""The history store, the `history` command and `run --last-failed`."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from msgspec import structs

from dlc_matrix.analysis.trends import summarize_tests
from dlc_matrix.reports import history
from dlc_matrix.reports.history import HistoryStore
from dlc_matrix.results.history import format_time, make_record
from dlc_matrix.results.model import RunMetadata
from support.junit import Report
from support.memory_runtime import PYTHON, ScriptedTest
from support.results import cell, failed, passed, skipped

FORMAT_1 = Path(__file__).with_name("formats") / "1"
MATRIX = f'[[matrix]]\npython = "{PYTHON}"\nenv.N = [1, 2, 3]\n'
ONE, TWO, THREE = (f"py{PYTHON}-N-{number}" for number in (1, 2, 3))
TEST = "t.py::test_it"


def record(time, *cases, code="code", version="1.0"):
    result = cell({}, *cases, pins={"lib": version}, run_started=format_time(time))
    return make_record([(result, RunMetadata(code=code))])


def read_history(project, *arguments):
    return json.loads(project.cli("history", "--json", *arguments).stdout)


@pytest.fixture
def run(project, memory):
    """Return a function that runs two tests in three cells, of which test_b fails in the cells that it is given."""
    project.matrix(MATRIX)

    def run_matrix(*arguments, failing=(), exits=None):
        def run_tests(job):
            tests = [
                ScriptedTest("test_a", metrics={"loss": 0.5}),
                ScriptedTest("test_b", "failed" if job.cell.id in failing else "passed"),
            ]
            return [test for test in tests if not job.last_failed or f"test_it.py::{test.name}" in job.last_failed]

        memory.tests, memory.started = run_tests, []
        return project.cli(
            "run", "--runtime", "memory", *arguments, exits=int(bool(failing)) if exits is None else exits
        )

    return run_matrix


@pytest.mark.parametrize(
    ("runs", "expected"),
    [
        ([record(1, failed()), record(2, passed(TEST))], (2, 1, True, None)),
        ([record(1, failed()), record(2, passed(TEST), code="fixed")], (2, 1, False, None)),
        ([record(1, passed(TEST)), record(2, failed(), version="2.0")], (2, 1, False, 2)),
        ([record(1, failed(), code=None), record(2, passed(TEST), code=None)], (2, 1, False, None)),
        ([record(1, structs.replace(passed(TEST), flaky="timeout"))], (1, 0, True, None)),
        ([record(1, failed()), record(2, skipped(TEST)), record(3, failed())], (2, 2, False, 1)),
        ([record(1, failed()), record(2, passed(TEST)), record(3, failed()), record(4, failed())], (4, 3, True, 3)),
        ([record(1, failed("t.py")), record(2, passed(TEST), code="fixed")], (2, 1, False, None)),
    ],
    ids=["flaky", "fixed", "upgraded", "unknown-code", "retried", "skipped", "streak", "collected-again"],
)
def test_a_test_is_flaky_only_on_the_same_code_and_lock(runs, expected):
    [found] = summarize_tests(runs, only_troubled=True)
    *counts, since = expected
    assert (found.runs, found.failures, found.flaky, found.first_failed) == (*counts, since and format_time(since))


def test_the_store_keeps_the_newest_runs_within_its_limits(tmp_path, monkeypatch):
    store = HistoryStore(tmp_path)
    (tmp_path / "run-notes.json").write_text("mine")
    monkeypatch.setattr(history, "MAX_RUNS", 5)
    for time in range(8):
        store.add(record(time, passed()))
    assert [one.time for one in store.load(pytest.fail)] == list(map(format_time, range(3, 8)))
    monkeypatch.setattr(history, "MAX_BYTES", 10)
    store.add(record(9, passed()))
    assert [one.time for one in store.load(pytest.fail)] == [format_time(9)]
    assert (tmp_path / "run-notes.json").read_text() == "mine"


def test_concurrent_writers_and_readers_lose_no_run(tmp_path, monkeypatch):
    def add_and_read(time):
        store = HistoryStore(tmp_path)
        store.add(record(time, passed()))
        store.load(pytest.fail)

    monkeypatch.setattr(history, "MAX_RUNS", 30)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(add_and_read, range(60)))
    assert [one.time for one in HistoryStore(tmp_path).load(pytest.fail)] == list(map(format_time, range(30, 60)))


def test_history_counts_the_runs_and_can_be_rebuilt_from_their_reports(project, run):
    assert read_history(project) == {"format": 1, "runs": 0, "tests": []}
    for number, failing in enumerate([(), (ONE, TWO), (ONE,)]):
        run(failing=failing)
        shutil.copytree(project.root / "reports", project.root.parent / f"kept/{number}")
    stored = read_history(project)
    tests = {(one["test"].partition("::")[2], one["cell"]): one for one in stored["tests"]}
    assert (stored["runs"], len(tests)) == (3, 6)
    assert [(tests["test_b", one]["failures"], tests["test_b", one]["flaky"]) for one in (ONE, TWO, THREE)] == [
        (2, True),
        (1, True),
        (0, False),
    ]
    second = json.loads((project.root.parent / f"kept/1/cells/{ONE}/result.json").read_text())["run_started"]
    assert [one["first_failed"] for one in tests.values() if one["first_failed"]] == [second]
    printed = project.cli("history").stdout
    assert printed.splitlines()[1].split()[:5] == ["test_it.py::test_b", ONE, "3", "2", "67%"]
    assert printed.endswith("3 runs: 1 test failing, 1 flaky\n")

    shutil.rmtree(project.root / "reports/history")
    assert read_history(project, "../kept/2", "../kept", "reports") == stored
    assert read_history(project, "../kept/2/history") == stored
    assert read_history(project)["runs"] == 0
    project.cli("history", "../kept", "--save")
    assert read_history(project) == stored


def test_resumed_and_merged_results_count_once(project, run):
    run("--out", "a", "--shard", "1/2")
    run("--out", "a", "--shard", "1/2", "--resume")
    run("--out", "b", "--shard", "2/2")
    for _ in range(2):
        project.cli("report", "a", "b", "--out", "merged")
    for found in (read_history(project, "--out", "merged"), read_history(project, "a", "a/history", "b", "merged")):
        assert (found["runs"], {one["runs"] for one in found["tests"]}, len(found["tests"])) == (1, {1}, 6)


def test_the_history_is_not_part_of_the_code_even_if_nothing_ignores_it(project, run):
    (project.root / "reports").mkdir()
    run(failing=[ONE])
    run()
    assert [one["cell"] for one in read_history(project)["tests"] if one["flaky"]] == [ONE]


def test_a_damaged_or_unwritable_history_changes_no_verdict(project, run):
    for _ in range(4):
        run()
    cut, newer, inconsistent, _ = sorted((project.root / "reports/history").iterdir())
    cut.write_text(cut.read_text()[:50])
    newer.write_text('{"format": 2}')
    inconsistent.write_text(inconsistent.read_text().replace('"pp"', '"p"'))
    warnings = run().stderr
    assert "skipped 2 unreadable runs" in warnings
    assert "skipped 1 run that a newer dlc-matrix wrote" in warnings
    assert read_history(project)["runs"] == 2

    shutil.rmtree(project.root / "reports/history")
    mine = project.write("reports/history", "mine")
    assert "cannot add this run to the history" in run().stderr
    assert mine.read_text() == "mine"
    assert "cannot write to reports/history" in project.cli("history", "reports", "--save", exits=2).stderr
    assert "is not a directory of reports" in project.cli("history", "nowhere", exits=2).stderr


def test_format_1_of_the_store_and_reports_without_times_can_be_read(project):
    stored = read_history(project, str(FORMAT_1 / "history"))
    assert (stored["runs"], [(one["failures"], one["flaky"]) for one in stored["tests"]]) == (
        2,
        [(0, False), (1, True)],
    )
    old = read_history(project, str(FORMAT_1 / "run/reports"))
    assert old["runs"] == 1
    assert any(one["first_failed"] for one in old["tests"])


def test_last_failed_repeats_only_the_failures_and_every_report_says_so(project, memory, run):
    run(failing=[TWO])
    run("--shard", "7/2", exits=2)
    printed = run("--last-failed").stdout
    assert (memory.started, project.results[TWO]["tests"]["passed"]) == ([TWO], 1)
    sentence = "Not a full verdict: --last-failed left out 2 of 3 cells and selected only the failed tests in 1 cell"
    assert sentence in printed
    assert "vanished" not in printed
    for name in ("results.json", "junit.xml", "summary.md", "index.html"):
        assert sentence in (project.root / "reports" / name).read_text()
    assert sentence in project.cli("report", "reports", "--out", "merged").stdout
    assert "Not a full verdict" in project.cli("report", f"reports/cells/{TWO}", "--out", "merged").stdout
    assert json.loads((project.root / "reports/durations.json").read_text())["cells"] == {}

    assert "so all of them run" in run("--last-failed", "--resume").stderr
    assert sorted(memory.started) == [ONE, TWO, THREE]
    assert "dlc-matrix::left-out[last-failed]" not in Report((project.root / "reports/junit.xml").read_bytes()).outcomes


def test_a_full_run_completes_a_last_failed_one_in_a_merge(project, run):
    run("--out", "a", failing=[TWO])
    run("--out", "a", "--last-failed")
    run("--out", "b", ONE, THREE)
    assert "selected only the failed tests in 1 cell" in project.cli("report", "a", "b").stdout
    run("--out", "c", TWO)
    assert "Not a full verdict" not in project.cli("report", "a", "b", "c").stdout


def test_each_shard_repeats_its_own_failures(project, memory, run):
    own = json.loads(project.cli("plan", "--json", "--shard", "1/2").stdout)["cells"]
    run("--out", "a", "--shard", "1/2", failing=[own[0]["id"]])
    for out, shard in (("a", "1/2"), ("b", "2/2")):
        run("--out", out, "--shard", shard, "--last-failed")
    assert "--last-failed left out 1 of 3 cells" in project.cli("report", "a", "b").stdout
    project.cli("report", "a", exits=3)


def test_last_failed_reaches_a_cell_that_the_cover_leaves_out(project, memory, run):
    project.matrix(f'{MATRIX}cover = "pairs"\nenv.O = [1, 2]\nenv.P = [1, 2]')
    omitted = json.loads(project.cli("plan", "--json").stdout)["left_out"][0]["id"]
    run("--cover", "all", failing=[omitted])
    run("--last-failed")
    assert memory.started == [omitted]


def test_gates_are_judged_only_on_a_whole_cell_with_its_baseline(project, memory, run):
    project.matrix(MATRIX + 'gates = [{ metric = "loss", drift = 0.1 }]')
    run(failing=[TWO])
    run("--last-failed")
    assert [gate["outcome"] for gate in project.results[TWO]["gates"]] == ["skipped"]

    memory.tests = lambda job: [ScriptedTest("test_a", metrics={"loss": float(job.cell.id == THREE)})]
    for arguments in ((), ("--last-failed",)):
        project.cli("run", "--runtime", "memory", *arguments, exits=1)
    assert project.verdicts == {ONE: ("passed", "passed"), THREE: ("failed", "gates-failed")}
