"""scripts/programs.py, with which the long tox environments get the programs that they need."""

import subprocess
import sys

from support.project import CHECKOUT


def require(directory, apt_get, *programs):
    scripts = {"apt-get": apt_get, "sudo": 'shift 2; exec "$@"'}
    for name, script in scripts.items():
        (directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (directory / name).chmod(0o755)
    command = [sys.executable, CHECKOUT / "scripts/programs.py", *programs]
    return subprocess.run(command, env={"PATH": str(directory)}, capture_output=True, text=True, check=False)


def test_a_missing_program_is_installed(tmp_path):
    finished = require(tmp_path, f'case "$*" in *install*gcc) /bin/cp "$0" {tmp_path}/cc;; esac', "cc")
    assert (finished.returncode, finished.stderr) == (0, "installing gcc\n")


def test_a_program_that_cannot_be_installed_is_named_with_its_package(tmp_path):
    finished = require(tmp_path, "exit 100", "docker-registry", "cc", "apt-get")
    assert finished.returncode == 3
    assert "docker-registry, cc; on Debian or Ubuntu, run `sudo apt-get install docker-registry gcc`" in finished.stderr
