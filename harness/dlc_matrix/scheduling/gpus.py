"""Finds the GPUs of this machine, and decides which of them a cell can use."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError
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


_STAR = re.escape("*")


def filter_by_model(cell: Cell, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if matches_model(cell, gpu.name))


def matches_model(cell: Cell, name: str) -> bool:
    """Tell whether a GPU's name fits `gpu-model`. Numbers match whole, so "A10" matches an A10G but not an A100."""
    words = re.split("[ -]", cell.axes.get("gpu-model", ""))
    patterns = [rf"(?<![A-Z0-9]){re.escape(word).replace(_STAR, '.*')}(?!\d)" for word in words if word]
    return all(re.search(pattern, name.upper()) for pattern in patterns)
