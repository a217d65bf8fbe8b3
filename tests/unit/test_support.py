"""`support` on the in-memory runtime, with real resolutions."""

import json

import pytest

from dlc_matrix.reports.directory import ReportDirectory
from support.memory_runtime import PYTHON, ScriptedTest

SUPPORT = ("support", "lib", "--runtime", "memory")
PYPROJECT = """\
[build-system]
requires = ["setuptools"]
build-backend = "setuptools.build_meta"
[project]
name = "app"
version = "1"
dependencies = [
    'lib>=1.2,<1.4',  # a guess
]
"""


@pytest.fixture
def repo(project, memory):
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\nproject = "."')
    project.write("pyproject.toml", PYPROJECT)
    project.write("test_it.py", "")
    return project


def set_outcomes(memory, outcomes):
    """Make test_it pass on every release of lib that `outcomes` does not name."""
    memory.tests = lambda job: [
        ScriptedTest("test_ok"),
        ScriptedTest("test_it", outcomes.get(job.locked.versions["lib"], "passed")),
    ]


def find(repo, *arguments, exits=0):
    found = json.loads(repo.cli(*SUPPORT, "--json", *arguments, exits=exits).stdout)
    return found, {release["version"]: release["status"] for release in found["tested"]}


@pytest.mark.integration
def test_it_searches_past_the_projects_bounds_and_writes_the_range(repo, memory, index):
    index.add("lib", "1.0", "1.1", "1.2", "1.3", "1.4", "1.5", "2.0", "2.1rc1")
    set_outcomes(memory, {"1.0": "failed", "1.4": "failed", "2.0": "crashed"})
    found, statuses = find(repo, "--write")
    assert (found["specifier"], found["oldest"], found["newest"]) == (">=1.1,!=1.4,<2.0", "1.1", "1.5")
    passed = dict.fromkeys(["1.1", "1.2", "1.3", "1.5"], "passed")
    assert statuses == {"1.0": "failed", "1.4": "failed", "2.0": "crashed", **passed}
    assert found["runs"] == len(memory.started)
    assert (repo.root / "pyproject.toml").read_text() == PYPROJECT.replace(">=1.2,<1.4", ">=1.1,!=1.4,<2.0")
    assert not (repo.root / "matrix.lock").exists()
    assert not (repo.root / "reports/results.json").exists()


def test_an_untestable_release_is_excluded_although_it_was_never_chosen_to_run(repo, memory, index):
    index.add("lib", "1.2", "1.3", "1.5", "1.6", "1.7", "1.8")
    index.add("lib", "1.4.1", requires=["pytest>=99"])
    index.add("lib", "1.4", "1.4.2")
    index.add("lib", "1.9", python=">=3.99")
    found, statuses = find(repo, "--checks", "1")
    assert found["specifier"] == ">=1.2,!=1.4.1,<1.9"
    assert [release["version"] for release in found["untestable"]] == ["1.4.1", "1.9"]
    assert found["assumed"]
    assert sorted([*statuses, *found["assumed"]]) == ["1.2", "1.3", "1.4", "1.4.2", "1.5", "1.6", "1.7", "1.8"]
    assert len(memory.started) == len(statuses)


def test_each_check_runs_one_more_release_inside_the_range(repo, memory, index):
    index.add("lib", *(f"1.{minor}" for minor in range(2, 20)))
    ends, checked = (find(repo, "--checks", count)[0] for count in "02")
    assert ends["specifier"] == checked["specifier"] == ">=1.2"
    assert len(checked["assumed"]) == len(ends["assumed"]) - 2


def test_a_compiled_package_needs_a_wheel(repo, memory, index):
    index.add("lib", "1.2", tag="cp38-cp38-manylinux2014_x86_64.manylinux2014_aarch64")
    index.add("lib", "1.3", tag="cp38-abi3-manylinux2014_x86_64.manylinux2014_aarch64")
    printed = repo.cli(*SUPPORT).stdout
    assert printed.startswith("lib>=1.3\n")
    assert "1.2: has no wheel for Python" in printed


def test_a_release_that_skips_the_tests_is_not_supported_even_if_it_runs_first(repo, memory, index):
    index.add("lib", "1.2", "1.3")
    set_outcomes(memory, {"1.3": "skipped"})
    found, statuses = find(repo)
    assert (found["specifier"], statuses) == (">=1.2,<1.3", {"1.2": "passed", "1.3": "skipped"})
    assert find(repo, "--allow-skips")[0]["specifier"] == ">=1.2"


def test_a_failure_that_does_not_repeat_is_called_flaky(repo, memory, index):
    index.add("lib", "1.2", "1.3")
    first_outcomes = {"1.2": "failed"}
    memory.tests = lambda job: [ScriptedTest("test_it", first_outcomes.pop(job.locked.versions["lib"], "passed"))]
    found, statuses = find(repo)
    assert (found["specifier"], statuses) == (">=1.3", {"1.2": "flaky", "1.3": "passed"})


def test_a_second_search_does_not_replace_the_steps_of_one_in_progress(repo, memory, index):
    index.add("lib", "1.2")
    with ReportDirectory(repo.root / "reports/support").locked():
        assert "another run is writing" in repo.cli(*SUPPORT, exits=2).stderr
    assert not memory.started


def test_nothing_is_written_if_no_release_passes(repo, memory, index):
    index.add("lib", "1.1", "1.2", "1.3")
    memory.tests = lambda job: [ScriptedTest("test_it", "failed")]
    finished = repo.cli(*SUPPORT, "--json", "--write", exits=1)
    found = json.loads(finished.stdout)
    assert (found["specifier"], found["oldest"], len(found["tested"])) == (None, None, 3)
    assert "no release has passed test_it.py::test_it so far" in finished.stderr
    assert (repo.root / "pyproject.toml").read_text() == PYPROJECT


def test_overrides_follow_each_release_and_a_partial_pass_is_named(project, memory, index):
    index.add("lib", "1.0", "1.1", "2.0", "3.0")
    project.matrix(f"""
        [[matrix]]
        python = "{PYTHON}"
        packages.lib = ["1.1", "2.0"]
        gpus = 1
        without-gpu = "cpu"
        [[override]]
        when = {{ packages.lib = "<2" }}
        env.LEGACY = "1"
    """)
    memory.tests = lambda job: [
        ScriptedTest(
            "test_it", "passed" if ("LEGACY" in job.cell.env) == (job.locked.versions["lib"] < "2") else "failed"
        )
    ]
    found, statuses = find(project, "--within", ">=1.1,<3", "--every-release")
    assert (found["specifier"], statuses) == (">=1.1,<3.0", {"1.1": "partial", "2.0": "partial"})
    assert any("partial" in caveat for caveat in found["caveats"])
    assert [caveat for caveat in found["caveats"] if "bound" in caveat] == [
        "The lower bound is only where the search ends: 1.0 was not run, and may pass too.",
        "The upper bound is only where the search ends: 3.0 was not run, and may pass too.",
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["lib>=1"], "a range goes after --within"),
        (["lib", "--within", "1.2"], "expected a specifier"),
        (["lib", "--within", ">7"], "it has 1.2 to 1.2"),
        (["libb"], 'does not install libb; did you mean "lib"?'),
        (["python"], "not a package on an index"),
        (["pytest", "--write"], "found no requirement on pytest"),
    ],
)
def test_bad_input_is_refused_before_any_run(repo, memory, index, arguments, message):
    index.add("lib", "1.2")
    assert message in repo.cli("support", "--runtime", "memory", *arguments, exits=2).stderr
    assert not memory.started
