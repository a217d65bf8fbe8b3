"""Decides which GPUs can run a cell, given the driver, the framework's wheel and the base image."""

import os
import re
from collections.abc import Mapping, Sequence

from dlc_matrix.catalog.base_images import find_base_image
from dlc_matrix.catalog.frameworks import CPU, X86_64, find_release
from dlc_matrix.catalog.hardware import (
    explain_unmet_image_requirement,
    explain_unsupported_gpu,
    find_compute_capability,
    find_oldest_driver,
    is_geforce,
    is_on_branch,
    list_older_branches,
    needs_ptx_compilation,
)
from dlc_matrix.catalog.tables import split_version
from dlc_matrix.errors import HostError
from dlc_matrix.locking.bases import find_published_base, get_base_needs
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.bases import predict_base_needs
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.scheduling.gpus import Gpu

DISABLE_DRIVER_CHECK = "NVIDIA_DISABLE_REQUIRE"
_NVIDIA_IMAGE = re.compile(r"(?:^|/)nvidia/cuda:(?P<cuda>\d+\.\d+\.\d+)-[\w-]+-(?P<os>[a-z]+[\d.]+)(?:@|$)")


def find_suitable_gpus(
    cell: Cell, locked: LockedCell | None, gpus: Sequence[Gpu], count: int, *, in_container: bool = False
) -> tuple[Gpu, ...]:
    """Return the GPUs that the cell can use, and raise HostError if there are fewer than `count`.

    Before the cell is locked, only the versions that the matrix states are checked.
    """
    if not count:
        return tuple(gpus)
    version, cuda = get_framework_build(cell, locked)
    base = _find_nvidia_base(cell, locked) if in_container else None
    for axis, needed in (("toolkit-cuda", cell.axes.get("toolkit-cuda")), ("cuda", cuda)):
        if needed and needed != CPU:
            problems = {gpu: _explain_old_driver(cell, needed, axis, gpu, base) for gpu in gpus}
            gpus = _require(problems, count, ReasonCode.DRIVER_TOO_OLD)
    if not (version and cuda and _has_public_wheel(cell, cuda)):
        return tuple(gpus)
    problems = {gpu: _explain_missing_code(cell, version, cuda, gpu) for gpu in gpus}
    gpus = _require(problems, count, ReasonCode.GPU_UNSUPPORTED)
    fast = tuple(gpu for gpu in gpus if not list_gpu_warnings(cell, locked, [gpu]))
    return fast if len(fast) >= count else gpus


def filter_by_image_requirement(
    cell: Cell, locked: LockedCell | None, gpus: Sequence[Gpu], count: int
) -> tuple[Gpu, ...]:
    """Return the GPUs on which NVIDIA's container hook will start the cell's image, or raise HostError if too few."""
    base = _find_nvidia_base(cell, locked)
    if not (count and base):
        return tuple(gpus)

    def explain(gpu: Gpu) -> str | None:
        if _skips_driver_check(cell, gpu):
            return None
        unmet = explain_unmet_image_requirement(*base, _get_platform(cell, locked), gpu.name, gpu.driver)
        return unmet and f"NVIDIA's image of CUDA {base[0]} {unmet}; {_suggest_fix(cell, locked)}"

    return _require({gpu: explain(gpu) for gpu in gpus}, count, ReasonCode.DRIVER_TOO_OLD)


def list_gpu_warnings(cell: Cell, locked: LockedCell | None, gpus: Sequence[Gpu]) -> tuple[str, ...]:
    """Return a warning for each model of GPU on which the framework will first have to compile its kernels."""
    version, cuda = get_framework_build(cell, locked)
    if not (version and cuda and _has_public_wheel(cell, cuda)):
        return ()
    capabilities = {gpu.name: get_capability(gpu) for gpu in gpus}
    return tuple(
        f"{cell.framework} {version} has no compiled code for the {name} (compute capability {capability}), so the "
        "driver compiles it on first use; that can take over 30 minutes, and some operations may fail"
        for name, capability in capabilities.items()
        if capability and needs_ptx_compilation(version, cuda, capability, str(cell.framework))
    )


