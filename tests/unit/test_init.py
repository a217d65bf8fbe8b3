"""`init` on the layouts that ML projects use. These tests use the real uv and a package index on loopback."""

import configparser
import json
import re
import tomllib
from datetime import UTC, datetime, timedelta

import pytest

from dlc_matrix.errors import UsageError
from dlc_matrix.host import network
from dlc_matrix.locking import chooser
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.init import init
from dlc_matrix.workflows.project import Project as Matrix
from support.index import closed_port
from support.project import Project
from support.results import cell, passed, write_run

pytestmark = pytest.mark.usefixtures("only_this_index", "releases")

BUILD = '[build-system]\nrequires = ["setuptools"]\nbuild-backend = "setuptools.build_meta"\n'


def months_ago(count):
    return (datetime.now(UTC) - timedelta(days=30 * count)).date().isoformat()


@pytest.fixture
def releases(index, monkeypatch):
    monkeypatch.setattr(chooser, "find_newest_python", lambda target, *_: f"{target.python}.9")
    monkeypatch.setenv("CONDA_CHANNEL_ALIAS", f"{index.root}/conda")
    monkeypatch.setattr(network, "PYTORCH_INDEX", f"http://127.0.0.1:{closed_port()}")
    index.add("six", "1.15.0", "1.16.0", "1.17.0")
    for version, age in {"1.24.0": 48, "1.26.4": 34, "2.0.0": 14, "2.3.0": 2}.items():
        index.add("numpy", version, day=months_ago(age))
    for version, age in {"2.1.0": 40, "2.4.0": 20, "2.4.1": 19, "2.6.0": 14, "2.8.0": 2}.items():
        index.add("torch", version, day=months_ago(age))
    for version, age in {"4.41.0": 30, "4.45.0": 14, "4.46.0": 1}.items():
        index.add("transformers", version, day=months_ago(age))


def library(project, *dependencies, python=">=3.11", more="", tests="", code=""):
    project.write(
        "pyproject.toml",
        f'{BUILD}[project]\nname = "demo"\nversion = "1"\nrequires-python = "{python}"\n'
        f"dependencies = {json.dumps(dependencies)}\n{more}",
    )
    project.write("src/demo/__init__.py", code)
    project.write("tests/test_demo.py", tests)


class Start:
    """The output of `init`, the files that it wrote, and the locked cells of its matrix."""

    def __init__(self, project, **asked):
        self.file = project.root / "matrix.toml"
        self.output = "\n".join(init(self.file, asked, Cancellation()))
        self.text = self.file.read_text()
        self.defaults = tomllib.loads(self.text)["defaults"]

    @property
    def plan(self):
        return Matrix(self.file, Cancellation()).plan(Selection(), UpdatePolicy.MISSING)

    def versions(self, *names):
        plan = self.plan
        cells = [{"python": cell.python, **plan.locker.lock(cell).versions} for cell in plan.cells]
        found = [tuple(cell.get(name) for name in names) for cell in cells]
        return [one[0] for one in found] if len(names) == 1 else found


def test_a_warning_names_the_test_files_that_the_matrix_leaves_out(project):
    library(project)
    project.write("src/demo/test_inner.py", "")
    assert "warning: `tests` leaves out src/demo/test_inner.py; to run everything" in Start(project).output


@pytest.mark.parametrize("listed", [False, True])
def test_a_flat_layout_is_installed_despite_old_reports_and_warned_about_them(project, listed):
    packages = '[tool.setuptools]\npackages = ["demo"]' if listed else ""
    project.write("pyproject.toml", f'{BUILD}[project]\nname = "demo"\nversion = "1"\n{packages}')
    project.write("demo/__init__.py", "")
    write_run(project.root / "reports", cell({}, passed()))
    start = Start(project)
    assert start.defaults["project"] == "."
    assert ("setuptools will take the reports directory for a package" in start.output) is not listed


