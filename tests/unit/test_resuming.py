"""Which cells a run starts, and in what order, given what earlier runs left behind."""

import uuid

from support.memory_runtime import PYTHON, ScriptedTest

DEFAULTS = f'[defaults]\npython = "{PYTHON}"\n'


def cell_id(number):
    return f"py{PYTHON}-N-{number}"


def test_resume_runs_only_what_has_not_passed_on_the_same_inputs(project, memory):
    broken = {"2"}

    def tests(job):
        outcome = "failed" if job.cell.env["N"] in broken else "passed"
        return [ScriptedTest("test_it", outcome, artifacts={"id": uuid.uuid4().hex})]

    def reused(*arguments, **options):
        memory.started.clear()
        finished = project.cli("run", "--runtime", "memory", "--resume", "--jobs", "2", *arguments, **options)
        found = [name for name, result in project.results.items() if result["reused"]]
        assert finished.stdout.count("(reused)") == len(found)
        assert sorted([*found, *memory.started]) == list(project.results)
        return found

    memory.tests = tests
    first, second = cell_id(1), cell_id(2)
    matrix = DEFAULTS + '[[matrix]]\nenv = { N = [1, 2] }\npass-env = "FIXED"\n'
    project.matrix(matrix)
    assert reused(exits=1) == []
    artifact = project.root / "reports/cells" / first / "artifacts/id"
    artifact_text = artifact.read_text()

    broken.clear()
    project.matrix(matrix + '[[matrix]]\nname = "other"\ndefault = false')
    assert reused(FIXED="1") == [first]
    assert (artifact.read_text(), project.junit(first).outcomes) == (artifact_text, {"test_it::test_it": "passed"})
    assert project.junit(first).properties["dlc-matrix.reused"] == "true"
    assert reused(second) == [second]
    assert reused() == [first, second]
    assert sorted(path.name for path in (project.root / "reports").glob(".*")) == [".gitignore"]

    assert reused(first, "--", "-v") == []
    project.write("new.py", "")
    assert reused(first, "--", "-v") == []
    project.matrix(matrix + 'timeout = "5m"')
    assert reused(first, "--", "-v") == []


def test_the_longest_cell_of_the_last_run_starts_first(project, memory, monkeypatch):
    # With several builders, a cell whose image is ready sooner could overtake it.
    monkeypatch.setattr("dlc_matrix.workflows.run.count_builders", lambda: 1)
    project.matrix(DEFAULTS + "[[matrix]]\nenv = { N = [1, 2, 3, 4, 5] }")
    for expected, seconds in ((False, 1), (True, 0)):
        memory.tests = lambda job, seconds=seconds: [
            ScriptedTest("test_it", seconds=seconds if job.cell.env["N"] == "5" else 0)
        ]
        memory.started.clear()
        project.cli("run", "--runtime", "memory", "--jobs", "2")
        assert (cell_id(5) in memory.started[:2]) is expected
