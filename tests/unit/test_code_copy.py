"""The cells get the code that plain pytest would see, or the run says what they lack."""

import json
import os
import subprocess
import sys
import tarfile

import pytest

from dlc_matrix.host.pytest_files import find_configuration
from dlc_matrix.host.snapshot import select_contents, write_snapshot
from dlc_matrix.reports.ownership import find_own_paths
from support.project import Project
from support.results import cell, passed, write_run


@pytest.fixture
def copy_of(tmp_path):
    def copy(root):
        write_snapshot(
            root, select_contents(root, find_own_paths(root / "reports")), tmp_path / "code.tar", directory="code"
        )
        with tarfile.open(tmp_path / "code.tar") as tar:
            tar.extractall(tmp_path / "far/away", filter="fully_trusted")
        return tmp_path / "far/away/code"

    return copy


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def warnings_of(project, *words):
    """There is no engine, so the run ends after it has copied the code."""
    stderr = project.cli("run", *words, exits=3).stderr
    warnings = [line.removeprefix("warning: ") for line in stderr.splitlines() if line.startswith("warning: ")]
    assert [result["notes"] for result in project.results.values()] == [warnings]
    return "\n".join(warnings)


@pytest.mark.parametrize("state", ["tracked", "untracked", "no repository"])
def test_only_generated_files_in_the_reports_directory_are_left_out(project, copy_of, state):
    project.write("reports/test_totals.py", "")
    project.write("reports/cells/data.csv", "")
    if state != "no repository":
        project.commit() if state == "tracked" else project.git("init")
    write_run(project.root / "reports", cell({}, passed()))
    assert files_in(copy_of(project.root)) == ["reports/cells/data.csv", "reports/test_totals.py"]


def test_a_log_beside_the_reports_does_not_make_shards_differ(project):
    project.matrix("[[matrix]]")
    hashes = []
    for name, text in (("run.log", "first"), ("run.log", "second"), ("test_totals.py", "")):
        project.write(f"reports/{name}", text)
        project.cli("run", exits=3)
        hashes.append(json.loads((project.root / "reports/results.json").read_text())["run"]["code"])
    assert hashes[0] == hashes[1] != hashes[2]


def test_links_lead_to_the_same_content_in_the_copy(project, copy_of, tmp_path):
    inner, outside = Project(project.root / "pkg"), Project(tmp_path / "outside")
    inner.write("real/data.txt", "inside")
    project.write("fixtures/sample.txt", "in the repository")
    outside.write("test_b.py", "beside the repository")
    outside.write("suite/deep/test_c.py", "in a linked folder")
    (outside.root / "suite/loop").symlink_to(".")
    (outside.root / "suite/back.txt").symlink_to(inner.root / "real/data.txt")
    links = {
        "relative": "real",
        "absolute.txt": inner.root / "real/data.txt",
        "roundabout.txt": "../pkg/real/data.txt",
        "chain.txt": "absolute.txt",
        "fixtures": "../fixtures",
        "test_b.py": "../../outside/test_b.py",
        "suite": outside.root / "suite",
    }
    for name, target in links.items():
        (inner.root / name).symlink_to(target)
    project.commit()
    copy = copy_of(inner.root)
    read = ("relative/data.txt", "absolute.txt", "roundabout.txt", "chain.txt", "fixtures/sample.txt", "test_b.py")
    for name in (*read, "suite/deep/test_c.py", "suite/loop/loop/back.txt"):
        assert (copy / name).read_text() == (inner.root / name).read_text()
        assert (copy / name).resolve().is_relative_to(copy), name
    assert str((copy / "relative").readlink()) == "real"


def test_other_links_stay_links_and_cause_a_warning_unless_mounted(project, copy_of, tmp_path):
    (tmp_path / "private.key").write_text("private")
    (tmp_path / "datasets").mkdir()
    links = {"key": "../private.key", "data": tmp_path / "datasets", "up": "..", "dangling": "nowhere"}
    for name, target in links.items():
        (project.root / name).symlink_to(target)
    copy = copy_of(project.root)
    assert all((copy / name).is_symlink() for name in links)
    project.matrix("[[matrix]]")
    assert warnings_of(project).startswith("the cells get data, key and up as a link")
    project.matrix(f'[[matrix]]\nmounts = "{tmp_path}/datasets:{tmp_path}/datasets"')
    assert warnings_of(project).startswith("the cells get key and up as a link")


@pytest.fixture
def with_forced_files(project, tmp_path):
    """A repository and its submodule, each with a tracked and an untracked file that .gitignore matches."""
    library = Project(tmp_path / "library")
    for repository in (library, project):
        repository.write(".gitignore", "data/")
        repository.write("data/test_loader.py", "")
        repository.git("init")
        repository.git("add", "--force", "data")
        repository.commit()
    project.git("-c", "protocol.file.allow=always", "submodule", "add", str(library.root), "vendor")
    for folder in ("data", "vendor/data"):
        project.write(f"{folder}/weights.bin", "")
    return project


