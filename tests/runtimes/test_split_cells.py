"""Split cells in real pytest processes."""

import json
from collections import Counter

import pytest

from support.engine import CONTAINER
from support.gpus import fake_driver
from support.slurm import SLURM

pytestmark = pytest.mark.integration

HEADER = """
import os, pathlib, random, signal, time, uuid, pytest

def note(name):
    (pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"]) / "ran-{}-{}".format(name, uuid.uuid4().hex)).touch()
"""
MANY = """
@pytest.mark.parametrize("name", set("abcdef"))
def test_many(name): note(name)
"""
PLUGINS = """
@pytest.mark.parametrize("number", [random.random()])
def test_seeded(number): note("seeded")

@pytest.mark.xdist_group("pair")
@pytest.mark.parametrize("name", "xy")
def test_grouped(name): note("group" + os.environ["DLC_MATRIX_PART"][0])

def test_flaky():
    note("flaky")
    first = not os.path.exists("tried")
    open("tried", "w").close()
    assert not first

def test_deselected(): note("deselected")
"""


def count_runs(repo):
    return Counter(path.name.split("-")[1] for path in repo.root.glob("reports/cells/*/artifacts/ran-*"))


@pytest.mark.parametrize("runtime", ["host", CONTAINER, *SLURM])
def test_each_test_runs_once_and_shared_fixtures_are_timed(repo):
    fixture = '@pytest.fixture(scope="module", autouse=True)\ndef model(): time.sleep(0.2)'
    repo.write("test_it.py", HEADER + MANY + fixture)
    repo.run('[[matrix]]\nname = "one"\nsplit = 2')
    assert count_runs(repo) == Counter("abcdef")
    durations = json.loads((repo.root / "reports/durations.json").read_text())
    assert durations["split"][repo.cell("one")]["setups"]["test_it.py"] >= 0.15


@pytest.mark.parametrize("runtime", ["venv"])
def test_parts_work_with_xdist_retries_and_pytest_randomly(repo):
    repo.write("test_it.py", HEADER + MANY + PLUGINS)
    settings = 'split = 2\nworkers = 2\nretries = 1\npackages.pytest-randomly = "latest"'
    repo.run(f'[[matrix]]\nname = "one"\n{settings}', "--", "--dist", "loadgroup", "-k", "not deselected")
    runs = count_runs(repo)
    assert sorted([runs.pop("group1", 0), runs.pop("group2", 0)]) == [0, 2]
    assert runs == Counter([*"abcdef", "seeded", "flaky", "flaky"])
    [result] = repo.results.values()
    assert (result["tests"]["passed"], result["flaky"]) == (10, ["test_it.py::test_flaky"])


@pytest.mark.parametrize("runtime", ["host"])
def test_a_part_may_be_empty(repo):
    repo.run('[[matrix]]\nname = "one"\nsplit = 2')
    assert [part["tests"] for part in repo.results[repo.cell("one")]["split"]["parts"]] == [1, 0]


@pytest.mark.parametrize("runtime", ["host"])
@pytest.mark.parametrize(
    ("source", "verdict"),
    [
        ("def test_kill(): os.kill(os.getppid(), signal.SIGKILL); time.sleep(60)", ("crashed", "crashed")),
        ('@pytest.mark.parametrize("n", [uuid.uuid4().hex])\ndef test_id(n): pass', ("failed", "parts-differ")),
        ("import absent", ("failed", "tests-failed")),
    ],
)
def test_a_cell_with_a_broken_part_does_not_pass(repo, source, verdict):
    repo.write("test_it.py", HEADER + MANY + source)
    repo.run('[[matrix]]\nname = "one"\nsplit = 2', exits=1)
    assert repo.verdicts[repo.cell("one")] == verdict


@pytest.mark.parametrize("runtime", ["host"])
def test_tests_that_need_several_gpus_run_once(repo, gpus, compiler, tmp_path):
    driver = fake_driver(tmp_path, gpus(2))
    repo.write(
        "test_it.py", HEADER + MANY + "@pytest.mark.gpus(2)" + MANY.replace("many", "wide").replace("abcdef", "xy")
    )
    repo.run('[[matrix]]\nname = "one"\nsplit = 2\ngpus = 2\nworkers = "per-gpu"', LD_LIBRARY_PATH=driver)
    assert count_runs(repo) == Counter("abcdefxy")
