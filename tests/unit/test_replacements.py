"""--with, from the argument to the plan. tests/runtimes/test_with.py runs cells with it."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlc_matrix.errors import UsageError
from dlc_matrix.host.checkouts import commit_directory
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.replacements import parse_replacements
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.project import Project as Loaded
from support.project import Project


def plan_with(project, matrix, *arguments):
    loaded = Loaded(project.matrix(matrix), Cancellation())
    return loaded.plan(Selection(), UpdatePolicy.NOTHING, replacements=parse_replacements(arguments))


@pytest.mark.parametrize(
    ("argument", "normalised"),
    [
        ("six=1.16.0", "six=1.16.0"),
        (" Six == 1.16.0", "six=1.16.0"),
        ("six==1.16", "six==1.16"),
        ("six=1.16", "six=1.16"),
        ("six>=1.15,<2", "six>=1.15,<2"),
        ("six=>=1.15", "six>=1.15"),
        ("six=<2", "six<2"),
        ("Flash_Attn[B, a]=Latest", "flash-attn[a,b]=latest"),
        ("pytorch=nightly", "torch=nightly"),
        ("six @ git+https://example.com/six@main", "six=git+https://example.com/six@main"),
        ("six=../six", "six=../six"),
        ("python=py313", "python=3.13"),
        ("cuda=cu128", "cuda=12.8"),
    ],
)
def test_each_form_of_the_argument_is_parsed(argument, normalised):
    [replacement] = parse_replacements([argument])
    assert str(replacement) == normalised
    assert parse_replacements([normalised]) == (replacement,)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["six"], "expected NAME=VERSION"),
        (["six="], "expected NAME=VERSION"),
        (["six=latset"], 'did you mean "latest"'),
        (["six=1.15.0", "Six=1.16.0"], "gives both six=1.15.0 and six=1.16.0"),
        (["gpus=2"], "change this in the matrix"),
        (["torch=../pytorch"], "hours to build"),
        (["six=https://example.com/six"], "git+https://"),
        (["six=git+https://me:secret@example.com/six"], "credential helper"),
    ],
)
def test_invalid_input_is_rejected(arguments, message):
    with pytest.raises(UsageError) as error:
        parse_replacements(arguments)
    assert message in str(error.value)
    assert "secret" not in str(error.value)


def test_conditions_see_the_new_version_and_cannot_change_it(project):
    [cell] = plan_with(
        project,
        """
        [[matrix]]
        packages = { six = [{ version = "1.15.0", extras = "a" }] }
        [[override]]
        when = { six = "<1.16" }
        retries = 1
        [[override]]
        when = { six = ">=1.16" }
        workers = 2
        packages = { six = { version = "1.10.0", extras = "a" } }
        """,
        "six=1.17.0",
    ).cells
    assert (cell.id, cell.axes["six"], cell.get_options("six").extras) == ("six1.15.0", "1.17.0", ("a",))
    assert (cell.settings.retries, cell.settings.workers) == (0, "2")


def test_cells_that_cannot_exist_are_dropped_and_duplicates_are_named(project):
    matrix = '[[matrix]]\npython = ["3.8", "3.11"]\ntorch = ["2.1.0", "2.2.0"]'
    plan = plan_with(project, matrix, "torch=2.8.0")
    assert [cell.id for cell in plan.cells] == ["torch2.1.0-py3.11", "torch2.2.0-py3.11"]
    assert [entry.cell.id for entry in plan.dropped] == ["torch2.1.0-py3.8", "torch2.2.0-py3.8"]
    assert "makes torch2.1.0-py3.11 and torch2.2.0-py3.11 the same" in plan.warnings[-1]
    with pytest.raises(UsageError, match="no selected cell can exist with --with torch=1"):
        plan_with(project, matrix, "torch=1.4.0", "python=3.12")
    with pytest.raises(UsageError, match="a cell can have only one framework"):
        plan_with(project, matrix, "tensorflow=2.19.0")


def test_a_gate_keeps_its_baseline(project):
    matrix = """
        [[matrix]]
        python = ["3.11", "3.12"]
        packages = { six = ["1.15.0", "1.16.0"] }
        gates = [{ metric = "loss", drift = 0.1, baseline = { python = "3.11" } }]
    """
    plain, replaced = (plan_with(project, matrix, *arguments).cells for arguments in ([], ["six=1.17.0"]))
    assert [cell.settings.gates for cell in replaced] == [cell.settings.gates for cell in plain]


def test_the_command_line_applies_a_replacement(project):
    project.matrix('[[matrix]]\npackages = { six = ["1.15.0"] }')
    [cell] = json.loads(project.cli("plan", "--json", "--with", "six=1.16.0").stdout)["cells"]
    assert cell == {"id": "six1.15.0", "axes": {"six": "1.16.0"}}
    assert 'the matrix has six = "1.15.0"' in project.cli("plan", "--with", "six=1.16.0").stdout
    assert "never changes the lock" in project.cli("lock", "--with", "six=1.16.0", exits=2).stderr
    assert "takes no --with" in project.cli("run", "--runtime", "host", "--with", "six=1", exits=2).stderr
    assert "../six is not a directory" in project.cli("plan", "--with", "six=../six", exits=2).stderr
    assert "no pyproject.toml or setup.py" in project.cli("plan", "--with", "six=.", exits=2).stderr


def test_a_directory_is_committed_as_it_is_now_and_is_only_read(tmp_path):
    upstream = Project(tmp_path / "up stream")
    upstream.write(".gitignore", "build/")
    upstream.write("lib/module.py", "committed")
    upstream.commit(tag="v1.0")
    for name in ("lib/module.py", "lib/new.py", "lib/build/ignored.py"):
        upstream.write(name, "changed")
    state = upstream.git("status", "--porcelain"), upstream.git("for-each-ref")
    source = commit_directory(upstream.root / "lib")
    assert source.subdirectory == "lib"
    assert commit_directory(upstream.root / "lib") == source
    assert (upstream.git("status", "--porcelain"), upstream.git("for-each-ref")) == state

    clone = Project(tmp_path / "clone")
    clone.git("clone", source.repository, ".")
    clone.git("checkout", source.revision)
    assert clone.git("ls-files").split() == [".gitignore", "lib/module.py", "lib/new.py"]
    assert (clone.root / "lib/module.py").read_text() == "changed"
    assert clone.git("describe").startswith("v1.0-1-g")

    (upstream.root / "lib/new.py").unlink()
    assert commit_directory(upstream.root / "lib") != source


def test_two_runs_in_one_process_can_copy_the_same_directory(project, monkeypatch, tmp_path):
    monkeypatch.setenv("DLC_MATRIX_CACHE", str(tmp_path / "cache"))
    project.write("pyproject.toml", "")
    with ThreadPoolExecutor(6) as pool:
        sources = set(pool.map(commit_directory, [project.root] * 6))
    assert sources == {commit_directory(project.root)}
