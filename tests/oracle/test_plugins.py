"""Real plugins in a cell, in the cases where they once led to a wrong verdict."""

import pytest

from oracle.environments import ENVIRONMENT
from support.incell import run_cell

GREEN = ("passed", "passed")
PRELUDE = "import os, time, pytest\ndef once(name): assert os.path.exists(name) or open(name, 'w').close()\n"
on_both = pytest.mark.parametrize("version", ["oldest", "newest"])


@pytest.fixture
def version():
    return "newest"


@pytest.fixture
def cell(project, tmp_path, pythons, version):
    def run(tests, *arguments, **changes):
        project.write("test_it.py", PRELUDE + tests)
        options = ["-p", "no:randomly", "-p", "no:hypothesispytest", *arguments]
        env = {**ENVIRONMENT, "PYTHONPATH": str(project.root / "site")}
        return run_cell(pythons[version], project.root, tmp_path, env, options, **changes)

    return run


# pytest-forked 1.7.5 fails every test under pytest 9.2.
@pytest.mark.parametrize(("version", "workers"), [("oldest", "0"), ("oldest", "1")])
def test_a_crash_under_forked_is_one_failure(cell, workers):
    ran = cell("def test_a(): os.abort()\ndef test_b(): pass", "--forked", workers=workers)
    assert (ran.verdict, ran.outcomes) == (("failed", "tests-failed"), {"test_a": "failed", "test_b": "passed"})
    assert "line 3 in test_a" in ran.cases["test_a"].text


@pytest.mark.parametrize("version", ["oldest"])
def test_a_forked_test_in_a_worker_is_ended_at_its_time_limit(cell):
    tests = "def test_a(): time.sleep(600)\ndef test_b(): pass"
    ran = cell(tests, "--forked", workers="1", test_timeout=2, timeout=30)
    assert (ran.verdict, ran.outcomes) == (("failed", "tests-failed"), {"test_a": "error", "test_b": "passed"})


@on_both
def test_coverage_does_not_measure_the_harness(cell):
    ran = cell("def test_a(record_metric): record_metric('a', 1)", "--cov", "--cov-fail-under=100")
    assert ran.verdict == GREEN
    assert "dlc_matrix_incell" not in ran.log


def test_the_reason_says_that_coverage_is_too_low(cell):
    ran = cell("def test_a(): pass\ndef unused():\n  pass", "--cov", "--cov-fail-under=100")
    assert ran.verdict == ("failed", "pytest-failed")
    assert "pytest exited with 1: Coverage failure: total of" in ran.reason.message


def test_a_subtest_that_passes_on_a_rerun_has_passed(cell):
    ran = cell("def test_a(subtests):\n  with subtests.test(): once('a')", "--reruns", "1")
    assert (ran.verdict, ran.outcomes, ran.exit_code) == (GREEN, {"test_a": "passed"}, 0)


def test_a_plugins_own_exit_status_is_no_crash(cell):
    ran = cell("def test_a(): once('a')", "--reruns", "1", "--fail-on-flaky")
    assert ran.verdict == ("failed", "pytest-failed")


def test_the_tests_that_depend_on_a_flaky_test_run(cell, project):
    project.write("test_data.py", "import pytest\n@pytest.mark.dependency(name='data')\ndef test_data(): pass")
    tests = """
@pytest.mark.dependency(name="train")
def test_train(): once("train")
@pytest.mark.dependency(depends=["data", "train"], scope="session")
def test_evaluate(): assert 0
"""
    ran = cell(tests, retries=1)
    assert ran.outcomes == {"test_data": "passed", "test_train": "passed", "test_evaluate": "failed"}


def test_a_flaky_test_is_retried_with_the_tests_that_it_depends_on(cell):
    tests = """
@pytest.mark.dependency()
def test_data(): pass
@pytest.mark.dependency(depends=["test_data"])
def test_train(): once("train")
"""
    ran = cell(tests, retries=1)
    assert (ran.verdict, bool(ran.cases["test_train"].flaky)) == (GREEN, True)


def test_a_flaky_test_that_depends_on_another_is_retried_with_it(cell, project):
    depends = "@pytest.mark.dependency(depends=['a'], scope='session')"
    project.write("test_later.py", f"{PRELUDE}{depends}\ndef test_b(): once('b')")
    assert cell("@pytest.mark.dependency(name='a')\ndef test_a(): once('a')", retries=1).verdict == GREEN


def test_a_test_that_a_retry_reaches_first_has_the_tests_that_it_depends_on(cell):
    tests = """
@pytest.mark.dependency()
def test_data(): pass
def test_flaky(): once("flaky")
@pytest.mark.dependency(depends=["test_data"])
def test_evaluate(): assert 0
"""
    assert cell(tests, "-x", retries=1).outcomes["test_evaluate"] == "failed"


@pytest.mark.parametrize("version", ["oldest"])
def test_a_retry_follows_when_an_old_xdist_stops_in_the_middle_of_a_test(cell):
    tests = "@pytest.fixture\ndef slow():\n  yield\n  time.sleep(0.3)\ndef test_a(slow): once('a')\ndef test_b(): pass"
    assert cell(tests, "-x", workers="1", retries=1).verdict == GREEN


@pytest.mark.parametrize(("stale", "verdict"), [(False, GREEN), (True, ("failed", "pytest-failed"))])
def test_syrupy_fails_a_retried_session_only_for_a_stale_snapshot(cell, project, stale, verdict):
    names = ["test_a", "test_flaky", "test_removed"] if stale else ["test_a", "test_flaky"]
    snapshots = "".join(f"# name: {name}\n  1\n# ---\n" for name in names)
    project.write("__snapshots__/test_it.ambr", "# serializer version: 1\n" + snapshots)
    tests = "def test_a(snapshot): assert snapshot == 1\ndef test_flaky(snapshot): once('a'); assert snapshot == 1"
    ran = cell(tests, retries=1)
    assert (ran.verdict, bool(ran.cases["test_flaky"].flaky)) == (verdict, True)


@pytest.mark.parametrize(
    ("version", "options", "unused", "verdict"),
    [
        ("oldest", [], "", GREEN),
        ("newest", [], "", GREEN),
        ("newest", ["-x"], "", GREEN),
        ("newest", [], "def c():\n  pass", ("failed", "pytest-failed")),
    ],
)
def test_the_coverage_of_all_tries_decides(cell, project, options, unused, verdict):
    project.write("lib.py", f"def a():\n  pass\ndef b():\n  pass\n{unused}")
    tests = "import lib\ndef test_a(): lib.a()\ndef test_b(): once('b'); lib.b()"
    assert cell(tests, "--cov=lib", "--cov-fail-under=95", *options, retries=1).verdict == verdict


# Stands in for the cards: just what the GPU check touches.
TORCH = """
import types
class Tensor:
    __matmul__ = __add__ = sum = lambda self, *_: self
    item = lambda self: 1024
def ones(*shape, device): return Tensor()
cuda = types.SimpleNamespace(init=lambda: None, device_count=lambda: 2)
"""


def test_the_coverage_of_both_passes_of_per_gpu_decides(cell, project):
    project.write("site/torch.py", TORCH)
    project.write("lib.py", "def a():\n  pass\ndef b():\n  pass")
    tests = "import lib\ndef test_a(): lib.a()\n@pytest.mark.gpus(2)\ndef test_b(): lib.b()"
    settings = {"framework": "torch", "gpus": ["GPU-a", "GPU-b"], "workers": "per-gpu"}
    assert cell(tests, "--cov=lib", "--cov-fail-under=100", **settings).verdict == GREEN