@pytest.mark.parametrize(
    "variables", [{}, {"GIT_TEST_ASSUME_DIFFERENT_OWNER": "1"}, {"GIT_INDEX_FILE": ".git/index", "GIT_DIR": ".git"}]
)
def test_tracked_files_are_copied_whoever_owns_the_repository(
    with_forced_files, copy_of, monkeypatch, tmp_path, variables
):
    with_forced_files.write(".git/info/exclude", "scratch.txt")
    with_forced_files.write("scratch.txt", "")
    for name, value in {**variables, "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}.items():
        monkeypatch.setenv(name, value)
    if "GIT_TEST_ASSUME_DIFFERENT_OWNER" in variables:
        with pytest.raises(subprocess.CalledProcessError):
            with_forced_files.git("status")
    expected = [".gitignore", ".gitmodules", "data/test_loader.py", "vendor/.gitignore", "vendor/data/test_loader.py"]
    assert files_in(copy_of(with_forced_files.root)) == expected


def test_without_git_a_run_that_may_lose_a_test_is_refused(with_forced_files, tmp_path):
    with_forced_files.matrix("[[matrix]]")
    stderr = with_forced_files.cli("run", exits=2, PATH=str(tmp_path / "empty")).stderr
    assert "data/test_loader.py" in stderr
    assert "git is not installed" in stderr


def test_ignored_files_that_pytest_would_use_are_named(project):
    project.write(".gitignore", "generated/\nconftest.py\nbuild/\nenv/\nscratch/")
    for name in ("conftest.py", "tests/generated/a/test_a.py", "build/test_a.py", "scratch/test_a.py"):
        project.write(name, "")
    for name in ("tests/env/pyvenv.cfg", "tests/env/lib/test_a.py"):
        project.write(name, "")
    project.commit()
    project.matrix('[[matrix]]\ntests = "tests"')
    assert warnings_of(project).startswith("the cells do not get conftest.py and tests/generated/a/test_a.py, which")
    project.matrix('[[matrix]]\ntests = "tests"\ncopy = ["conftest.py", "tests/generated"]')
    assert warnings_of(project) == ""


def test_ignored_package_data_is_named_but_build_output_is_not(project):
    project.write(".gitignore", "*.mo\n*.so\n__pycache__/\n_version.py\noutput/\nstatic/")
    for name in ("__init__.py", "locale/de.po", "locale/de.mo", "static/app.js", "tests/__init__.py"):
        project.write(f"src/demo/{name}", "")
    for name in ("_version.py", "fast.so", "removed/__pycache__/a.pyc", "tests/output/a.png"):
        project.write(f"src/demo/{name}", "")
    project.write("output/model.bin", "")
    project.commit()
    project.matrix("[[matrix]]")
    assert warnings_of(project).startswith("the cells do not get src/demo/locale/de.mo and src/demo/static, which")
    project.matrix('[[matrix]]\ncopy = ["**/*.mo", "src/demo/static/*.js"]')
    assert warnings_of(project) == ""


def test_configuration_above_the_matrix_is_named(project):
    inner = Project(project.root / "pkg")
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    project.write("conftest.py", "")
    inner.matrix("[[matrix]]")
    assert warnings_of(inner).startswith("plain pytest would use ../pytest.ini and ../conftest.py")
    inner.write("pytest.ini", "")
    assert warnings_of(inner) == ""


@pytest.mark.parametrize(
    "files",
    [
        {},
        {"setup.py": ""},
        {"pyproject.toml": ""},
        {"pyproject.toml": "", "pkg/pyproject.toml": ""},
        {"pyproject.toml": "[tool.pytest.ini_options]", "pkg/pyproject.toml": "[tool.ruff]"},
        {"setup.cfg": "[tool:pytest]", "pkg/tox.ini": "[tox]"},
        {"pytest.ini": "", "pkg/tox.ini": "[pytest]"},
    ],
)
def test_the_same_conftest_files_are_found_as_pytest_loads(project, files):
    for name, text in {**files, "conftest.py": "print('loaded the top')", "pkg/test_a.py": "def test(): pass"}.items():
        project.write(name, text)
    command = [sys.executable, "-m", "pytest", "--collect-only", "-s"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    output = subprocess.check_output(command, cwd=project.root / "pkg", text=True, env=env)
    assert (project.root / "conftest.py" in find_configuration(project.root / "pkg")) is ("loaded the top" in output)


def test_a_project_deep_in_another_repositorys_ignored_directory_is_copied_whole(project, copy_of):
    project.write(".gitignore", "build/")
    project.commit()
    root = project.write("build/pkg/test_a.py", "").parent
    assert (files_in(copy_of(root)), select_contents(root, []).git_error) == (["test_a.py"], None)


def test_a_link_to_the_reports_is_not_copied(project, copy_of, tmp_path):
    (project.root / "reports").symlink_to(write_run(tmp_path / "elsewhere", cell({}, passed())))
    assert list(copy_of(project.root).iterdir()) == []
