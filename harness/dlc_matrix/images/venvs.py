"""Builds a cell's layers into a virtual environment instead of an image."""

import dataclasses
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from filelock import FileLock

from dlc_matrix.catalog.tables import split_version
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.disk import require_disk_space
from dlc_matrix.host.network import Network
from dlc_matrix.images.builder import Log, Step
from dlc_matrix.images.image import THIS_MACHINE, Image
from dlc_matrix.images.layer_build import BuildOutput, index_variables, make_build_error, write_context
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.images.pythons import host_glibc, install_host_python, make_once
from dlc_matrix.images.venv_copies import is_unchanged, record_contents, was_edited_in_place
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.uv import find_uv
from dlc_matrix.util.concurrency import Cancellation, with_retries
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import digest

# A Python without its headers cannot compile an extension, nor run Triton.
_DESCRIBE = (
    "import os, platform, sysconfig;"
    "assert os.path.exists(sysconfig.get_path('include') + '/Python.h'); print(platform.python_version())"
)


class VenvBuilder:
    def __init__(self, network: Network, cancellation: Cancellation) -> None:
        self._network = network
        self._cancellation = cancellation

    def prepare_image(self, locked: LockedCell, step: Step) -> Image:
        network = self._network.with_indexes(locked.cell.indexes)
        python, version = find_python(locked.cell.python) or self._conda_python(locked, network, step)
        layers = [layer for layer in plan_layers(locked) if layer.dockerfile in ("packages", "source")]
        folder = cache_directory("venvs") / digest(python, version, [layer.compute_tag("") for layer in layers])

        options: list[str] = []

        def intact(venv: Path) -> bool:
            if is_unchanged(venv):
                return True
            if was_edited_in_place(venv):
                options.append("--no-cache")
            return False

        def build() -> None:
            require_disk_space(folder.parent, ["packages"])  # the rest may well be in uv's cache
            create_venv(python, folder, self._cancellation)
            for layer in layers:
                # Two uv processes would each download the same gigabytes, and keep a copy each.
                with (
                    FileLock(cache_directory("locks") / digest(layer.compute_tag(""))),
                    step(layer.title, "install") as log,
                ):
                    install = partial(self._install, layer, folder, locked, network, options, log)
                    with_retries(install, self._cancellation, log)
            record_contents(folder)

        make_once(folder, build, self._cancellation, intact)
        found = dataclasses.replace(locked, target=dataclasses.replace(locked.target, python=version))
        framework = digest(python, [layer.compute_tag("") for layer in layers if layer.kind == "framework"])
        return Image(found, str(folder), THIS_MACHINE, framework, locked.deviations, python=f"{folder}/bin/python")

    def _conda_python(self, locked: LockedCell, network: Network, step: Step) -> tuple[str, str]:
        shown = partial(step, f"Python {locked.target.python}", "install")
        return str(install_host_python(locked.target, network, self._cancellation, shown)), locked.target.python

    def _install(
        self, layer: Layer, venv: Path, locked: LockedCell, network: Network, options: list[str], log: Log
    ) -> None:
        command = [find_uv(), "pip", "install", "--python", f"{venv}/bin/python", "--no-config", "--no-deps"]
        command += ["--color", "never", "--index-strategy", "unsafe-best-match", "-r", "requirements.txt"]
        # uv's cache would hand back a wheel that was compiled against another torch.
        command += (
            ["--no-cache", *layer.arguments["OPTIONS"].split()]
            if layer.kind == "source"
            else ["--require-hashes", *options]
        )
        environment = {**network.host_environment(), **index_variables(layer, network)}
        environment["PATH"] = f"{venv}/bin{os.pathsep}{environment.get('PATH', os.defpath)}"
        with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
            write_context(layer, Path(scratch), network, self._cancellation, log)
            output = BuildOutput(log, network)
            finished = run_process(command, self._cancellation, env=environment, cwd=Path(scratch), on_line=output.add)
        if finished.code:
            raise _failure(layer, locked, output.text)


def find_python(wanted: str) -> tuple[str, str] | None:
    """The path and version of a Python that is on PATH, or among those that uv has installed."""
    command = [find_uv(), "python", "find", "--system", "--no-project", "--no-config", f"cpython@{wanted}"]
    found = subprocess.run(command, capture_output=True, text=True, check=False, cwd="/").stdout.strip()
    described = found and subprocess.run([found, "-I", "-c", _DESCRIBE], capture_output=True, text=True, check=False)
    return (os.path.realpath(found), described.stdout.strip()) if described and not described.returncode else None


def create_venv(python: str, folder: Path, cancellation: Cancellation) -> None:
    command = [find_uv(), "venv", "--relocatable", "--no-config", "--no-project", "--python", python, str(folder)]
    finished = run_process(command, cancellation)
    if finished.code:
        raise HostError("no-python", f"cannot make a virtual environment from {python}; repair it\n{finished.output}")


def _failure(layer: Layer, locked: LockedCell, output: str) -> CellError:
    if (
        "manylinux" in output
        and "Failed to build" not in output
        and split_version(host_glibc()) < split_version(locked.target.glibc)
    ):
        cause = f"the lock is for glibc {locked.target.glibc}, and this machine has {host_glibc()}"
        return HostError("unsupported", f"{cause}; use Docker, or set an older os\n{output}")
    return make_build_error(layer, output, on_host=True)
