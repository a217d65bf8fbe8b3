"""Whether this host's cards and driver can run a cell."""

import os
import re
from collections.abc import Sequence

from dlc_matrix.catalog.frameworks import CPU, X86_64, release_of
from dlc_matrix.catalog.hardware import capability_of, oldest_driver, why_no_code
from dlc_matrix.catalog.tables import numbers
from dlc_matrix.errors import HostError
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.scheduling.gpus import Gpu

WAIVER = "NVIDIA_DISABLE_REQUIRE"
_STAR = re.escape("*")


def of_model(cell: Cell, gpus: Sequence[Gpu]) -> tuple[Gpu, ...]:
    return tuple(gpu for gpu in gpus if is_of_model(cell, gpu.name))


def is_of_model(cell: Cell, name: str) -> bool:
    """A number counts whole: "A10" takes an A10G, and no A100."""
    words = re.split("[ -]", cell.axes.get("gpu-model", ""))
    patterns = [rf"(?<![A-Z0-9]){re.escape(word).replace(_STAR, '.*')}(?!\d)" for word in words if word]
    return all(re.search(pattern, name.upper()) for pattern in patterns)


def suitable(cell: Cell, locked: LockedCell | None, gpus: Sequence[Gpu], count: int) -> tuple[Gpu, ...]:
    """The cards that the cell can use, of which there must be `count`. Before the lock, only typed versions count."""
    version, cuda = framework_build(cell, locked)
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
        raise HostError("gpu-unsupported", next(filter(None, faults.values())))
    return fitting


def framework_build(cell: Cell, locked: LockedCell | None) -> tuple[str | None, str | None]:
    """The framework's version and CUDA, as far as they are known."""
    if locked and not cell.image:
        return locked.versions.get(cell.framework or "", "").partition("+")[0] or None, locked.cuda
    wanted = cell.packages.get(cell.framework or "")
    version = (wanted.exact or wanted.minor) if wanted else None
    release = None if cell.image else release_of(cell.framework, version, cell.planned_platform)
    return version, cell.cuda or (release.default_cuda if release else None)


def _check_driver(cell: Cell, cuda: str, driver: str, axis: str) -> None:
    oldest = oldest_driver(cuda)
    waived = cell.env.get(WAIVER, os.environ.get(WAIVER, "")).lower() in ("1", "t", "true")
    if oldest and not waived and driver.replace(".", "").isdigit() and numbers(driver) < numbers(oldest):
        raise HostError(
            "driver-too-old",
            f"CUDA {cuda} needs NVIDIA driver {oldest} or later, and this host has {driver}; upgrade the driver, "
            f"choose an older {axis}, or set {WAIVER}=1 if the image has forward-compatibility libraries",
        )


def _why_unsuitable(torch: str, cuda: str, gpu: Gpu) -> str | None:
    reported = gpu.capability if gpu.capability and gpu.capability[0].isdigit() else None  # it may read [N/A]
    capability = reported or capability_of(gpu.name)
    return why_no_code(torch, cuda, gpu.name, capability) if capability else None
