"""Which GPUs this run may use."""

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


class _Unanswered(HostError):
    """By nvidia-smi itself, and not by whatever runs it."""


def discover_gpus(elsewhere: NvidiaSmi | None = None) -> tuple[Gpu, ...]:
    """The cards within the caller's CUDA_VISIBLE_DEVICES. Raises if one is there but cannot be used."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return ()
    try:
        cards = query_gpus(elsewhere or _here)
    except _Unanswered as problem:
        raise _unusable(problem.message) from None
    if not cards and _card_on_the_bus():
        raise _unusable("this machine has an NVIDIA card that nvidia-smi does not show; install NVIDIA's driver")
    return cards if visible is None or not cards else _within(cards, visible)


def query_gpus(run: NvidiaSmi) -> tuple[Gpu, ...]:
    try:
        reply = run(_query("index,uuid,name,driver_version,compute_cap"))
        if reply.returncode == _BAD_ARGUMENT:  # drivers up to 470 have no compute_cap
            reply = run(_query("index,uuid,name,driver_version"))
    except FileNotFoundError:
        return ()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Unanswered(ReasonCode.GPU_UNUSABLE, f"nvidia-smi does not answer ({error}); check the driver") from None
    if reply.returncode == _NO_DEVICES:
        return ()
    rows = [[field.strip() for field in line.split(",")] for line in reply.stdout.splitlines()]
    cards = tuple(Gpu(*row) for row in rows if len(row) in (4, 5) and row[1].startswith("GPU-"))
    if reply.returncode or (reply.stdout.strip() and not cards):
        said = " ".join((reply.stdout + reply.stderr).split())
        raise _Unanswered(
            ReasonCode.GPU_UNUSABLE, f"nvidia-smi failed ({said or reply.returncode}); repair or reload the driver"
        )
    return cards


def _query(fields: str) -> list[str]:
    return ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader"]


def _here(command: list[str]) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60, check=False)


def _within(cards: tuple[Gpu, ...], visible: str) -> tuple[Gpu, ...]:
    chosen = []
    for entry in filter(None, map(str.strip, visible.split(","))):
        named = [c for c in cards if entry == c.index or (entry.startswith("GPU-") and c.uuid.startswith(entry))]
        if len(named) != 1:
            # CUDA would silently hide the cards from here on, and a CPU fallback would then hide the typo.
            indexes = ", ".join(card.index for card in cards)
            raise _unusable(f'"{entry}" in CUDA_VISIBLE_DEVICES is not one whole GPU; use a UUID or one of {indexes}')
        chosen += named
    return tuple(dict.fromkeys(chosen))


def _card_on_the_bus() -> bool:
    try:
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA
            and (device / "class").read_text().startswith(_DISPLAY_CLASS)
            for device in PCI_DEVICES.iterdir()
        )
    except OSError:
        return False


def _unusable(message: str) -> HostError:
    return HostError(
        ReasonCode.GPU_UNUSABLE, f'{message}, or set CUDA_VISIBLE_DEVICES="" to run as a host without GPUs'
    )


DISABLE_DRIVER_CHECK = "NVIDIA_DISABLE_REQUIRE"
_STAR = re.escape("*")


def filter_by_model(cell: Cell, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if matches_model(cell, gpu.name))


def matches_model(cell: Cell, name: str) -> bool:
    """A number counts whole: "A10" takes an A10G, and no A100."""
    words = re.split("[ -]", cell.axes.get("gpu-model", ""))
    patterns = [rf"(?<![A-Z0-9]){re.escape(word).replace(_STAR, '.*')}(?!\d)" for word in words if word]
    return all(re.search(pattern, name.upper()) for pattern in patterns)


def find_suitable_gpus(cell: Cell, locked: LockedCell | None, gpus: Sequence[Gpu], count: int) -> tuple[Gpu, ...]:
    """The cards that the cell can use, of which there must be `count`. Before the lock, only typed versions count."""
    version, cuda = get_framework_build(cell, locked)
    if count and "toolkit-cuda" in cell.axes:
        _check_driver(cell, cell.axes["toolkit-cuda"], gpus[0].driver, "toolkit-cuda")
    if cuda in (None, CPU) or not count:
        return tuple(gpus)
    _check_driver(cell, str(cuda), gpus[0].driver, "cuda")
    # AWS compiled its own torch, so only the public wheels can be judged. The table is of those for x86_64.
    if cell.framework != "torch" or cell.image or version is None or cell.planned_platform != X86_64:
        return tuple(gpus)
    faults = {gpu: _why_unsuitable(version, str(cuda), gpu) for gpu in gpus}
    fitting = tuple(gpu for gpu, fault in faults.items() if not fault)
    if len(fitting) < count:
        raise HostError(ReasonCode.GPU_UNSUPPORTED, next(filter(None, faults.values())))
    return fitting


def get_framework_build(cell: Cell, locked: LockedCell | None) -> tuple[str | None, str | None]:
    """The framework's version and CUDA, as far as they are known."""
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


def _why_unsuitable(torch: str, cuda: str, gpu: Gpu) -> str | None:
    reported = gpu.capability if gpu.capability and gpu.capability[0].isdigit() else None  # it may read [N/A]
    capability = reported or find_compute_capability(gpu.name)
    return explain_unsupported_gpu(torch, cuda, gpu.name, capability) if capability else None
