"""Tests the installed package, without the source checkout."""

import shutil
import subprocess
import sys

import pytest
from uv import find_uv_bin

from dlc_matrix.host.network import Network
from support.project import CHECKOUT, Project


@pytest.mark.parametrize("form", ["wheel", "git"])
@pytest.mark.slow
def test_an_installed_harness_runs_the_tests_of_another_project(repo, tmp_path, form, unique, discard):
    def uv(*words):
        subprocess.run([find_uv_bin(), *words], env=Network.from_environment(tmp_path).host_environment(), check=True)

    source = Project(tmp_path / "source")
    for name in (
        "harness",
        "Dockerfiles",
        ".github",
        "action.yml",
        "pyproject.toml",
        "README.md",
        "LICENSE",
        ".gitignore",
    ):
        (shutil.copytree if (CHECKOUT / name).is_dir() else shutil.copy)(CHECKOUT / name, source.root / name)
    if form == "wheel":
        uv("build", "--quiet", "--python", sys.executable, "--out-dir", tmp_path / "dist", source.root)
        [requirement] = (tmp_path / "dist").glob("*.whl")
    else:
        for words in (["init"], ["add", "."], ["commit", "-m", "All"]):
            source.git(*words)
        requirement = f"git+{source.root.as_uri()}"
    uv("venv", "--quiet", "--python", sys.executable, tmp_path / "venv")
    uv("pip", "install", "--quiet", "--python", tmp_path / "venv", requirement)
    shutil.rmtree(source.root)

    repo.in_process = False
    repo.command = [tmp_path / "venv/bin/dlc-matrix"]
    repo.write("test_it.py", "import six\ndef test_six(): assert six.PY3")
    # The unique step makes it build, with the Dockerfiles that it shipped with.
    repo.tables(f'[[matrix]]\npackages = {{ six = ["1.16.0", "1.17.0"] }}\nsetup = "echo {unique}"')
    repo.cli("init", "--github")
    assert (repo.root / ".github/actions/dlc-matrix/action.yml").read_text() == (CHECKOUT / "action.yml").read_text()
    repo.cli("run")
    for cell in repo.results.values():
        discard(cell["image"])
    assert repo.verdicts == {"six1.16.0": ("passed", "passed"), "six1.17.0": ("passed", "passed")}
    assert [repo.junit(cell).properties["six"] for cell in repo.results] == ["1.16.0", "1.17.0"]
