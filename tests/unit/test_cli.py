"""Command line behaviour that needs neither a container engine nor a package index."""

import json
import shutil

import pytest

from support.index import closed_port
from support.project import CHECKOUT


@pytest.fixture(autouse=True)
def no_index(monkeypatch):
    for name in ("UV_DEFAULT_INDEX", "CONDA_CHANNEL_ALIAS"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port()}")


def test_plan_prints_json_alone(project):
    project.matrix("""
        [[matrix]]
        torch = "2.8.0"
        cuda = ["cu128", 13.0]
        python = 3.10
        packages = { accelerate = "latest" }
        env = { TOKEN = "x" }
        exclude = [{ python = "3.9" }]
    """)
    finished = project.cli("plan", "--json")
    plan = json.loads(finished.stdout)
    axes = {"torch": "2.8.0", "cuda": "12.8", "python": "3.10", "accelerate": "latest"}
    assert (plan["format"], plan["cells"]) == (1, [{"id": "torch2.8.0-cuda12.8-py3.10", "axes": axes}])
    assert [entry["axes"]["cuda"] for entry in plan["dropped"]] == ["13.0"]
    assert finished.stderr.startswith("warning: matrix.toml:7: exclude: it matches no cell\n")
    assert [path.name for path in project.root.iterdir()] == ["matrix.toml"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["rnu"], 'did you mean "run"?'),
        ([], "name a command"),
        (["run", "--strcit"], "did you mean --strict?"),
        (["run", "-k", "x"], "pytest's options go after --"),
        (["run", "--baseline", "old"], "old is not a directory of reports"),
        (["run", "--shard", "3/2"], "expected K/N"),
        (["run", "--shard", "1/3"], "use at most 2"),
        (["run", "--durations", "matrix.toml"], "add --shard"),
        (["plan", "--shard", "1/2", "--durations", "matrix.toml"], "not a file of durations"),
        (["plan", "--github", "--json"], "leave out --json"),
        (["report", "."], "contains no reports"),
        (["report", "matrix.toml"], "pass its directory"),
        (["explain", "log.txt"], "cannot read log.txt"),
        (["bisect"], "--good"),
        (["bisect", "--good", "2024-01-15"], "takes one cell, and 2 match"),
        (["run", "--jobs", "0"], "a whole number from 1"),
        (["run", "--runtime", "mesos"], "invalid choice"),
        (["plan", "--", "-x"], "takes nothing after --"),
        (["run", "mian"], 'did you mean "main"?'),
        (["run", "-f", "other.toml"], "cannot read the matrix other.toml"),
        (["run", "--locked"], "matrix.lock does not exist"),
        (["run", "--out", "matrix.toml/x"], "choose another directory with --out"),
        (["command", "main"], "takes one cell, and 2 match"),
    ],
)
def test_bad_usage_exits_2_and_writes_nothing(project, words, message):
    project.matrix('[[matrix]]\nname = "main"\npython = ["3.11", "3.12"]')
    assert message in project.cli(*words, exits=2).stderr
    assert [path.name for path in project.root.iterdir()] == ["matrix.toml"]


def test_without_an_engine_each_cell_is_not_run_and_reported_as_an_error(project):
    project.matrix('[[matrix]]\npython = "3.12"\ntests = "test"')
    project.write("tests/test_a.py", "")
    finished = project.cli("run", exits=3)
    assert 'tests names "test", which is not there; did you mean "tests"?' in finished.stderr
    assert "start Docker" in finished.stdout
    assert project.verdicts == {"py3.12": ("not-run", "no-engine")}
    assert project.junit("py3.12").outcomes == {"dlc-matrix::cell": "error"}


def test_a_run_of_skipped_cells_alone_does_not_exit_0(project):
    project.matrix('[[matrix]]\ngpus = 1\nwithout-gpu = "skip"')
    project.cli("run", exits=3)
    assert project.junit("gpus1").outcomes == {"dlc-matrix::cell": "skipped"}


@pytest.mark.parametrize("fallback", ["cpu", "skip"])
def test_a_broken_driver_is_never_a_reason_to_fall_back(project, gpus, fallback):
    gpus(failure=(18, "Failed to initialize NVML: Driver/library version mismatch"))
    project.matrix(f'[[matrix]]\ngpus = 1\nwithout-gpu = "{fallback}"')
    assert "version mismatch" in project.cli("run", exits=3).stdout
    assert project.verdicts == {"gpus1": ("not-run", "gpu-unusable")}


def test_a_run_removes_the_last_runs_reports_and_nothing_else(project):
    project.matrix('[[matrix]]\npython = ["3.11", "3.12"]')
    project.cli("run", exits=3)
    mine = [project.write(name, "mine") for name in ("reports/notes.txt", "reports/cells/other/junit.xml")]
    project.cli("run", "py3.12", exits=3)
    assert not (project.root / "reports/cells/py3.11").exists()
    assert [path.read_text() for path in mine] == ["mine", "mine"]


@pytest.fixture
def shipped(project):
    text = (CHECKOUT / "matrix.toml").read_text()
    project.matrix(text.replace("[defaults]", '[defaults]\nplatform = "x86_64"'))
    shutil.copy(CHECKOUT / "matrix.lock", project.root)
    return project


def test_the_shipped_lock_is_fresh_and_strict_needs_gpus(shipped):
    shipped.cli("run", "--strict", "--locked", exits=3)
    assert list(shipped.verdicts.values()) == [("not-run", "no-gpu")] * 4
    assert "://" not in shipped.lock_text
    assert "fallback" not in shipped.lock_text
