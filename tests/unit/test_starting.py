"""init, the schema, completion and the examples."""

import configparser
import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest

from dlc_matrix.cli.completion import completions
from dlc_matrix.matrix.schema import matrix_schema
from support.matrices import cells
from support.project import CHECKOUT

EXAMPLES = sorted(CHECKOUT.glob("examples/*.toml"))


def initialised(project, *flags):
    project.cli("init", *flags)
    text = (project.root / "matrix.toml").read_text()
    assert cells(text)
    return tomllib.loads(text)


def test_init_takes_the_ends_of_what_the_project_allows_and_no_fallback(project):
    project.write("tests/test_it.py", "import os, torch\nimport numpy as np\nfrom sklearn import metrics\nimport scipy")
    project.write(
        "pyproject.toml",
        """
        [project]
        name = "mine"
        requires-python = ">=3.9,<3.12"
        dependencies = ["torch>=2.4,<2.9", "transformers>=4.45"]
        optional-dependencies = { dev = ["ruff"], test = ["pytest", "SciPy"] }
        """,
    )
    assert initialised(project) == {
        "defaults": {
            "project": ".[test]",
            "tests": ["tests"],
            "packages": {"numpy": "latest", "scikit-learn": "latest"},
        },
        "matrix": [{"python": "3.11", "torch": ["2.4.1", "2.8.0"], "transformers": ["4.45.2", "latest"]}],
    }


def test_init_reads_requirement_files_and_turns_on_what_is_asked(project):
    project.write("requirements.txt", "torch==2.8.0")
    project.write("requirements-test.txt", "pytest")
    assert initialised(project, "--substitutes", "--without-gpu", "cpu") == {
        "defaults": {
            "requirements": ["requirements.txt", "requirements-test.txt"],
            "without-gpu": "cpu",
            "substitutes": True,
        },
        "matrix": [{"python": "3.12", "torch": ["2.8.0"]}],
    }


def test_init_overwrites_nothing(project):
    tox = project.write("tox.ini", "[testenv]\ncommands = pytest")
    initialised(project)
    assert tox.read_text().startswith("[testenv]\ncommands = pytest\n")
    parsed = configparser.ConfigParser(interpolation=None)
    parsed.read(tox)
    assert parsed["testenv:matrix"]["commands"] == "dlc-matrix run {posargs}"

    before, matrix = tox.read_text(), project.matrix("# mine")
    assert "overwrites nothing" in project.cli("init", exits=2).stderr
    project.cli("init", "-f", "gpu.toml")
    assert (tox.read_text(), matrix.read_text()) == (before, "# mine")


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("run --without-gpu cpu", "under [defaults]"),
        ("run tests/test_a.py", "after --"),
        ("shell --runtime venv", "bin/activate"),
    ],
)
def test_a_newcomers_slip_gets_its_own_fix(project, typed, words):
    project.matrix("[[matrix]]")
    assert words in project.cli(*typed.split(), exits=2).stderr


def test_spec_lists_what_a_glob_selects(project):
    listed = project.cli("spec", "huggingface-pytorch-training:2.1.*").stdout.splitlines()
    assert "huggingface-pytorch-training:2.1.0-transformers4.36.0-gpu-py310-cu121-ubuntu20.04" in listed


@pytest.mark.parametrize(("name", "count"), [("bitsandbytes", 16), ("peft", 6), ("torchmetrics", 3)])
def test_plan_accepts_the_examples(project, name, count):
    plan = project.cli("plan", "--all", "--json", "-f", str(CHECKOUT / f"examples/{name}.toml"))
    assert (len(json.loads(plan.stdout)["cells"]), json.loads(plan.stdout)["dropped"], plan.stderr) == (count, [], "")


@pytest.mark.parametrize("path", [CHECKOUT / "matrix.toml", *EXAMPLES], ids=lambda path: path.name)
def test_the_schema_takes_real_matrices(path):
    jsonschema.validate(tomllib.loads(path.read_text()), matrix_schema())


@pytest.mark.parametrize("table", [{"troch": "2.8"}, {"without-gpu": "no"}, {"packages": {"a": {"extra": "b"}}}])
def test_the_schema_refuses_mistakes(table):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"matrix": [table]}, matrix_schema())


def test_the_shipped_schema_is_current(project):
    assert (CHECKOUT / "matrix.schema.json").read_text() == project.cli("schema").stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("do", ["doctor"]),
        ("run --st", ["--strict"]),
        ("run --runtime ", ["docker", "venv", "host", "kubernetes"]),
        ("run --out ", []),
    ],
)
def test_completion(typed, offered):
    assert completions(typed.split(" ")) == offered


def test_bash_completes_a_cell(project):
    project.matrix('[[matrix]]\nname = "old"\npython = "3.9"')
    script = 'eval "$(dlc-matrix completion bash)"; COMP_WORDS=(dlc-matrix run ol) COMP_CWORD=2; _dlc_matrix'
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    said = subprocess.check_output(["bash", "-c", script + '; echo "${COMPREPLY[@]}"'], cwd=project.root, env=env)
    assert said == b"old old-py3.9\n"
