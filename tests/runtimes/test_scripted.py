"""The part of the runtime contract that the in-memory runtime shares with the real ones."""

import pytest

from support.cluster import KUBERNETES
from support.engine import CONTAINER
from support.memory_runtime import ScriptedTest, render_test_file
from support.slurm import SLURM

pytestmark = pytest.mark.parametrize("runtime", ["memory", CONTAINER, "venv", "host", *KUBERNETES, *SLURM])

FIRST = ScriptedTest("test_first", metrics={"loss": 0.25}, artifacts={"curve.txt": "falls"})
SUITES = {
    "passing": [FIRST, ScriptedTest("test_second", "skipped", "no data")],
    "failing": [FIRST, ScriptedTest("test_second", "failed", "diverged")],
    "crashing": [FIRST, ScriptedTest("test_second", "crashed"), ScriptedTest("test_third")],
    "empty": [],
}


def test_outcomes_metrics_and_artifacts_reach_the_reports_and_a_pass_is_reused(repo, runtime, request):
    if runtime == "memory":
        request.getfixturevalue("memory").tests = lambda job: SUITES[job.cell.table]
    for name, tests in SUITES.items():
        repo.write(f"test_{name}.py", render_test_file(tests))
    tables = "".join(f'[[matrix]]\nname = "{name}"\ntests = "test_{name}.py"\n' for name in SUITES)
    repo.run(tables, exits=1)

    passing, failing, crashing, empty = map(repo.cell, SUITES)
    assert repo.verdicts == {
        passing: ("passed", "passed"),
        failing: ("failed", "tests-failed"),
        crashing: ("crashed", "crashed"),
        empty: ("failed", "no-test-passed"),
    }
    assert {cell: list(repo.junit(cell).outcomes.values()) for cell in repo.results} == {
        passing: ["passed", "skipped"],
        failing: ["passed", "failure"],
        crashing: ["passed", "error", "passed", "error"],
        empty: ["error"],
    }
    assert repo.junit(passing).message("test_passing::test_second") == "no data"
    assert repo.junit(failing).message("test_failing::test_second") == "RuntimeError: diverged"
    assert "RuntimeError: diverged" in repo.log(failing)
    assert "SIGSEGV" in repo.results[crashing]["reason"]["message"]
    for cell in (passing, failing, crashing):
        result = repo.results[cell]
        assert (result["runtime"], [metric["value"] for metric in result["metrics"]]) == (runtime, [0.25])
        assert result["versions"].keys() >= {"python", "pytest"}
        assert (repo.root / "reports/cells" / cell / "artifacts/curve.txt").read_text() == "falls"

    repo.run(tables, "--resume", "passing")
    assert repo.results[passing]["reused"]