class TestDependencies:
    def test_an_extra_that_tox_installs_is_not_listed_as_unused(self, project):
        library(project, more='[project.optional-dependencies]\ncompat = ["six"]\narrays = ["numpy"]')
        project.write("tox.ini", "[tox]\nenvlist = py311\n[testenv]\nextras = compat\ncommands = pytest")
        assert "# Also declared, and not installed in the cells: .[arrays].\n" in Start(project).text

    def test_a_git_source_replaces_the_indexs_package(self, project, tmp_path):
        fork = package_in_git(tmp_path, "six")
        library(project, "six", more=f'[tool.uv.sources]\nsix = {{ git = "{fork}", branch = "main" }}')
        assert Start(project).versions("six") == ["0.5", "0.5"]

    def test_an_override_lifts_a_bound(self, project, index):
        index.add("requests", "2.25.1", requires=["idna<3"])
        index.add("idna", "2.10", "3.7")
        library(project, "requests==2.25.1", more='[tool.uv]\noverride-dependencies = ["idna==3.7"]')
        assert set(Start(project).versions("requests", "idna")) == {("2.25.1", "3.7")}

    @pytest.mark.parametrize(
        ("file", "text"),
        [
            (
                "hatch.toml",
                '[envs.docs]\ndependencies = ["six==1.15.0"]\n[envs.test]\ndependencies = ["pytest", "six==1.16.0"]',
            ),
            ("tox.toml", '[env_run_base]\ndeps = ["pytest", "six==1.16.0"]'),
            ("tox.ini", "[testenv]\ndeps = six==1.16.0\ncommands = pytest"),
            ("requirements/test.txt", "six==1.16.0"),
            ("requirements-dev.txt", "six==1.16.0"),
        ],
    )
    def test_the_tests_dependencies_are_installed(self, project, file, text):
        library(project)
        project.write(file, text)
        assert Start(project).versions("six") == ["1.16.0", "1.16.0"]

    def test_a_poetry_group(self, project):
        project.write(
            "pyproject.toml",
            '[build-system]\nrequires = ["poetry-core"]\nbuild-backend = "poetry.core.masonry.api"\n'
            '[tool.poetry]\nname = "demo"\nversion = "1"\n[tool.poetry.dependencies]\npython = "^3.11"\n'
            '[tool.poetry.group.test.dependencies]\nsix = "~1.16"',
        )
        project.write("demo/__init__.py", "")
        assert Start(project).versions("python", "six") == [("3.11", "1.16.0"), ("3.12", "1.16.0")]

    def test_a_conda_environment(self, project):
        names = "[python=3.11, pytorch=2.4, pytorch-cuda=12.1, numpy=1.26, pip, {pip: [six==1.16.0]}]"
        project.write("environment.yml", f"dependencies: {names}")
        project.write("tests/test_demo.py", "")
        start = Start(project, substitutes=True)
        assert {cell.cuda for cell in start.plan.cells} == {"12.1"}
        assert start.versions("python", "torch") == [("3.11", "2.4.0"), ("3.11", "2.4.1")]
        assert set(start.versions("numpy", "six")) == {("1.26.4", "1.16.0")}

    def test_a_bare_git_url(self, project, tmp_path):
        project.write("requirements.txt", f"six==1.16.0\ngit+{package_in_git(tmp_path, 'example-layers')}@main")
        assert set(Start(project).versions("six", "example-layers")) == {("1.16.0", "0.5")}

    def test_an_extra_index(self, project, index):
        index.add("example-kernels", "1.0", at="inhouse")
        project.write("requirements.txt", f"--extra-index-url {index.root}/inhouse\nsix==1.16.0\nexample-kernels==1.0")
        assert set(Start(project).versions("six", "example-kernels")) == {("1.16.0", "1.0")}

    @pytest.mark.parametrize(("pin", "cuda"), [("2.4.1+cu121", "12.1"), ("2.6.0+cu118", "11.8")])
    def test_a_cuda_suffix_becomes_the_cuda_axis(self, project, pin, cuda):
        project.write("requirements.txt", f"torch=={pin}\nsix==1.16.0")
        start = Start(project, substitutes=True)
        assert [cell.cuda for cell in start.plan.cells] == [cuda, cuda]
        assert set(start.versions("torch")) == {pin.partition("+")[0]}

    def test_a_flat_application_is_not_installed(self, project):
        project.write("pyproject.toml", '[project]\nname = "app"\nversion = "1"\ndependencies = ["six==1.16.0"]')
        for name in ("train.py", "models/net.py", "configs/base.py", "serving/api.py"):
            project.write(name, "")
        project.write("tests/test_demo.py", "import train, six\nfrom models import net")
        start = Start(project)
        assert start.defaults == {"requirements": ["pyproject.toml"], "tests": ["tests"]}
        assert "the tests import" not in start.output

    def test_a_broad_development_extra_gives_only_what_the_tests_import(self, project, index):
        index.add("sphinx", "7.0")
        library(project, more='optional-dependencies.dev = ["sphinx", "six<1.17"]', tests="import six")
        assert set(Start(project).versions("six", "sphinx")) == {("1.16.0", None)}

    def test_the_extra_that_conftest_needs_is_added(self, project, index):
        index.add("skeletons", "1.0")
        extras = '{ test = ["pytest"], distill = ["torch", "skeletons"], other = ["six"] }'
        library(project, more=f"optional-dependencies = {extras}", code="import skeletons")
        project.write("tests/conftest.py", "import torch\nimport demo")
        assert Start(project).defaults["project"] == ".[test,distill]"

    def test_groups_that_cannot_be_installed_together(self, project):
        library(project, more='optional-dependencies.test = ["six==1.16.0"]')
        project.write("requirements-test.txt", "six==1.15.0")
        start = Start(project)
        assert "warning: requirements-test.txt is left out" in start.output
        assert set(start.versions("six")) == {"1.16.0"}

    def test_an_unknown_import_is_named_and_never_guessed(self, project, index):
        index.add("helpers", "1.0")
        library(project, tests="import helpers")
        start = Start(project)
        assert "warning: the tests import helpers, and no package" in start.output
        assert set(start.versions("helpers")) == {None}

    def test_code_that_imports_pkg_resources_gets_a_setuptools_that_has_it(self, project, index):
        index.add("setuptools", "80.9.0", "84.0.0")
        library(project, code="import pkg_resources", tests="import demo")
        assert set(Start(project).versions("setuptools")) == {"80.9.0"}

    def test_an_unreachable_url_in_an_unused_file_is_ignored(self, project):
        project.write("requirements.txt", "six==1.16.0")
        project.write("requirements-extras.txt", f"git+http://127.0.0.1:{closed_port()}/tools")
        assert set(Start(project).versions("six")) == {"1.16.0"}

    def test_an_unreadable_file_stops_init_before_it_writes(self, project):
        project.write("requirements.txt", "six >>= 1")
        with pytest.raises(UsageError, match=r"requirements\.txt"):
            Start(project)
        assert [path.name for path in project.root.iterdir()] == ["requirements.txt"]


