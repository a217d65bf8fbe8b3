"""Runs a cell in the Python that is already there. It builds nothing, and changes nothing in that Python."""

import os
import shlex
from contextlib import AbstractContextManager
from pathlib import Path

from dlc_matrix.host.installed import installed_python
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import THIS_MACHINE, Image
from dlc_matrix.images.venvs import uv_venv
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.runtimes.local import Ground, limits_of, local_session
from dlc_matrix.runtimes.protocol import Job, Output, Session
from dlc_matrix.support.cancellation import Cancellation


class HostRuntime:
    name = "host"

    def __init__(self, cancellation: Cancellation) -> None:
        self._cancellation = cancellation

    def admit(self, cell: Cell) -> tuple[Deviation, ...]:
        return tuple(limits_of(cell))

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        python = installed_python(locked.cell.framework).executable
        return Image(locked, python, THIS_MACHINE, python, python=python)

    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        ground = Ground(None, lambda job: {**os.environ, "PYTHONUNBUFFERED": "1"}, self._overlay)
        return local_session(ground, source, output, artifacts, self._cancellation)

    def _overlay(self, job: Job, folder: Path) -> str:
        """An empty environment that sees through to the installed one."""
        below = installed_python(job.cell.framework)
        uv_venv(below.executable, folder, self._cancellation)
        [site] = folder.glob("lib/*/site-packages")
        # Named to be read last, after what the cell installs.
        (site / "zz-host.pth").write_text("".join(f"import site; site.addsitedir({path!r})\n" for path in below.sites))
        for name in ("pip", "pip3"):  # the installed ones would install below
            (folder / "bin" / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(folder))}/bin/python -m pip "$@"\n')
            (folder / "bin" / name).chmod(0o755)
        return f"{folder}/bin/python"
