"""Finds the GPUs of this machine, and decides which of them a cell can use."""

import os
import re
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.incell.gpu_setup import add_driver_paths
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode

PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
# nvidia-smi's exit codes.
_BAD_ARGUMENT, _NO_DEVICES, _NO_DRIVER, _NO_LIBRARY, _OTHER_ERROR = 2, 6, 9, 12, 255
_FIELDS = "index,uuid,name,driver_version,compute_mode"
_LOST_GPU = re.compile("Unable to determine the device handle|GPU is lost", re.I)


@dataclass(frozen=True)
class Gpu:
    index: str
    uuid: str
    name: str
    driver: str
    capability: str | None = None
    compute_mode: str = "Default"

    @property
    def is_exclusive(self) -> bool:
        """Whether only one process at a time can use it."""
        return self.compute_mode.startswith("Exclusive")

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.uuid})"


NvidiaSmi = Callable[[list[str]], subprocess.CompletedProcess[str]]
Warn = Callable[[str], None]


class _NvidiaSmiError(HostError):
    """nvidia-smi itself failed, rather than the container or pod that ran it."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(ReasonCode.GPU_UNUSABLE, message)
        # Without a driver, nvidia-smi 535 in a container reports only an unknown error.
        self.may_lack_gpus = exit_code in (_NO_DRIVER, _NO_LIBRARY, _OTHER_ERROR) and not _LOST_GPU.search(message)


def discover_gpus(remote: NvidiaSmi | None = None, warn: Warn = lambda _: None) -> tuple[Gpu, ...]:
    """Return the working GPUs that CUDA_VISIBLE_DEVICES allows, and warn about the others.

    Raise HostError if there are GPUs, but none is usable.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip() in ("", "-1"):
        return ()
    problems: list[str] = []
    try:
        gpus = query_gpus(remote or _run_locally, problems.append)
    except _NvidiaSmiError as error:
        # Many machine images have nvidia-smi, whether or not the machine has a GPU.
        if error.may_lack_gpus and not remote and not _has_nvidia_pci_device():
            return ()
        raise _make_unusable_error(error.message) from None
    if not gpus and _has_nvidia_pci_device():
        raise _make_unusable_error(
            "this machine has an NVIDIA GPU that nvidia-smi does not show; install NVIDIA's driver"
        )
    if visible is not None and gpus:
        gpus = _select_visible(gpus, visible, problems)
    prohibited = [gpu for gpu in gpus if gpu.compute_mode == "Prohibited"]
    problems += [
        f"{gpu} is left out, as its compute mode is Prohibited; {suggest_default_mode(gpu)}" for gpu in prohibited
    ]
    gpus = tuple(gpu for gpu in gpus if gpu not in prohibited)
    if problems and not gpus:
        raise _make_unusable_error(problems[-1])
    for problem in problems:
        warn(problem)
    return gpus


def suggest_default_mode(gpu: Gpu) -> str:
    return f"run `sudo nvidia-smi -i {gpu.index} -c DEFAULT`"


def list_mode_warnings(gpus: Sequence[Gpu]) -> list[str]:
    """Return one warning if any of the GPUs is in exclusive-process mode."""
    exclusive = [gpu for gpu in gpus if gpu.is_exclusive]
    if not exclusive:
        return []
    return [
        f"GPU {', '.join(gpu.index for gpu in exclusive)}: in exclusive-process mode, tests fail if two processes "
        f"use one GPU, as with `workers` or a launcher; to allow that, {suggest_default_mode(exclusive[0])}"
    ]


def query_gpus(run: NvidiaSmi, warn: Warn = lambda _: None) -> tuple[Gpu, ...]:
    """Return the GPUs that nvidia-smi can describe. Its exit code does not say whether there are any."""
    try:
        finished = _query(run)
        gpus, complaints = _parse_listing(finished)
        if not gpus and _LOST_GPU.search(complaints):
            # Some drivers give up at a lost GPU, but still list the others and answer questions about them.
            uuids = re.findall(r"\(UUID: (GPU-[\w-]+)\)", run(["nvidia-smi", "-L"]).stdout)
            gpus = tuple(gpu for uuid in uuids for gpu in _parse_listing(_query(run, f"--id={uuid}"))[0])
    except FileNotFoundError:
        return ()
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _NvidiaSmiError(f"nvidia-smi does not answer ({error}); check the driver") from None
    if finished.returncode == _NO_DEVICES and not gpus and not _LOST_GPU.search(complaints):
        return ()
    if complaints and not gpus:
        raise _NvidiaSmiError(f"nvidia-smi failed ({complaints}); repair or reload the driver", finished.returncode)
    if complaints:
        warn(f"nvidia-smi reports a problem ({complaints}), so a GPU may be missing; reset that GPU or reboot")
    return gpus


def _query(run: NvidiaSmi, *options: str) -> subprocess.CompletedProcess[str]:
    finished = run(["nvidia-smi", f"--query-gpu={_FIELDS},compute_cap", "--format=csv,noheader", *options])
    if finished.returncode == _BAD_ARGUMENT:  # drivers up to 470 have no compute_cap
        finished = run(["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader", *options])
    return finished


def _parse_listing(finished: subprocess.CompletedProcess[str]) -> tuple[tuple[Gpu, ...], str]:
    """Return the GPUs, and whatever else nvidia-smi said, on one line."""
    gpus, complaints = [], []
    for line in finished.stdout.splitlines():
        row = [field.strip() for field in line.split(",")]
        if len(row) in (5, 6) and row[1].startswith("GPU-"):
            index, uuid, name, driver, mode, *capability = row
            gpus.append(Gpu(index, uuid, name, driver, capability[0] if capability else None, mode))
        else:
            complaints.append(line)
    if finished.returncode or _LOST_GPU.search(finished.stderr):
        complaints.append(finished.stderr)
    text = " ".join(" ".join(complaints).split())
    return tuple(gpus), text or (f"exit code {finished.returncode}" if finished.returncode else "")


def _run_locally(command: list[str]) -> subprocess.CompletedProcess[str]:
    environment = add_driver_paths(os.environ)
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace", timeout=60, check=False
    )


def _select_visible(gpus: tuple[Gpu, ...], visible: str, problems: list[str]) -> tuple[Gpu, ...]:
    """If there are already `problems`, an unknown entry may name a lost GPU, and is added to them."""
    chosen = []
    for entry in filter(None, map(str.strip, visible.split(","))):
        named = [gpu for gpu in gpus if entry == gpu.index or (entry.startswith("GPU-") and gpu.uuid.startswith(entry))]
        if not named and problems:
            problems.append(f'nvidia-smi does not list "{entry}" of CUDA_VISIBLE_DEVICES; reset that GPU or reboot')
        elif len(named) != 1:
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
