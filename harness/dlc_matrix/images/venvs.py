"""Installs a cell's layers into a virtual environment instead of an image."""

import dataclasses
import itertools
import os
import subprocess
import tempfile
from functools import partial
from pathlib import Path

from dlc_matrix.catalog.tables import split_version
from dlc_matrix.engines.base import Log
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.disk import require_disk_space
from dlc_matrix.host.locks import cache_lock
from dlc_matrix.host.network import Network
from dlc_matrix.images.builder import Step
from dlc_matrix.images.image import THIS_MACHINE, Image
from dlc_matrix.images.layer_build import index_variables, make_build_error, make_line_masker, write_context
from dlc_matrix.images.layers import Layer, plan_layers
from dlc_matrix.images.pythons import create_directory_once, host_glibc, install_host_python
from dlc_matrix.images.venv_copies import is_unchanged, record_contents, was_edited_in_place
from dlc_matrix.incell.cuda_builds import has_nvcc
from dlc_matrix.locking.model import SOURCE, LockedCell
from dlc_matrix.locking.uv import find_uv
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation, with_retries
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import digest, pluralize

# This fails for a Python without its C headers, which can neither compile extensions nor run Triton.
_PRINT_VERSION = (
    "import os, platform, sysconfig;"
    "assert os.path.exists(sysconfig.get_path('include') + '/Python.h'); print(platform.python_version())"
)


class VenvBuilder:
    def __init__(self, network: Network, cancellation: Cancellation, shared: Path | None = None) -> None:
        """If other machines are to run the environments, `shared` is where they and their Pythons are kept."""
        self._shared = shared
        self._network = network
        self._cancellation = cancellation

    def prepare_image(self, locked: LockedCell, step: Step) -> Image:
        """Return the cell's environment, building it if it is missing or has been modified."""
        network = self._network.with_indexes(locked.cell.indexes)
        installed = None if self._shared else find_python(locked.cell.python)
        python, version = installed or self._install_conda_python(locked, network, step)
        layers = [layer for layer in plan_layers(locked) if layer.dockerfile in ("packages", "source")]
        if not has_nvcc(os.environ):  # This also changes the tags, so that installing nvcc causes a rebuild.
            layers = [dataclasses.replace(layer, cuda_variables={}) for layer in layers]
        directory = cache_directory("venvs", self._shared) / digest(
            python, version, [layer.compute_tag("") for layer in layers]
        )

        options: list[str] = []

        def is_intact(venv: Path) -> bool:
            if is_unchanged(venv):
                return True
            if was_edited_in_place(venv):
                options.append("--no-cache")  # uv's cache shares the edited file through a hard link.
            return False

        def build() -> None:
            require_disk_space(directory.parent, ["packages"])  # The other layers are often in uv's cache.
            create_venv(python, directory, self._cancellation)
            for group in group_layers(layers, locked):
                layer = _merge_layers(group)
                # Without the lock, two uv processes would each download and store the same large wheels.
                with cache_lock(group[0].compute_tag("")), step(layer.title, "install") as log:
                    install = partial(self._install, layer, directory, locked, network, options, log)
                    with_retries(install, self._cancellation, log)
            record_contents(directory)

        create_directory_once(directory, build, self._cancellation, is_intact)
        found = dataclasses.replace(locked, target=dataclasses.replace(locked.target, python=version))
        framework = digest(python, [layer.compute_tag("") for layer in layers if layer.kind == "framework"])
        return Image(
            found, str(directory), THIS_MACHINE, framework, locked.deviations, python=f"{directory}/bin/python"
        )

    def _install_conda_python(self, locked: LockedCell, network: Network, step: Step) -> tuple[str, str]:
        show_progress = partial(step, f"Python {locked.target.python}", "install")
        python = install_host_python(locked.target, network, self._cancellation, show_progress, self._shared)
        return str(python), locked.target.python

    def _install(
        self, layer: Layer, venv: Path, locked: LockedCell, network: Network, options: list[str], log: Log
    ) -> None:
        command = [find_uv(), "pip", "install", "--python", f"{venv}/bin/python", "--no-config", "--no-deps"]
        command += ["--color", "never", "--index-strategy", "unsafe-best-match", "-r", "requirements.txt"]
        if layer.kind == "source":
            # uv's cache could return a wheel that was compiled against another version of torch.
            command += ["--no-cache", *layer.arguments["OPTIONS"].split()]
        else:
            command += ["--require-hashes", *options]
        environment = {**network.host_environment(), **index_variables(layer, network), **layer.cuda_variables}
        environment["PATH"] = f"{venv}/bin{os.pathsep}{environment.get('PATH', os.defpath)}"
        mask = make_line_masker(network)
        lines: list[str] = []  # All are kept, because uv names the package before a long build log.

        def record(line: str) -> None:
            lines.append(mask(line))
            log(lines[-1])

        with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
            write_context(layer, Path(scratch), network, self._cancellation, log)
            result = run_process(command, self._cancellation, env=environment, cwd=Path(scratch), on_line=record)
        if result.code:
            raise _make_install_error(layer, locked, "\n".join(lines))


def group_layers(layers: list[Layer], locked: LockedCell) -> list[list[Layer]]:
    """Group the layers that one uv command can install, so that the small wheels download beside the large ones.

    If anything has to be compiled, the layers stay apart. Otherwise other cells would wait for that at the shared lock.
    """
    if any(SOURCE in pin.files or pin.git for pin in locked.pins):
        return [[layer] for layer in layers]
    return [list(group) for _, group in itertools.groupby(layers, lambda layer: layer.indexes)]


def _merge_layers(group: list[Layer]) -> Layer:
    if len(group) == 1:
        return group[0]
    requirements = "".join(layer.files["requirements.txt"] for layer in group)
    count = len(requirements.splitlines())
    framework = next((layer for layer in group if layer.kind == "framework"), None)
    title = f"{framework.title} and {pluralize(count - 1, 'package')}" if framework else pluralize(count, "package")
    return dataclasses.replace(group[0], title=title, files={"requirements.txt": requirements})


def find_python(wanted: str) -> tuple[str, str] | None:
    """Return the path and full version of a matching Python that is on PATH or was installed by uv."""
    command = [find_uv(), "python", "find", "--system", "--no-project", "--no-config", f"cpython@{wanted}"]
    found = subprocess.run(command, capture_output=True, text=True, check=False, cwd="/").stdout.strip()
    if not found:
        return None
    result = subprocess.run([found, "-I", "-c", _PRINT_VERSION], capture_output=True, text=True, check=False)
    if result.returncode:
        return None
    return os.path.realpath(found), result.stdout.strip()


def create_venv(python: str, directory: Path, cancellation: Cancellation) -> None:
    command = [find_uv(), "venv", "--relocatable", "--no-config", "--no-project", "--python", python, str(directory)]
    result = run_process(command, cancellation)
    if result.code:
        message = f"cannot create a virtual environment with {python}; repair that Python installation"
        raise HostError(ReasonCode.NO_PYTHON, f"{message}\n{result.output}")


def _make_install_error(layer: Layer, locked: LockedCell, output: str) -> CellError:
    if (
        "manylinux" in output
        and "Failed to build" not in output
        and split_version(host_glibc()) < split_version(locked.target.glibc)
    ):
        cause = f"the lock is for glibc {locked.target.glibc}, and this machine has {host_glibc()}"
        return HostError(ReasonCode.UNSUPPORTED, f"{cause}; use Docker, or set `os` to an older release\n{output}")
    return make_build_error(layer, output, on_host=True)
