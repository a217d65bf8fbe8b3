"""A temporary user project, with helpers to run dlc-matrix in it and read the reports."""

import json
import os
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

from support.in_process import run_in_process
from support.junit import Report

CHECKOUT = Path(__file__).parents[2]


class Project:
    def __init__(self, root):
        self.root = root
        # Turn this off where the process itself matters: its locale, its installation, or the locks that it holds.
        self.in_process = True
        self.command = [sys.executable, "-m", "dlc_matrix"]
        root.mkdir(parents=True)

    def write(self, name, text):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    def matrix(self, text):
        return self.write("matrix.toml", text)

    def start(self, *arguments, **env):
        """Start the command as a separate process, for tests that send signals or run commands side by side."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        environment = {**os.environ, **env}
        return subprocess.Popen([*self.command, *arguments], cwd=self.root, env=environment, **pipes)

    def cli(self, *arguments, exits=0, **env):
        """Run the command with extra environment variables, and check its exit code."""
        if self.in_process:
            finished = run_in_process(arguments, self.root, env)
        else:
            process = self.start(*arguments, **env)
            stdout, stderr = process.communicate(timeout=600)
            finished = subprocess.CompletedProcess(arguments, process.returncode, stdout, stderr)
        assert finished.returncode == exits, f"exit {finished.returncode}\n{finished.stdout}\n{finished.stderr}"
        assert "Traceback" not in finished.stderr, finished.stderr
        return finished

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.root, stderr=subprocess.PIPE, text=True)

    def commit(self, tag=None):
        for arguments in (["init", "-b", "main"], ["add", "-A"], ["commit", "--allow-empty", "-m", "change"]):
            self.git(*arguments)
        if tag:
            self.git("tag", "-a", "-m", tag, tag)
        return self.git("rev-parse", "HEAD").strip()

    @property
    def lock_text(self):
        return (self.root / "matrix.lock").read_text()

    def pins(self, cell):
        [resolution] = [r for r in tomllib.loads(self.lock_text)["resolutions"] if cell in r["cells"]]
        return dict(pin.split("==") for pin in resolution["packages"])

    @property
    def results(self):
        return {cell["id"]: cell for cell in json.loads((self.root / "reports/results.json").read_text())["cells"]}

    @property
    def verdicts(self):
        return {name: (cell["status"], cell["reason"]["code"]) for name, cell in self.results.items()}

    def junit(self, cell):
        return Report((self.root / "reports/cells" / cell / "junit.xml").read_bytes())

    def log(self, cell):
        return (self.root / "reports/cells" / cell / "log.txt").read_text()
