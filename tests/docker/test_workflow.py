"""The workflow that `init --github` writes, step by step, on the real engine."""

import json
import shutil

import pytest

from support.actions import Workflow, commands_in

TABLES = """
[[matrix]]
env = { N = [1, 2, 3] }
gates = [{ metric = "score", drift = 1.5 }]
[[override]]
when = { env = { N = 1 } }
runs-on = ["self-hosted", "big"]
"""
TESTS = """
import os, pathlib

def test_score(record_metric):
    record_metric("score", int(os.environ["N"]))
    pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"], "at 12:00.txt").write_text("x")

def check(n):
    assert n != "2", "100% ##[error]forged\\r::add-mask::x\\n::stop-commands::x"

def test_n():
    check(os.environ["N"])
"""


@pytest.fixture(scope="module")
def runners(tmp_path_factory):
    return tmp_path_factory.mktemp("runners")


def merged(workflow):
    cells = json.loads((workflow.artifacts / "matrix-reports/results.json").read_text())["cells"]
    return {cell["id"]: (cell["status"], cell["reason"]["code"]) for cell in cells}


@pytest.mark.slow
def test_shards_give_the_verdicts_of_a_single_run_and_a_missing_one_fails(repo, runners, index, unique, discard):
    repo.tables(TABLES)
    repo.write("test_it.py", TESTS)
    repo.commit()
    repo.cli("init", "--github")
    repo.commit()
    repo.cli("run", "--strict", exits=1)
    assert [code for _, code in repo.verdicts.values()] == ["passed", "tests-failed", "gates-failed"]

    workflow = Workflow(repo.root, runners)
    jobs = workflow.run()
    assert [len(jobs[key]) for key in ("plan", "run", "verdict")] == [1, 2, 1], jobs["plan"][0].output
    [verdict] = jobs["verdict"]
    assert merged(workflow) == repo.verdicts
    assert verdict.failed
    assert verdict.summary.startswith("## 3 cells: 1 passed, 2 failed (exit 1)")
    assert "forged" in jobs["run"][0].output
    assert not [line for job in (*jobs["plan"], *jobs["run"]) for line in commands_in(job.output)]
    on_the_line, on_the_gate = commands_in(verdict.output)
    assert on_the_line.startswith("::error title=test_n fails exactly when N is 2,file=test_it.py,line=8::")
    assert "100%25" in on_the_line
    assert "score" in on_the_gate

    # The remaining shard passed, but the cells of the removed shard have no report.
    for name in ("matrix-reports", "matrix-shard-N-2+1"):
        shutil.rmtree(workflow.artifacts / name)
    assert workflow.jobs("verdict")[0].failed
    assert merged(workflow) == {"N-1": ("passed", "passed")} | dict.fromkeys(["N-2", "N-3"], ("not-run", "missing"))

    repo.tables("[[matrix]]\ndefault = false")
    repo.commit()
    jobs = Workflow(repo.root, runners).run()
    assert (jobs["plan"][0].failed, jobs["run"], jobs["verdict"][0].failed) == (False, [], True)

    index.add("lib", "1.0.0", files={"lib/build.txt": unique})
    repo.tables(f'[[matrix]]\nname = "one"\npackages = {{ lib = {{ index = "{index.url}" }} }}')
    repo.write("test_it.py", "import lib\ndef test_it(): assert lib.__version__ < '1.2'")
    repo.cli("lock")
    repo.commit()
    index.add("lib", "1.1.0", "1.2.0", "1.3.0", files={"lib/build.txt": unique})
    jobs = Workflow(repo.root, runners, event="schedule").run()
    for results in jobs["run"][0].folder.glob("temp/dlc-matrix/*/reports/bisect/*/results.json"):
        discard(json.loads(results.read_text())["cells"][0]["image"])
    assert jobs["verdict"][0].failed
    assert "lib 1.2.0 is the first bad release; 1.1.0 is the last good one" in jobs["run"][0].summary


@pytest.mark.slow
def test_a_pull_request_gets_the_reduced_grid_and_the_night_the_full_one_with_the_history_of_both(repo, runners):
    def run(event):
        payload = {"pull_request": {"head": {"repo": {"full_name": "us/ours"}}}}
        workflow = Workflow(repo.root, runners, event=event, payload=payload)
        jobs = workflow.run()
        assert not any(job.failed for found in jobs.values() for job in found), jobs
        return workflow, jobs["verdict"][0]

    repo.tables("[[matrix]]\nenv = { A = [1, 2], B = [1, 2], C = [1, 2] }")
    repo.write("test_it.py", "def test_it(): pass")
    repo.cli("init", "--github")
    repo.commit()
    workflow, verdict = run("pull_request")
    assert verdict.summary.startswith("## 5 cells: 5 passed; 3 more left out (exit 0)")
    assert commands_in(verdict.output)[0].startswith("::notice title=Not everything ran::Not the full grid")

    workflow, verdict = run("schedule")
    assert verdict.summary.startswith("## 8 cells: 8 passed (exit 0)")
    assert len(list((workflow.artifacts / "matrix-plan/history").iterdir())) == 1
    history = json.loads(repo.cli("history", "--json", str(workflow.artifacts / "matrix-reports/history")).stdout)
    assert (history["runs"], sorted(test["runs"] for test in history["tests"])) == (2, [1] * 3 + [2] * 5)


@pytest.mark.parametrize("source", [{"full_name": "them/fork"}, None])
def test_a_fork_gets_no_self_hosted_runner(repo, runners, source):
    repo.tables("[[matrix]]")
    repo.cli("init", "--github")
    repo.commit()
    payload = {"pull_request": {"head": {"repo": source}}}
    workflow = Workflow(repo.root, runners, event="pull_request", payload=payload)
    jobs = workflow.run()
    assert (jobs["plan"], jobs["run"]) == ([], [])
    # GitHub would count a required check that is skipped as passed.
    assert jobs["verdict"][0].failed
    assert jobs["verdict"][0].output.startswith("::error::a pull request from a fork is not tested")

    # The action has a check of its own, for a workflow that lacks the condition.
    del workflow.definition["jobs"]["plan"]["if"]
    [job] = workflow.jobs("plan")
    assert job.failed
    assert job.output.startswith("::error::a fork's code gets no self-hosted runner")
