"""Runs a cell in a Python that is already installed. It builds nothing, and changes nothing in that Python."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.installed import find_installed_python
from dlc_matrix.host.locks import this_run
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import THIS_MACHINE, Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job, Output, Runtime, Session
from dlc_matrix.runtimes.local import Environment, LocalSetup, find_container_settings, open_local_session
from dlc_matrix.runtimes.payload import list_install_commands
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.processes import run_process


class HostRuntime(Runtime):
    name = "host"

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        return tuple(find_container_settings(cell))

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        python = find_installed_python(locked.cell.framework).executable
        return Image(locked, python, THIS_MACHINE, python, python=python)

    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        setup = LocalSetup(None, lambda job: {**os.environ, "PYTHONUNBUFFERED": "1"}, self._open_environment)
        return open_local_session(setup, source, output, artifacts, self.context.cancellation)

    @contextmanager
    def _open_environment(self, job: Job) -> Iterator[Environment]:
        settings = job.cell.settings
        if not (list_install_commands(job.locked) or settings.before or settings.command or settings.coverage):
            yield Environment(job.image.python)
            return
        with tempfile.TemporaryDirectory(
            prefix=this_run().prefix, dir=cache_directory("sessions"), ignore_cleanup_errors=True
        ) as directory:
            yield Environment(self._create_overlay(job, Path(directory, "env")))

    def _create_overlay(self, job: Job, directory: Path) -> str:
        """Create an empty virtual environment that can import the installed packages, and return its Python."""
        installed = find_installed_python(job.cell.framework)
        command = [installed.executable, "-m", "venv", "--without-pip", str(directory)]
        if (result := run_process(command, self.context.cancellation)).code:
            message = (
                f"cannot create a virtual environment with {installed.executable}; repair that Python installation"
            )
            raise HostError(ReasonCode.NO_PYTHON, f"{message}\n{result.output}")
        [site] = directory.glob("lib/*/site-packages")
        # .pth files are read in alphabetical order, and what the cell installs must come first.
        (site / "zz-host.pth").write_text(
            "".join(f"import site; site.addsitedir({path!r})\n" for path in installed.sites)
        )
        for name in ("pip", "pip3"):  # the existing scripts would install into the existing Python
            (directory / "bin" / name).write_text(
                f'#!/bin/sh\nexec {shlex.quote(str(directory))}/bin/python -m pip "$@"\n'
            )
            (directory / "bin" / name).chmod(0o755)
        return f"{directory}/bin/python"
