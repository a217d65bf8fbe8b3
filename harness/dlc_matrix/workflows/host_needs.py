"""What a matrix needs from the machine that runs it, which decides what `doctor` checks."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from dlc_matrix.catalog.base_images import BaseNeeds, find_base_image, get_plain_image
from dlc_matrix.catalog.frameworks import DEFAULT_OS, load_releases
from dlc_matrix.errors import CellError, UsageError
from dlc_matrix.host.network import Network
from dlc_matrix.images.venvs import find_python
from dlc_matrix.locking.bases import choose_base
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.locking.request import choose_torch_index
from dlc_matrix.locking.resolver import UpdatePolicy
from dlc_matrix.matrix.bases import predict_base_needs
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.runtimes.base import Answer
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.registry import choose_runtime, create_runtime, get_runtime_info
from dlc_matrix.scheduling.suitability import get_framework_build
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.project import Project

_ENGINE_CHECKS = ("engine", "builder", "toolkit", "registry")
_INDEX_CHECKS = ("index", "pytorch-index", "conda-forge")
_GPU_CHECKS = ("gpus", "driver", "toolkit")

# Each cell with its lock, if it has one yet.
PlannedCells = Sequence[tuple[Cell, LockedCell | None]]


@dataclass(frozen=True)
class HostNeeds:
    """The defaults require everything, which is correct if there is no matrix."""

    # The checks that do not apply, each with the reason.
    unneeded: Mapping[str, str] = field(default_factory=dict)
    # The checks that may fail, each with what the cells do then.
    tolerated: Mapping[str, str] = field(default_factory=dict)
    # The images that the default cells start from.
    images: Sequence[str] = ()
    # The cells that the driver must run, or None if the CUDA version of some is not known yet.
    gpu_cells: PlannedCells | None = None
    # Whether any cell downloads gigabytes.
    large: bool = True
    # The container engine to check, or None if the runtime uses none.
    engine: str | None = None


def find_host_needs(project: Project | None, runtime: str | None, *, strict: bool = False) -> HostNeeds:
    """Work out the needs without contacting an index. With `strict`, only the runtime can make a check unneeded."""
    info = get_runtime_info(runtime)
    unneeded = {}
    if not info.engine:
        unneeded = dict.fromkeys(_ENGINE_CHECKS, f"the {runtime} runtime uses no container engine")
    if info.uses_cluster:
        unneeded |= dict.fromkeys(_GPU_CHECKS, "the cells use the GPUs of the cluster's nodes")
    if not info.uses_lock:
        unneeded |= dict.fromkeys(_INDEX_CHECKS, f"the {runtime} runtime uses what is installed")
    images = list_base_images(project) if project else []
    cells = _plan_from_lock(project, Selection(everything=True)) if project and not strict else []
    if not cells:
        return HostNeeds(unneeded, images=images, engine=info.engine)
    large = info.uses_lock and any(map(_is_large, cells))
    # The host runtime's CUDA is that of the installed framework, whatever the matrix says.
    gpu_cells = _find_gpu_cells(cells) if info.uses_lock else None
    return HostNeeds(
        _find_unneeded_checks(cells, runtime) | unneeded,
        _find_tolerated_faults(cells, runtime),
        images,
        gpu_cells,
        large,
        info.engine,
    )


def list_runtime_checks(
    project: Project | None, runtime: str | None, network: Network, cancellation: Cancellation
) -> dict[str, Callable[[], Answer]]:
    """Return the checks that the runtime adds for the default cells."""
    context = RunContext(project.root if project else Path.cwd(), lambda: network, cancellation)
    cells = [cell for cell, _ in _plan_from_lock(project, Selection())] if project else []
    return create_runtime(choose_runtime(runtime), context).list_checks(cells)


def list_base_images(project: Project) -> list[str]:
    """Return the images that the default cells are built on. A typical CUDA base is assumed until a cell is locked."""

    def find_image(cell: Cell, locked: LockedCell | None) -> str:
        if named := cell.image or cell.settings.base:
            return named
        if locked:
            with contextlib.suppress(CellError):
                return choose_base(locked)
        needs = predict_base_needs(cell)
        base = needs and find_base_image(needs)
        return base.reference if base else get_usual_base()

    return list(dict.fromkeys(find_image(cell, locked) for cell, locked in _plan_from_lock(project, Selection())))


def get_usual_base() -> str:
    base = find_base_image(BaseNeeds(DEFAULT_OS, load_releases("torch")["2.8"].default_cuda))
    return (base or get_plain_image(DEFAULT_OS)).reference


def _plan_from_lock(project: Project, selection: Selection) -> PlannedCells:
    try:
        plan = project.plan(selection, UpdatePolicy.NOTHING)
    except UsageError:  # `plan` reports these
        return []

    def find_locked(cell: Cell) -> LockedCell | None:
        try:
            return plan.locker.lock(cell)
        except CellError:
            return None

    return [(cell, find_locked(cell)) for cell in plan.cells]


def _find_unneeded_checks(cells: PlannedCells, runtime: str | None) -> dict[str, str]:
    unneeded: dict[str, str] = {}
    if all(cell.gpus == "0" for cell, _ in cells):
        unneeded |= dict.fromkeys(_GPU_CHECKS, "no cell asks for a GPU")
    if not any(_uses_pytorch_index(cell, locked) for cell, locked in cells):
        unneeded["pytorch-index"] = "no cell takes a package from it"
    # Locking asks conda-forge for the newest patch of each Python.
    if get_runtime_info(runtime).uses_local_python and all(locked for _, locked in cells):
        pythons = {cell.python for cell, _ in cells}
        if all(map(find_python, pythons)):
            unneeded["conda-forge"] = "the cells are locked, and this machine has their Pythons"
    return unneeded


def _find_tolerated_faults(cells: PlannedCells, runtime: str | None) -> dict[str, str]:
    tolerated = {}
    if all(cell.gpus == "0" or cell.settings.without_gpu != "require" for cell, _ in cells):
        tolerated["gpus"] = "run without GPUs, or are skipped"
    if all(cell.settings.substitutes and not cell.image for cell, _ in cells):
        tolerated["registry"] = "are built on Debian"
        if runtime is None:
            tolerated["engine"] = "run in virtual environments"
    return tolerated


def _uses_pytorch_index(cell: Cell, locked: LockedCell | None) -> bool:
    if locked and any((pin.index or "").partition("/")[0] == "pytorch" for pin in locked.pins):
        return True
    if cell.image:
        return False
    version, _ = get_framework_build(cell, locked)
    return choose_torch_index(cell, version, locked.target.platform if locked else cell.planned_platform) is not None


def _find_gpu_cells(cells: PlannedCells) -> PlannedCells | None:
    gpu_cells = [(cell, locked) for cell, locked in cells if cell.gpus != "0"]
    if any(cell.image or get_framework_build(cell, locked)[1] is None for cell, locked in gpu_cells):
        return None
    return gpu_cells


def _is_large(planned: tuple[Cell, LockedCell | None]) -> bool:
    cell, locked = planned
    if cell.image or cell.toolkit or not cell.cpu_build:
        return True
    # A project's own dependencies may bring CUDA into a cell that names no framework.
    if locked:
        return any(pin.name.startswith("nvidia-") for pin in locked.pins)
    return cell.framework is None and bool(cell.settings.project or cell.settings.requirements)