def package_in_git(tmp_path, name):
    repository = Project(tmp_path / "Research-Code")
    repository.write("pyproject.toml", f'[project]\nname = "{name}"\nversion = "0.5"\ndependencies = []')
    repository.commit()
    return repository.root.as_uri()


class TestVersions:
    def test_numpy_keeps_the_bound_of_an_extra(self, project):
        more = 'optional-dependencies.arrays = ["numpy>=1.24,<2"]'
        library(project, python=">=3.10,<3.13", more=more, tests="import numpy")
        assert {version[0] for version in Start(project).versions("numpy")} == {"1"}

    def test_numpy_keeps_the_bound_of_a_dependency(self, project, index):
        index.add("scipy", "1.11.4", requires=["numpy<1.28"])
        library(project, "scipy==1.11.4", tests="import numpy")
        assert Start(project).versions("numpy") == ["1.26.4", "1.26.4"]

    def test_an_old_lower_bound_gets_a_python_with_wheels_and_a_recent_cell(self, project):
        library(project, "torch>=2.1", "numpy", python=">=3.9")
        assert Start(project).versions("python", "torch", "numpy") == [
            ("3.10", "2.1.0", "1.26.4"),
            ("3.12", "2.6.0", "2.3.0"),
            ("3.12", "2.8.0", "2.3.0"),
        ]

    def test_the_matrix_follows_a_change_of_bounds(self, project):
        library(project, "torch>=2.4,<2.7")
        start = Start(project)
        assert start.versions("torch") == ["2.4.0", "2.6.0"]
        library(project, "torch>=2.6,<2.9")
        assert start.versions("torch") == ["2.6.0", "2.8.0"]

    @pytest.mark.parametrize("dependency", ["numpy>=1.26", "numpy==2.3.0", "six"])
    def test_there_are_always_two_different_cells(self, project, dependency):
        library(project, dependency, python=">=3.12")
        cells = Start(project).versions("python", "numpy")
        assert len(set(cells)) == len(cells) >= 2

    def test_a_missing_lower_bound_is_reported_as_a_guess(self, project):
        library(project, "torch>=2.4", "transformers")
        start = Start(project)
        assert start.versions("torch", "transformers") == [("2.4.0", "4.45.0"), ("2.8.0", "4.46.0")]
        assert "guess from a year ago: transformers 4.45" in " ".join(start.text.replace("#", "").split())

    def test_a_library_that_only_the_tests_need_is_not_varied(self, project):
        library(project, "torch>=2.4", more='optional-dependencies.test = ["transformers"]')
        assert Start(project).versions("transformers") == ["4.46.0", "4.46.0"]

    @pytest.mark.parametrize(("dependency", "code"), [("operators", ""), ("six", "import torch")])
    def test_an_indirect_or_imported_framework_is_varied_on_a_gpu(self, project, index, dependency, code):
        index.add("operators", "1.0", requires=["torch"])
        library(project, dependency, code=code, tests="import demo")
        start = Start(project)
        assert start.versions("torch") == ["2.6.0", "2.8.0"]
        assert [cell.gpus for cell in start.plan.cells] == ["1", "1"]

    def test_a_pinned_package_decides_the_python(self, project, index):
        for python in ("39", "310"):
            index.add("kernels", "1.0", tag=f"cp{python}-cp{python}-manylinux2014_x86_64")
            index.add("kernels", "1.0", tag=f"cp{python}-cp{python}-manylinux2014_aarch64")
        project.write("requirements.txt", "kernels==1.0")
        assert Start(project).versions("python") == ["3.9", "3.10"]


