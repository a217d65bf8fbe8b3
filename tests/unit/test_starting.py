"""The schema, completion and the examples."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest

from dlc_matrix.cli.completion import list_completions
from dlc_matrix.matrix.parser import parse_matrix
from dlc_matrix.matrix.schema import build_schema
from support.project import CHECKOUT

EXAMPLES = sorted(CHECKOUT.glob("examples/*.toml"))


@pytest.mark.parametrize(
    ("typed", "words"),
    [
        ("run --without-gpu cpu", "under [defaults]"),
        ("run tests/test_a.py", "after --"),
        ("shell --runtime venv", "bin/activate"),
    ],
)
def test_common_errors_get_a_specific_fix(project, typed, words):
    project.matrix("[[matrix]]")
    assert words in project.cli(*typed.split(), exits=2).stderr


def test_spec_lists_what_a_glob_selects(project):
    listed = project.cli("spec", "huggingface-pytorch-training:2.1.*").stdout.splitlines()
    assert "huggingface-pytorch-training:2.1.0-transformers4.36.0-gpu-py310-cu121-ubuntu20.04" in listed


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_the_examples_are_valid_matrices(path):
    assert parse_matrix(path.name, path.read_bytes()).tables


@pytest.mark.parametrize("path", [CHECKOUT / "matrix.toml", *EXAMPLES], ids=lambda path: path.name)
def test_the_schema_accepts_real_matrices(path):
    jsonschema.validate(tomllib.loads(path.read_text()), build_schema())


@pytest.mark.parametrize("table", [{"troch": "2.8"}, {"without-gpu": "no"}, {"packages": {"a": {"extra": "b"}}}])
def test_the_schema_rejects_invalid_matrices(table):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"matrix": [table]}, build_schema())


def test_the_shipped_schema_is_current(project):
    assert (CHECKOUT / "matrix.schema.json").read_text() == project.cli("schema").stdout


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("do", ["doctor"]),
        ("run --st", ["--strict"]),
        ("run --runtime ", ["docker", "podman", "venv", "host", "kubernetes", "apptainer", "slurm"]),
        ("run --out ", []),
    ],
)
def test_completion_suggests_the_next_argument(typed, offered):
    assert list_completions(typed.split(" ")) == offered


def test_bash_completes_a_cell(project):
    project.matrix('[[matrix]]\nname = "old"\npython = "3.9"')
    script = 'eval "$(dlc-matrix completion bash)"; COMP_WORDS=(dlc-matrix run ol) COMP_CWORD=2; _dlc_matrix'
    env = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    said = subprocess.check_output(["bash", "-c", script + '; echo "${COMPREPLY[@]}"'], cwd=project.root, env=env)
    assert said == b"old old-py3.9\n"
