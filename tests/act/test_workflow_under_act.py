"""Runs the workflow that `init --github` writes under act, directly on this machine. Use `scripts/tox -e act`.

GitHub's own actions are replaced by shell scripts, so that nothing is downloaded from GitHub.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

# For each action, its inputs and the script that replaces it. An input is passed as the variable of the same name.
STAND_INS = {
    "checkout": (["ref", "persist-credentials"], 'git clone --quiet "$REPOSITORY" "$GITHUB_WORKSPACE"'),
    "upload-artifact": (
        ["name", "path", "if-no-files-found", "overwrite", "compression-level"],
        'cp -rT "$path" "$ARTIFACTS/$name"',
    ),
    "download-artifact": (
        ["name", "pattern", "path", "merge-multiple"],
        'for found in "$ARTIFACTS"/${name:-$pattern}; do cp -rT "$found" "$path"; done',
    ),
    "cache/restore": (["path", "key", "restore-keys"], "true"),
    "cache/save": (["path", "key"], "true"),
    "setup-python": (["python-version"], 'test -x "$NEW_PYTHON"; echo "python-path=$NEW_PYTHON" >> "$GITHUB_OUTPUT"'),
}
TABLES = """
[[matrix]]
env = { N = [1, 2] }
runs-on = ["self-hosted"]
[[override]]
when = { env = { N = 1 } }
runs-on = ["self-hosted", "big"]
"""


def write_stand_in(directory, inputs, script):
    variables = {name.replace("-", "_"): f"${{{{ inputs.{name} }}}}" for name in inputs}
    action = {
        "name": directory.name,
        "description": "A stand-in",
        "inputs": {name: {"description": name} for name in inputs},
        "outputs": {"python-path": {"description": "", "value": "${{ steps.only.outputs.python-path }}"}},
        "runs": {"using": "composite", "steps": [{"id": "only", "shell": "bash", "env": variables, "run": script}]},
    }
    directory.mkdir(parents=True)
    (directory / "action.yml").write_text(yaml.safe_dump(action))


@pytest.fixture
def act(project, base, built, tmp_path):
    """A function that runs the workflow for a push. The runner's python3 is 3.10, as on Ubuntu 22.04."""
    prefix = Path(os.environ["ACT_PREFIX"])
    project.matrix(f'[defaults]\nbase = "{base}"\n{TABLES}')
    shutil.copy(built.root / "matrix.lock", project.root)
    project.write("test_it.py", "import os\ndef test_n(): assert os.environ['N'] == '1'")
    project.commit()
    project.cli("init", "--github")
    project.commit()
    project.git("remote", "add", "origin", "https://github.com/us/ours")

    command = [prefix / "bin/act", "push", "--no-cache-server", "--action-offline-mode", "--container-daemon-socket=-"]
    command += [f"--action-cache-path={tmp_path}/act", "-Pubuntu-latest=-self-hosted", "-Pself-hosted=-self-hosted"]
    sources = "".join(path.read_text() for path in project.root.glob(".github/**/*.yml"))
    for name, commit in set(re.findall(r"uses: actions/([\w/-]+)@(\w+)", sources)):
        write_stand_in(tmp_path / "actions" / name, *STAND_INS[name])
        repository = f"actions/{name.partition('/')[0]}"
        command.append(f"--local-repository={repository}@{commit}={tmp_path / repository}")

    for directory in ("bin", "artifacts"):
        (tmp_path / directory).mkdir()
    for name in ("python3", "python3.11", "python3.12", "python3.13", "python3.14"):
        (tmp_path / "bin" / name).symlink_to(prefix / "bin/python3.10")

    def run(new_python):
        variables = {"REPOSITORY": project.root, "ARTIFACTS": tmp_path / "artifacts", "NEW_PYTHON": new_python}
        environment = {**os.environ, "PATH": f"{tmp_path}/bin:{os.environ['PATH']}", "ACT_DISABLE_VERSION_CHECK": "1"}
        return subprocess.run(
            [*command, *(f"--env={name}={value}" for name, value in variables.items())],
            cwd=project.root,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )

    return run


def test_the_workflow_gives_a_verdict_on_a_runner_with_an_old_python(act, tmp_path):
    finished = act(os.path.realpath(sys.executable))
    results = tmp_path / "artifacts/matrix-reports/results.json"
    assert results.exists(), finished.stdout
    verdicts = {cell["id"]: cell["status"] for cell in json.loads(results.read_text())["cells"]}
    assert verdicts == {"N-1": "passed", "N-2": "failed"}, finished.stdout
    assert len(list(tmp_path.glob("artifacts/matrix-shard-*"))) == 2
    assert finished.returncode == 1


def test_a_runner_for_which_no_python_can_be_downloaded_is_told_what_to_install(act):
    finished = act("/missing")
    assert "install Python 3.11 or later with its venv module" in finished.stdout
    assert finished.returncode == 1
