"""Which GPUs this run may use."""

import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError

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


def discover(elsewhere: NvidiaSmi | None = None) -> tuple[Gpu, ...]:
    """The cards within the caller's CUDA_VISIBLE_DEVICES. Raises if one is there but cannot be used."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return ()
    try:
        cards = listed_by(elsewhere or _here)
    except _Unanswered as problem:
        raise _unusable(problem.message) from None
    if not cards and _card_on_the_bus():
        raise _unusable("this machine has an NVIDIA card that nvidia-smi does not show; install NVIDIA's driver")
    return cards if visible is None or not cards else _within(cards, visible)


def listed_by(run: NvidiaSmi) -> tuple[Gpu, ...]:
    try:
        reply = run(_query("index,uuid,name,driver_version,compute_cap"))
        if reply.returncode == _BAD_ARGUMENT:  # drivers up to 470 have no compute_cap
            reply = run(_query("index,uuid,name,driver_version"))
    except FileNotFoundError:
        return ()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Unanswered("gpu-unusable", f"nvidia-smi does not answer ({error}); check the driver") from None
    if reply.returncode == _NO_DEVICES:
        return ()
    rows = [[field.strip() for field in line.split(",")] for line in reply.stdout.splitlines()]
    cards = tuple(Gpu(*row) for row in rows if len(row) in (4, 5) and row[1].startswith("GPU-"))
    if reply.returncode or (reply.stdout.strip() and not cards):
        said = " ".join((reply.stdout + reply.stderr).split())
        raise _Unanswered(
            "gpu-unusable", f"nvidia-smi failed ({said or reply.returncode}); repair or reload the driver"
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
    return HostError("gpu-unusable", f'{message}, or set CUDA_VISIBLE_DEVICES="" to run as a host without GPUs')
