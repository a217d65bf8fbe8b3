"""Runs a cell in the Python that is already there. It builds nothing, and changes nothing in that Python."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dlc_matrix.host.installed import find_installed_python
from dlc_matrix.host.locks import this_run
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import THIS_MACHINE, Image
from dlc_matrix.images.venvs import create_venv
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.runtimes.base import Job, Output, Runtime, Session
from dlc_matrix.runtimes.local import Environment, LocalSetup, find_container_settings, open_local_session
from dlc_matrix.runtimes.payload import list_install_commands
from dlc_matrix.util.files import cache_directory


class HostRuntime(Runtime):
    name = "host"

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        return tuple(find_container_settings(cell))

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        python = find_installed_python(locked.cell.framework).executable
        return Image(locked, python, THIS_MACHINE, python, python=python)

    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        ground = LocalSetup(None, lambda job: {**os.environ, "PYTHONUNBUFFERED": "1"}, self._environment)
        return open_local_session(ground, source, output, artifacts, self.context.cancellation)

    @contextmanager
    def _environment(self, job: Job) -> Iterator[Environment]:
        if not (list_install_commands(job.locked) or job.cell.settings.before or job.cell.settings.command):
            yield Environment(job.image.python)
            return
        with tempfile.TemporaryDirectory(
            prefix=this_run().prefix, dir=cache_directory("sessions"), ignore_cleanup_errors=True
        ) as folder:
            yield Environment(self._overlay(job, Path(folder, "env")))

    def _overlay(self, job: Job, folder: Path) -> str:
        """An empty environment that sees through to the installed one."""
        below = find_installed_python(job.cell.framework)
        create_venv(below.executable, folder, self.context.cancellation)
        [site] = folder.glob("lib/*/site-packages")
        # Named to be read last, after what the cell installs.
        (site / "zz-host.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in below.sites))
        for name in ("pip", "pip3"):  # the installed ones would install below
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(folder))}/bin/python -m pip "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        return f"{folder}/bin/python"
