"""Runs a cell in a virtual environment that is built from its lock."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from dlc_matrix.catalog.specs import build_dlc_environment
from dlc_matrix.catalog.tables import truncate_to_minor
from dlc_matrix.errors import HostError
from dlc_matrix.host.architecture import host_architecture, require_architecture
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import Image
from dlc_matrix.images.venv_copies import private_copy
from dlc_matrix.images.venvs import VenvBuilder
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job, Output, Runtime, Session
from dlc_matrix.runtimes.local import Environment, LocalSetup, find_container_settings, open_local_session
from dlc_matrix.util.files import cache_directory

# What a process needs to find this machine's tools and CUDA. A cell gets nothing else that `pass-env` does not name.
_KEPT = ("PATH", "HOME", "USER", "LOGNAME", "TMPDIR", "LD_LIBRARY_PATH", "CUDA_HOME", "CUDA_PATH")
_AS_IN_AN_IMAGE = {"LANG": "C.UTF-8", "LC_ALL": "C.UTF-8", "PYTHONUNBUFFERED": "1", "PIP_CONFIG_FILE": os.devnull}


class VenvRuntime(Runtime):
    name = "venv"

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        if cell.image:
            raise HostError(ReasonCode.UNSUPPORTED, "an image needs Docker; or use --runtime host from inside it")
        if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
            raise HostError(ReasonCode.UNSUPPORTED, "cells are locked for Linux with glibc; use Docker")
        require_architecture(cell, host_architecture())
        settings, system = cell.settings, _system()
        # These commands are written for root in a container, and must not run on someone's own machine.
        unmet = {"apt": " ".join(settings.apt), "setup": "; ".join(settings.setup)}
        found = [Deviation(key, value, "none") for key, value in unmet.items() if value]
        wanted = {"dlc": cell.spec and cell.spec.name, "base": settings.base, "os": cell.axes.get("os")}
        found += [Deviation(key, value, system) for key, value in wanted.items() if value and value != system]
        if toolkit := cell.axes.get("toolkit-cuda"):
            if (nvcc := _nvcc_version()) != truncate_to_minor(toolkit):
                found.append(Deviation("toolkit-cuda", toolkit, nvcc))
        elif settings.toolkit and not shutil.which("nvcc"):
            found.append(Deviation("toolkit", settings.toolkit, "none"))
        return (*found, *find_container_settings(cell))

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        return VenvBuilder(self.context.network(), self.context.cancellation).prepare_image(locked, step)

    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        ground = LocalSetup(str(cache_directory("cells")), _inherited, _environment)
        return open_local_session(ground, source, output, artifacts, self.context.cancellation)


def _system() -> str:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return "this machine"
    return release["ID"] + release.get("VERSION_ID", "")


def _nvcc_version() -> str:
    """Return the major and minor version of the nvcc on PATH, or "none"."""
    try:
        output = subprocess.run(["nvcc", "--version"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return "none"
    found = re.search(r"release (\d+\.\d+)", output)
    return found[1] if found else "none"


def _inherited(job: Job) -> dict[str, str]:
    kept = {name: os.environ[name] for name in _KEPT if name in os.environ}
    return {**kept, **_AS_IN_AN_IMAGE, **(build_dlc_environment(job.cell.spec) if job.cell.spec else {})}


@contextmanager
def _environment(job: Job) -> Iterator[Environment]:
    with private_copy(Path(job.image.tag)) as (folder, lock):
        yield Environment(f"{folder}/bin/python", (lock,))
