"""Takes one library through `init` and `run` as a new user would, and checks each cell against plain pytest."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import first_line
from dlc_matrix.workflows.project import Project

from .comparison import differences, read_outcomes
from .plain import pytest_arguments, run_plain
from .sources import Library, TrialError, create_repository, download

_GREEN = ("passed", "partial")


@dataclass(frozen=True)
class CellReport:
    id: str
    status: str
    counts: str
    reason: str
    differences: list[str] | None  # None if the cell has no environment to run plain pytest in

    @property
    def green(self) -> bool:
        return self.status in _GREEN


@dataclass(frozen=True)
class Trial:
    library: Library
    work: Path
    runtime: str
    pytest_args: tuple[str, ...]

    @property
    def directory(self) -> Path:
        return self.work / str(self.library)

    @property
    def repository(self) -> Path:
        return self.directory / "repository"

    def init(self) -> float:
        """Create the repository and its matrix, and return the seconds that `init` took."""
        shutil.rmtree(self.directory, ignore_errors=True)
        self.directory.mkdir(parents=True)
        create_repository(self.library, download(self.library, self.work / "downloads"), self.repository)
        started = time.monotonic()
        finished = self._dlc_matrix("init", "--without-gpu", "cpu", "--substitutes")
        if finished.returncode:
            raise TrialError(f"init exited with {finished.returncode}: {finished.stderr.strip()}")
        return time.monotonic() - started

    def run(self) -> Iterator[CellReport]:
        arguments = [*filter(None, [self.library.test]), *self.pytest_args]
        finished = self._dlc_matrix("run", "--runtime", self.runtime, "--", *arguments)
        results = self.repository / "reports/results.json"
        if not results.exists():
            raise TrialError(f"run exited with {finished.returncode}: {finished.stderr.strip()}")
        built = self._dlc_matrix("build", "--runtime", "venv")
        venvs = dict(line.split(" ", 1) for line in built.stdout.splitlines())
        for cell in json.loads(results.read_bytes())["cells"]:
            counts = ", ".join(f"{count} {outcome}" for outcome, count in cell["tests"].items() if count)
            found = self._compare(cell, venvs.get(cell["id"]))
            yield CellReport(cell["id"], cell["status"], counts, first_line(cell["reason"]["message"]), found)

    def _compare(self, result: dict[str, Any], venv: str | None) -> list[str] | None:
        in_cell = read_outcomes(self.repository / "reports/cells" / result["id"] / "junit.xml")
        if venv is None:
            return ["its virtual environment did not build, so nothing was compared"] if in_cell else None
        plan = Project(self.repository / "matrix.toml", Cancellation()).plan(Selection(), UpdatePolicy.NOTHING)
        [cell] = [cell for cell in plan.cells if cell.id == result["id"]]
        directory = self.directory / "plain" / cell.id
        arguments = [*pytest_arguments(cell.settings, self.library.test), *self.pytest_args]
        code = run_plain(plan.locker.lock(cell), Path(venv), self.repository, directory, arguments)
        plain = read_outcomes(directory / "junit.xml")
        return differences(in_cell, plain, green=result["status"] in _GREEN, plain_exit=code)

    def _dlc_matrix(self, command: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        argv = [sys.executable, "-m", "dlc_matrix", command, *arguments]
        finished = subprocess.run(argv, cwd=self.repository, capture_output=True, text=True, check=False)
        (self.directory / f"{command}.txt").write_text(finished.stderr + finished.stdout, encoding="utf-8")
        return finished
