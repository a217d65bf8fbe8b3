"""Reports and bisections that start from the release in which a missing name was removed or added."""

import json

import pytest

from support.memory_runtime import PYTHON, ScriptedTest

VERSIONS = [f"1.{minor}.0" for minor in range(16)]
REMOVED = VERSIONS.index("1.11.0")
TRACEBACK = 'Traceback (most recent call last):\n  File "train.py", line {}, in <module>\n    {}\n{}'
NO_NAME = TRACEBACK.format(
    12,
    "from lib import AdamW",
    "ImportError: cannot import name 'AdamW' from 'lib' (/venv/lib/python3.11/site-packages/lib/__init__.py)",
)
NO_KEYWORD = TRACEBACK.format(
    2, "Trainer(new=1)", "TypeError: Trainer.__init__() got an unexpected keyword argument 'new'"
)


@pytest.fixture(autouse=True)
def lib(project, index, memory):
    """Publish a package that trades AdamW for a new keyword in 1.11.0, and fail the cells from then on."""
    trainer = "class Trainer:\n    def __init__(self, {}): pass"
    index.add("lib", *VERSIONS[:REMOVED], files={"lib/__init__.py": "AdamW = 1", "lib/loop.py": trainer.format("a")})
    index.add("lib", *VERSIONS[REMOVED:], files={"lib/__init__.py": "", "lib/loop.py": trainer.format("new")})
    fail_from(memory, REMOVED, NO_NAME)
    write_matrix(project, '"latest"')


def write_matrix(project, versions):
    project.matrix(f'[[matrix]]\npython = "{PYTHON}"\npackages = {{ lib = {versions} }}')


def fail_from(memory, first, message):
    def tests(job):
        fails = VERSIONS.index(job.locked.versions["lib"]) >= first
        return [ScriptedTest("test_it", "failed", message) if fails else ScriptedTest("test_it")]

    memory.tests = tests


def run(project, **env):
    return project.cli("run", "--runtime", "memory", exits=1, **env).stdout


def bisect(project, *arguments):
    found = json.loads(project.cli("bisect", "--runtime", "memory", "--json", *arguments).stdout)
    [culprit] = found["culprits"]
    return culprit["first_bad"], [trial["label"].removeprefix("lib ") for trial in found["trials"]]


def test_every_report_says_when_the_name_was_removed(project):
    sentence = "`lib.AdamW` was removed in 1.11.0; this cell has 1.15.0; it is used at train.py:12; use `lib<1.11`."
    assert sentence in run(project)
    [cell] = project.results.values()
    assert cell["diagnosis"]["cause"] == sentence
    for name in ("summary.md", "index.html"):
        assert "was removed in 1.11.0; this cell has 1.15.0" in (project.root / "reports" / name).read_text()


def test_a_merged_report_keeps_the_sentence_without_asking_the_index(project, index):
    write_matrix(project, '["1.0.0", "1.12.0", "1.15.0"]')
    run(project)
    index.requests.clear()
    printed = project.cli("report", "reports", "--out", "merged", exits=1).stdout
    assert "was removed in 1.11.0; these cells have 1.12.0 to 1.15.0;" in printed
    assert not index.requests


def test_the_project_s_imports_show_whose_keyword_is_missing(project, memory):
    project.write("train.py", "from lib.loop import Trainer\nTrainer(new=1)")
    write_matrix(project, '"1.3.0"')
    fail_from(memory, 0, NO_KEYWORD)
    assert (
        "`lib.loop.Trainer(new=)` was added in 1.11.0; this cell has 1.3.0; it is used at train.py:2; use `lib>=1.11`."
        in run(project)
    )


@pytest.mark.parametrize("case", ["the release has the name", "no release has the name", "no network", "offline"])
def test_nothing_is_claimed_without_evidence(project, memory, index, case):
    write_matrix(project, '"1.3.0"' if case == "the release has the name" else '"1.15.0"')
    fail_from(memory, 0, NO_NAME.replace("AdamW", "Typo") if case == "no release has the name" else NO_NAME)
    project.cli("lock")
    if case == "no network":
        index.login = "nobody:knows"
    printed = run(project, **({"UV_OFFLINE": "1"} if case == "offline" else {}))
    assert "which was moved, removed or not yet added" in printed
    assert "was removed in" not in printed


def test_bisect_confirms_the_removal_in_four_runs_after_the_ends(project):
    confirmation = ["1.10.0", "1.11.0", "1.10.0 (repeated)", "1.11.0 (repeated)"]
    assert bisect(project, "--package", "lib", "--good", "1.0.0") == ("1.11.0", ["1.0.0", "1.15.0", *confirmation])


def test_bisect_goes_on_if_the_tests_broke_before_the_removal(project, memory):
    fail_from(memory, 4, NO_NAME)
    assert bisect(project, "--package", "lib", "--good", "1.0.0")[0] == "1.4.0"


def test_bisect_takes_the_package_and_the_good_release_from_the_last_run(project):
    assert "give --good" in project.cli("bisect", "--runtime", "memory", exits=2).stderr
    run(project)
    assert bisect(project) == ("1.11.0", ["1.10.0", "1.15.0", "1.11.0", "1.10.0 (repeated)", "1.11.0 (repeated)"])
