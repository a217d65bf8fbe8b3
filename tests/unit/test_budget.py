"""`run --budget`. The cells take no real time: each reports the duration that the test gives it."""

import dataclasses
import json
import random

import pytest

from dlc_matrix.scheduling.budget import Candidate, choose_first, fill_budget
from dlc_matrix.workflows import run as run_workflow
from support.memory_runtime import PYTHON, ScriptedTest


def choose(candidates, budget, covered=(), salt=""):
    first = choose_first(candidates, budget, covered, salt)
    return [candidate.id for candidate in fill_budget(candidates, budget, covered, first)]


@pytest.mark.parametrize(
    "sign", [{"failure": 1}, {"changed": True}, {"waited": 2}, {"pairs": frozenset("b")}, {"cost": 9}]
)
def test_each_sign_puts_a_cell_first(sign):
    plain = Candidate("plain", 10, frozenset("a"))
    assert choose([plain, dataclasses.replace(plain, id="marked", **sign)], 10, covered="a") == ["marked"]


def test_a_cell_is_worth_less_once_others_cover_its_pairs_and_its_baseline_comes_with_it():
    cells = [Candidate(name, 1, frozenset(pairs)) for name, pairs in {"a": "xy", "b": "xy", "c": "yz"}.items()]
    assert choose(cells, 2) == ["a", "c"]
    assert choose([dataclasses.replace(cells[0], baselines=("b",)), *cells[1:]], 2) == ["a", "b"]


@pytest.mark.parametrize("remembered", [1000, 25])
def test_repeated_runs_reach_every_cell_despite_failures_costs_and_a_short_history(remembered):
    chance = random.Random(1)
    costs = {str(number): chance.choice([1, 5, 30, 59, 500]) for number in range(60)}
    last, visited = {}, set()
    for now in range(400):
        candidates = [
            Candidate(name, cost, failure=cost == 1, waited=min(now - last.get(name, 0), remembered))
            for name, cost in costs.items()
        ]
        chosen = choose(candidates, 60, salt=str(now))
        assert len(chosen) == 1 or sum(costs[name] for name in chosen) <= 60
        last |= dict.fromkeys(chosen, now + 1)
        visited.update(chosen)
    assert visited == costs.keys()


@pytest.fixture
def run(project, memory, monkeypatch, tmp_path):
    """Return a function that runs six cells and returns the numbers of those that started."""
    monkeypatch.setenv("DLC_MATRIX_CACHE", str(tmp_path / "cache"))
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\nenv.N = [1, 2, 3, 4, 5, 6]\n')
    execute = run_workflow.execute

    def run_matrix(*arguments, minutes=10, failing=(), exits=0):
        monkeypatch.setattr(
            run_workflow, "execute", lambda *given: dataclasses.replace(execute(*given), seconds=minutes * 60)
        )
        memory.started = []
        memory.tests = lambda job: [
            ScriptedTest("test_it", "failed" if int(job.cell.env["N"]) in failing else "passed")
        ]
        run_matrix.finished = project.cli("run", "--runtime", "memory", "--jobs", "1", *arguments, exits=exits)
        return sorted(int(cell.rpartition("-")[2]) for cell in memory.started)

    return run_matrix


def test_three_runs_of_a_third_of_the_time_visit_every_cell_and_each_report_says_so(project, run):
    assert run("--budget", "25m") == [1, 2]
    assert list(project.verdicts.values()) == [("passed", "passed")] * 2 + [("not-run", "over-budget")] * 4
    sentence = "Not a full verdict: the budget left out 4 of 6 cells"
    assert sentence in run.finished.stdout
    for name in ("results.json", "junit.xml", "summary.md", "index.html"):
        assert sentence in (project.root / "reports" / name).read_text()
    assert 'failures="0" errors="0"' in (project.root / "reports/junit.xml").read_text().splitlines()[1]
    assert sentence in project.cli("report", "reports", "--out", "merged").stdout
    assert [run("--budget", "25m") for _ in range(3)] == [[3, 4], [5, 6], [1, 2]]
    assert json.loads((project.root / "reports/results.json").read_text())["changes"]["cells"] == []


def test_a_recent_failure_comes_first_and_still_fails_the_run(run):
    run(failing=[5], exits=1)
    assert run("--budget", "10m", failing=[5], exits=1) == [5]


def test_a_changed_version_comes_first(project, index, run):
    index.add("lib", "1.0.0")
    with (project.root / "matrix.toml").open("a") as file:
        file.write('[[override]]\nwhen = { env.N = 4 }\npackages.lib = "latest"')
    run()
    index.add("lib", "2.0.0")
    project.cli("lock", "--upgrade")
    assert run("--budget", "10m") == [4]


def test_cells_that_got_slower_stop_the_run_early_and_faster_ones_leave_room(run):
    run()
    assert len(run("--budget", "45m", minutes=20)) == 2
    assert len(run("--budget", "45m", minutes=1)) == 6


def test_a_cell_is_charged_for_each_of_its_gpus(project, gpus, run):
    gpus(2)
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\ngpus = 2\nenv.N = [1, 2, 3, 4, 5, 6]\n')
    assert len(run("--budget", "45m")) == 2


def test_a_cell_that_is_longer_than_the_budget_runs_alone_with_a_warning(run):
    run()
    assert len(run("--budget", "1m")) == 1
    assert "needs about 10m00s, more than the budget" in run.finished.stderr


def test_resuming_completes_the_grid(project, run):
    assert [run("--budget", "30m", "--resume") for _ in range(2)] == [[1, 2, 3], [4, 5, 6]]
    assert set(project.verdicts.values()) == {("passed", "passed")}


def test_each_shard_has_the_budget_and_a_lost_shard_is_still_missing(project, run):
    assert [len(run("--budget", "20m", "--shard", f"{number}/2", "--out", f"runs/{number}")) for number in "12"] == [
        2,
        2,
    ]
    assert "the budget left out 2 of 6 cells" in project.cli("report", "runs").stdout
    project.cli("report", "runs/1", exits=3)


def test_failures_that_did_not_fit_are_kept_for_the_next_last_failed(run):
    run(failing=[2, 5], exits=1)
    assert sorted(run("--last-failed", "--budget", "10m") + run("--last-failed", "--budget", "10m")) == [2, 5]


@pytest.mark.parametrize("budget", ["30", "0m", "soon"])
def test_a_budget_needs_a_unit_and_a_size(project, budget):
    assert "--budget: expected a duration" in project.cli("run", "--budget", budget, exits=2).stderr