def get_framework_build(cell: Cell, locked: LockedCell | None) -> tuple[str | None, str | None]:
    """Return the framework's version and its CUDA version, as far as they are known."""
    if locked and not cell.image:
        return locked.versions.get(cell.framework or "", "").partition("+")[0] or None, locked.cuda
    wanted = cell.packages.get(cell.framework or "")
    version = (wanted.exact or wanted.minor) if wanted else None
    release = None if cell.image else find_release(cell.framework, version, cell.planned_platform)
    return version, cell.cuda or (release.default_cuda if release else None)


def _require(problems: Mapping[Gpu, str | None], count: int, code: ReasonCode) -> tuple[Gpu, ...]:
    """Return the GPUs that have no problem. If there are too few, raise the first problem."""
    usable = tuple(gpu for gpu, problem in problems.items() if not problem)
    if len(usable) < count:
        raise HostError(code, next(filter(None, problems.values())))
    return usable


def _find_nvidia_base(cell: Cell, locked: LockedCell | None) -> tuple[str, str] | None:
    """Return the CUDA version and the operating system of the cell's base, if it is known to be nvidia/cuda."""
    reference = cell.image or cell.settings.base
    if not reference:
        needs = None if locked else predict_base_needs(cell)
        base = find_published_base(locked) if locked else needs and find_base_image(needs)
        reference = base.reference if base else ""
    found = _NVIDIA_IMAGE.search(reference)
    return (found["cuda"], found["os"]) if found else None


def _explain_old_driver(cell: Cell, cuda: str, axis: str, gpu: Gpu, base: tuple[str, str] | None) -> str | None:
    oldest = find_oldest_driver(cuda)
    if not oldest or _skips_driver_check(cell, gpu) or split_version(gpu.driver) >= split_version(oldest):
        return None
    if base and split_version(base[0])[0] >= split_version(cuda)[0] and _has_forward_compatibility(cell, gpu, *base):
        return None
    return (
        f"CUDA {cuda} needs NVIDIA driver {oldest} or later, and this host has {gpu.driver}; upgrade the driver, "
        f"choose an older {axis}, or set {DISABLE_DRIVER_CHECK}=1 if the image has forward-compatibility libraries"
    )


def _has_forward_compatibility(cell: Cell, gpu: Gpu, cuda: str, os_name: str) -> bool:
    """NVIDIA's x86_64 images have libraries that run their CUDA on the branches that they list, but not on GeForce."""
    if cell.planned_platform != X86_64 or is_geforce(gpu.name):
        return False
    return is_on_branch(gpu.driver, list_older_branches(cuda, os_name, X86_64, gpu.name) or [])


def _skips_driver_check(cell: Cell, gpu: Gpu) -> bool:
    setting = cell.env.get(DISABLE_DRIVER_CHECK, os.environ.get(DISABLE_DRIVER_CHECK, ""))
    return setting.lower() in ("1", "t", "true") or not re.fullmatch(r"\d+(\.\d+)*", gpu.driver)


def _suggest_fix(cell: Cell, locked: LockedCell | None) -> str:
    if cell.image or cell.settings.base:
        return "upgrade the driver, or use an image of an older CUDA"
    needs = get_base_needs(locked) if locked else predict_base_needs(cell)
    if needs and needs.toolkit is None:
        plain = f'base = "{needs.os.replace("ubuntu", "ubuntu:")}"' if needs.os.startswith("ubuntu") else "`base`"
        return f"upgrade the driver, or set {plain}, because torch's wheels need no CUDA in the base image"
    return "upgrade the driver, or choose an older cuda"


def _get_platform(cell: Cell, locked: LockedCell | None) -> str:
    return locked.target.platform if locked else cell.planned_platform


def _has_public_wheel(cell: Cell, cuda: str) -> bool:
    """The tables describe the public wheels for x86_64. An existing image may have a build of its own."""
    return cuda != CPU and not cell.image and cell.planned_platform == X86_64


def _explain_missing_code(cell: Cell, version: str, cuda: str, gpu: Gpu) -> str | None:
    capability = get_capability(gpu)
    return explain_unsupported_gpu(version, cuda, gpu.name, capability, str(cell.framework)) if capability else None


def get_capability(gpu: Gpu) -> str | None:
    reported = gpu.capability if gpu.capability and gpu.capability[0].isdigit() else None  # It may be "[N/A]".
    return reported or find_compute_capability(gpu.name)
