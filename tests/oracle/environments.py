"""The oldest and the newest pytest, each with the plugins, as the harness builds them from matrix.lock."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# Only what a process needs, so that the settings of the pytest that runs these tests reach no suite.
ENVIRONMENT = {"PATH": os.defpath, "LANG": "C.UTF-8", "LC_ALL": "C.UTF-8"}


def build_environments():
    command = [sys.executable, "-m", "dlc_matrix", "build", "--runtime", "venv", "--locked"]
    built = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True, check=False)
    assert built.returncode == 0, built.stdout + built.stderr
    folders = dict(line.split(maxsplit=1) for line in built.stdout.splitlines())
    return {cell.partition("-")[0]: f"{folder}/bin/python" for cell, folder in folders.items()}


class ForkServer:
    """Runs a command of one Python as `run_process` does, but faster."""

    def __init__(self, python):
        reading, writing = os.pipe()
        self._process = subprocess.Popen(
            [python, "-u", Path(__file__).with_name("fork_server.py"), str(writing)],
            env=ENVIRONMENT,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[writing],
            text=True,
        )
        os.close(writing)
        self._answers = os.fdopen(reading)

    def run(self, command, cwd, env):
        with tempfile.NamedTemporaryFile() as stdout, tempfile.NamedTemporaryFile() as stderr:
            request = {"arguments": command[1:], "cwd": cwd, "env": env, "stdout": stdout.name, "stderr": stderr.name}
            self._process.stdin.write(json.dumps(request, default=str) + "\n")
            self._process.stdin.flush()
            code = int(self._answers.readline())
            return subprocess.CompletedProcess(command, code, stdout.read(), stderr.read())

    def close(self):
        self._process.communicate()
        self._answers.close()
