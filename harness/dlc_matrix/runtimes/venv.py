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
from dlc_matrix.runtimes.local import (
    TOOL_VARIABLES,
    Environment,
    LocalSetup,
    find_container_settings,
    open_local_session,
)
from dlc_matrix.util.files import cache_directory

# Other variables reach the cell only through `pass-env`.
INHERITED_VARIABLES = (*TOOL_VARIABLES, "TMPDIR")
_IMAGE_VARIABLES = {"LANG": "C.UTF-8", "LC_ALL": "C.UTF-8", "PYTHONUNBUFFERED": "1", "PIP_CONFIG_FILE": os.devnull}


class VenvRuntime(Runtime):
    name = "venv"

    def find_deviations(self, cell: Cell) -> tuple[Deviation, ...]:
        if cell.image:
            raise HostError(ReasonCode.UNSUPPORTED, "an image needs Docker; or use --runtime host from inside it")
        if sys.platform != "linux" or platform.libc_ver()[0] != "glibc":
            raise HostError(ReasonCode.UNSUPPORTED, "cells are locked for Linux with glibc; use Docker")
        require_architecture(cell, host_architecture())
        settings, system = cell.settings, _describe_os()
        # These commands are written for root in a container, and must not run on someone's own machine.
        unmet = {"apt": " ".join(settings.apt), "setup": "; ".join(settings.setup)}
        deviations = [Deviation(key, value, "none") for key, value in unmet.items() if value]
        wanted = {"dlc": cell.spec and cell.spec.name, "base": settings.base, "os": cell.axes.get("os")}
        deviations += [Deviation(key, value, system) for key, value in wanted.items() if value and value != system]
        if toolkit := cell.axes.get("toolkit-cuda"):
            if (nvcc := _find_nvcc_version()) != truncate_to_minor(toolkit):
                deviations.append(Deviation("toolkit-cuda", toolkit, nvcc))
        elif settings.toolkit and not shutil.which("nvcc"):
            deviations.append(Deviation("toolkit", settings.toolkit, "none"))
        return (*deviations, *find_container_settings(cell))

    def prepare(self, locked: LockedCell, step: Step) -> Image:
        return VenvBuilder(self.context.network(), self.context.cancellation).prepare_image(locked, step)

    def session(self, source: Path, output: Output, artifacts: Path) -> AbstractContextManager[Session]:
        setup = LocalSetup(str(cache_directory("cells")), _build_base_variables, _open_environment)
        return open_local_session(setup, source, output, artifacts, self.context.cancellation)


def _describe_os() -> str:
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return "this machine"
    return release["ID"] + release.get("VERSION_ID", "")


def _find_nvcc_version() -> str:
    """Return the major and minor version of the nvcc on PATH, or "none"."""
    try:
        output = subprocess.run(["nvcc", "--version"], capture_output=True, text=True, timeout=30, check=False).stdout
    except (OSError, subprocess.TimeoutExpired):
        return "none"
    match = re.search(r"release (\d+\.\d+)", output)
    return match[1] if match else "none"


def build_image_variables(cell: Cell) -> dict[str, str]:
    """Return the variables that the cell's image would have set."""
    return {**_IMAGE_VARIABLES, **(build_dlc_environment(cell.spec) if cell.spec else {})}


def _build_base_variables(job: Job) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    return {**inherited, **build_image_variables(job.cell)}


@contextmanager
def _open_environment(job: Job) -> Iterator[Environment]:
    with private_copy(Path(job.image.tag)) as (directory, lock):
        yield Environment(f"{directory}/bin/python", (lock,))
