"""Installs the bundle into temporary environments, and runs commands before a deadline."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TextIO

from bundle import BUNDLE, CHECKOUT, TEST_TOOLS

_DESCRIBE_PYTHON = """
import importlib.util, json, sys
names = [name for name in ("torch", "transformers", "accelerate") if importlib.util.find_spec(name)]
print(json.dumps({"has": names, "sites": [path for path in sys.path if path.endswith("-packages")]}))
"""
_STOP_SECONDS = 10


class Skipped(Exception):
    """The step cannot run on this machine, or there is no time left for it."""


class StepFailed(Exception):
    """dlc-matrix did not behave as it should."""


class Machine:
    def __init__(self, scratch: Path, out: Path, log: TextIO, deadline: float) -> None:
        self.scratch = scratch
        self.out = out
        self.harness_python = scratch / "harness/bin/python"
        self.gpus: list[str] = []  # the UUIDs that `nvidia-smi -L` lists
        self._log = log
        self._deadline = deadline
        self._packages: list[str] = []
        self._cell_python = scratch / "cells/bin/python"
        driver = ["/usr/local/nvidia/bin", "/usr/lib/wsl/lib"]
        self._nvidia_smi = shutil.which("nvidia-smi", path=os.pathsep.join([*os.get_exec_path(), *driver]))
        self._environment = {
            **os.environ,
            "PATH": os.pathsep.join([str(self._cell_python.parent), *os.get_exec_path(), "/usr/local/cuda/bin"]),
            "DLC_MATRIX_CACHE": str(scratch / "cache"),
            "TORCH_EXTENSIONS_DIR": str(scratch / "extensions"),
            "HF_HUB_OFFLINE": "1",
        }

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def set_up(self) -> None:
        """Create one environment for the harness and one for the cells. The machine's own Python is not changed."""
        with ThreadPoolExecutor() as pool:
            for future in [pool.submit(self._set_up_harness), pool.submit(self._set_up_cells)]:
                future.result()
        if self._nvidia_smi and os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
            self.gpus = re.findall(r"UUID: (GPU-[\w-]+)", self.run_nvidia_smi(["-L"]).stdout)

    def _set_up_harness(self) -> None:
        site = self._create_environment(sys.executable, self.harness_python)
        (site / "checkout.pth").write_text(f"{CHECKOUT / 'harness'}\n", encoding="utf-8")
        self._install(self.harness_python, "-r", BUNDLE / "harness.txt")

    def _set_up_cells(self) -> None:
        """The cells use the machine's packages, and the bundle supplies only those that are missing."""
        for python in filter(None, [shutil.which("python3"), shutil.which("python"), sys.executable]):
            found = self.run([python, "-c", _DESCRIBE_PYTHON])
            if not found.returncode and "torch" in json.loads(found.stdout)["has"]:
                break
        description = json.loads(found.stdout)
        self._packages = description["has"]
        lines = "".join(f"import site; site.addsitedir({path!r})\n" for path in description["sites"])
        (self._create_environment(python, self._cell_python) / "zz-machine.pth").write_text(lines, encoding="utf-8")
        self._install(self._cell_python, *TEST_TOOLS)

    def _create_environment(self, base: str, python: Path) -> Path:
        self.check([base, "-m", "venv", "--without-pip", python.parents[1]])
        [site] = python.parents[1].glob("lib/*/site-packages")
        return site

    def _install(self, python: Path, *requirements: str | Path) -> None:
        [pip] = BUNDLE.glob("pip-*.whl")
        options = ["--isolated", "--quiet", "--no-index", "--no-compile", "--find-links", BUNDLE]
        self.check([python, pip / "pip", "install", *options, *requirements])

    def install_deepspeed(self) -> None:
        self._install(self._cell_python, "deepspeed", "setuptools")
        # The machine may have the ninja package without having its program on PATH.
        if not shutil.which("ninja", path=self._environment["PATH"]):
            self._install(self._cell_python, "--ignore-installed", "ninja")

    def require(self, *packages: str, gpu: bool = False) -> None:
        if gpu and not self.gpus:
            raise Skipped("it needs a GPU")
        if missing := [name for name in packages if name not in self._packages]:
            raise Skipped(f"it needs {' and '.join(missing)}, which the bundle has no room for")

    def run_nvidia_smi(self, arguments: Sequence[str]) -> subprocess.CompletedProcess[str]:
        if not self._nvidia_smi:
            raise Skipped("there is no nvidia-smi")
        libraries = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), "/usr/local/nvidia/lib64"]))
        return self.run([self._nvidia_smi, *arguments], env={"LD_LIBRARY_PATH": libraries})

    def write_project(self, name: str, table: str, tests: str = "") -> Path:
        root = self.scratch / "projects" / name
        root.mkdir(parents=True)
        (root / "matrix.toml").write_text(f"[[matrix]]\n{table}\n", encoding="utf-8")
        (root / "pytest.ini").write_text("[pytest]\n", encoding="utf-8")
        (root / "test_gpu.py").write_text(tests, encoding="utf-8")
        return root

    def run_harness(self, root: Path, *arguments: str, env: Mapping[str, str] = {}) -> subprocess.CompletedProcess[str]:
        return self.run([self.harness_python, "-m", "dlc_matrix", *arguments], root, env)

    def run_matrix(self, root: Path, env: Mapping[str, str] = {}) -> dict[str, Any]:
        """Run the project's matrix on the host runtime, and return its results.json."""
        finished = self.run_harness(root, "run", "--runtime", "host", env=env)
        if not (results := root / "reports/results.json").exists():
            raise StepFailed(f"the run wrote no results: {_get_last_line(finished)}")
        return json.loads(results.read_text(encoding="utf-8"))

    def check(self, command: Sequence[str | Path]) -> str:
        finished = self.run(command)
        if finished.returncode:
            raise StepFailed(_get_last_line(finished))
        return finished.stdout

    def run(
        self, command: Sequence[str | Path], directory: Path | None = None, env: Mapping[str, str] = {}
    ) -> subprocess.CompletedProcess[str]:
        """Log the command and its output. At the deadline, stop it and raise Skipped."""
        out_of_time = Skipped("the time ran out; run this step in a call of its own")
        if self.seconds_left <= 0:
            raise out_of_time
        # Files instead of pipes, which a process that the command leaves behind could hold open.
        with (
            tempfile.TemporaryFile("w+", errors="replace") as out,
            tempfile.TemporaryFile("w+", errors="replace") as err,
        ):
            environment = {**self._environment, **env}
            process = subprocess.Popen(command, cwd=directory or self.scratch, env=environment, stdout=out, stderr=err)
            try:
                process.wait(self.seconds_left)
            except subprocess.TimeoutExpired:
                raise out_of_time from None
            finally:
                _stop(process)
                out.seek(0)
                err.seek(0)
                finished = subprocess.CompletedProcess(command, process.returncode, out.read(), err.read())
                self._log.write(f"$ {shlex.join(map(str, command))}\n{finished.stdout}{finished.stderr}\n")
        return finished


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Ask first, so that dlc-matrix can stop its cells and write its reports."""
    process.terminate()
    try:
        process.wait(_STOP_SECONDS)
    except subprocess.TimeoutExpired:
        process.kill()


def _get_last_line(finished: subprocess.CompletedProcess[str]) -> str:
    return (finished.stderr.strip() or finished.stdout.strip() or f"exit code {finished.returncode}").splitlines()[-1]