class TestOutput:
    def test_init_prints_the_versions_the_next_command_and_its_download_size(self, project, index):
        for files in index.pages.values():
            for file in files:
                file["size"] = 10**6
        library(project, "torch>=2.4")
        output = Start(project).output
        assert "2 of 2 cells can be locked:\n  oldest: Python 3.11, torch 2.4.0\n" in output
        assert output.endswith("runs the matrix, and first downloads about 6.0 MB of packages")
        assert not (project.root / "matrix.lock").exists()

    def test_a_conflict_is_reported(self, project):
        library(project, "six>=2")
        output = Start(project).output
        assert re.search(r"warning: .* locked: .*six>=2", output)
        assert "next: `dlc-matrix lock" in output

    def test_without_an_index_init_writes_a_matrix_and_warns_that_it_is_unchecked(self, project, monkeypatch):
        monkeypatch.setenv("UV_DEFAULT_INDEX", f"http://127.0.0.1:{closed_port()}")
        library(project, "timm")
        start = Start(project)
        assert "warning: no cell could be locked: " in start.output
        assert [cell.framework for cell in start.plan.cells] == ["torch", "torch"]

    def test_init_overwrites_nothing(self, project):
        tox = project.write("tox.ini", "[testenv]\ncommands = pytest")
        Start(project)
        assert tox.read_text().startswith("[testenv]\ncommands = pytest\n")
        parsed = configparser.ConfigParser(interpolation=None)
        parsed.read(tox)
        assert parsed["testenv:matrix"]["commands"] == "dlc-matrix run {posargs}"

        before, matrix = tox.read_text(), project.matrix("# mine")
        assert "overwrites nothing" in project.cli("init", exits=2).stderr
        assert "-f gpu.toml" in project.cli("init", "-f", "gpu.toml", "--substitutes").stdout
        assert (tox.read_text(), matrix.read_text()) == (before, "# mine")
        assert tomllib.loads((project.root / "gpu.toml").read_text())["defaults"]["substitutes"] is True

    @pytest.mark.parametrize(("file", "table"), [("tox.toml", ""), ("pyproject.toml", "[tool.tox]\n")])
    def test_tox_in_toml_gets_its_environment_in_toml(self, project, file, table):
        path = project.write(file, f'{table}env_list = ["py"]')
        Start(project)
        document = tomllib.loads(path.read_text())
        settings = document["tool"]["tox"] if table else document
        assert settings["env"]["matrix"]["commands"] == [["dlc-matrix", "run", {"replace": "posargs", "extend": True}]]
        assert (settings["env_list"], (project.root / "tox.ini").exists()) == (["py"], False)

    @pytest.mark.parametrize("text", ['env = { lint = { deps = ["ruff"] } }', 'legacy_tox_ini = "[tox]"'])
    def test_tox_that_cannot_be_appended_to_is_left_alone(self, project, text):
        path = project.write("pyproject.toml", f"[tool.tox]\n{text}")
        assert "to run the matrix with tox, add this" in Start(project).output
        assert path.read_text() == f"[tool.tox]\n{text}"
