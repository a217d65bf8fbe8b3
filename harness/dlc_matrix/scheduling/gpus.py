"""Finds the GPUs of this machine, and decides which of them a cell can use."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.catalog.frameworks import CPU, X86_64, find_release
from dlc_matrix.catalog.hardware import explain_unsupported_gpu, find_compute_capability, find_oldest_driver
from dlc_matrix.catalog.tables import split_version
from dlc_matrix.errors import HostError
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_BAD_ARGUMENT, _NO_DEVICES = 2, 6


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    driver: str
    capability: str | None = None


NvidiaSmi = Callable[[list[str]], subprocess.CompletedProcess[str]]


class _NvidiaSmiError(HostError):
    """nvidia-smi itself failed, rather than the container or pod that ran it."""


def discover_gpus(remote: NvidiaSmi | None = None) -> tuple[Gpu, ...]:
    """Return the GPUs that CUDA_VISIBLE_DEVICES allows. Raise HostError if a GPU is present but unusable."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return ()
    try:
        gpus = query_gpus(remote or _run_locally)
    except _NvidiaSmiError as error:
        raise _make_unusable_error(error.message) from None
    if not gpus and _has_nvidia_pci_device():
        raise _make_unusable_error(
            "this machine has an NVIDIA GPU that nvidia-smi does not show; install NVIDIA's driver"
        )
    return gpus if visible is None or not gpus else _select_visible(gpus, visible)


def query_gpus(run: NvidiaSmi) -> tuple[Gpu, ...]:
    try:
        finished = run(_build_query("index,uuid,name,driver_version,compute_cap"))
        if finished.returncode == _BAD_ARGUMENT:  # drivers up to 470 have no compute_cap
            finished = run(_build_query("index,uuid,name,driver_version"))
    except FileNotFoundError:
        return ()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NvidiaSmiError(
            ReasonCode.GPU_UNUSABLE, f"nvidia-smi does not answer ({error}); check the driver"
        ) from None
    if finished.returncode == _NO_DEVICES:
        return ()
    rows = [[field.strip() for field in line.split(",")] for line in finished.stdout.splitlines()]
    gpus = tuple(Gpu(*row) for row in rows if len(row) in (4, 5) and row[1].startswith("GPU-"))
    if finished.returncode or (finished.stdout.strip() and not gpus):
        output = " ".join((finished.stdout + finished.stderr).split())
        raise _NvidiaSmiError(
            ReasonCode.GPU_UNUSABLE, f"nvidia-smi failed ({output or finished.returncode}); repair or reload the driver"
        )
    return gpus


def _build_query(fields: str) -> list[str]:
    return ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]


def _run_locally(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)


def _select_visible(gpus: tuple[Gpu, ...], visible: str) -> tuple[Gpu, ...]:
    chosen = []
    for entry in filter(None, map(str.strip, visible.split(","))):
        named = [gpu for gpu in gpus if entry == gpu.index or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))]
        if len(named) != 1:
            # CUDA silently ignores this entry and all later ones, and a fallback to the CPU would hide the typo.
            indexes = ", ".join(gpu.index for gpu in gpus)
            raise _make_unusable_error(
                f'"{entry}" in CUDA_VISIBLE_DEVICES is not one whole GPU; use a UUID or one of {indexes}'
            )
        chosen += named
    return tuple(dict.fromkeys(chosen))


def _has_nvidia_pci_device() -> bool:
    try:
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def _make_unusable_error(message: str) -> HostError:
    return HostError(
        ReasonCode.GPU_UNUSABLE, f'{message}, or set CUDA_VISIBLE_DEVICES="" to run as a host without GPUs'
    )


DISABLE_DRIVER_CHECK = "NVIDIA_DISABLE_REQUIRE"
_STAR = re.escape("*")


def filter_by_model(cell: Cell, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if matches_model(cell, gpu.name))


def matches_model(cell: Cell, name: str) -> bool:
    """Tell whether a GPU's name fits `gpu-model`. Numbers match whole, so "A10" matches an A10G but not an A100."""
    words = re.split("[ -]", cell.axes.get("gpu-model", ""))
    patterns = [rf"(?<![A-Z0-9]){re.escape(word).replace(_STAR, '.*')}(?!\d)" for word in words if word]
    return all(re.search(pattern, name.upper()) for pattern in patterns)


def find_suitable_gpus(cell: Cell, locked: LockedCell | None, gpus: Sequence[Gpu], count: int) -> tuple[Gpu, ...]:
    """Return the GPUs that the cell can use. Raise HostError if there are fewer than `count`.

    Until the cell is locked, only the versions that the matrix states are checked.
    """
    version, cuda = get_framework_build(cell, locked)
    if count and "toolkit-cuda" in cell.axes:
        _check_driver(cell, cell.axes["toolkit-cuda"], gpus[0].driver, "toolkit-cuda")
    if cuda in (None, CPU) or not count:
        return tuple(gpus)
    _check_driver(cell, str(cuda), gpus[0].driver, "cuda")
    # The table of supported GPUs covers only torch's public x86_64 wheels. An image may have another build.
    if cell.framework != "torch" or cell.image or version is None or cell.planned_platform != X86_64:
        return tuple(gpus)
    reasons = {gpu: _explain_unsuitable(version, str(cuda), gpu) for gpu in gpus}
    suitable = tuple(gpu for gpu, reason in reasons.items() if not reason)
    if len(suitable) < count:
        raise HostError(ReasonCode.GPU_UNSUPPORTED, next(filter(None, reasons.values())))
    return suitable


def get_framework_build(cell: Cell, locked: LockedCell | None) -> tuple[str | None, str | None]:
    """Return the framework's version and its CUDA version. Each is None if it is not known yet."""
    if locked and not cell.image:
        return locked.versions.get(cell.framework or "", "").partition("+")[0] or None, locked.cuda
    wanted = cell.packages.get(cell.framework or "")
    version = (wanted.exact or wanted.minor) if wanted else None
    release = None if cell.image else find_release(cell.framework, version, cell.planned_platform)
    return version, cell.cuda or (release.default_cuda if release else None)


def _check_driver(cell: Cell, cuda: str, driver: str, axis: str) -> None:
    oldest = find_oldest_driver(cuda)
    waived = cell.env.get(DISABLE_DRIVER_CHECK, os.environ.get(DISABLE_DRIVER_CHECK, "")).lower() in ("1", "t", "true")
    if oldest and not waived and driver.replace(".", "").isdigit() and split_version(driver) < split_version(oldest):
        raise HostError(
            ReasonCode.DRIVER_TOO_OLD,
            f"CUDA {cuda} needs NVIDIA driver {oldest} or later, and this host has {driver}; upgrade the driver, "
            f"choose an older {axis}, or set {DISABLE_DRIVER_CHECK}=1 if the image has forward-compatibility libraries",
        )


def _explain_unsuitable(torch: str, cuda: str, gpu: Gpu) -> str | None:
    reported = gpu.capability if gpu.capability and gpu.capability[0].isdigit() else None  # it may read [N/A]
    capability = reported or find_compute_capability(gpu.name)
    return explain_unsupported_gpu(torch, cuda, gpu.name, capability) if capability else None
