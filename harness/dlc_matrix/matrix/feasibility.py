"""Cells that make no sense, and cells that cannot exist."""

from dlc_matrix.catalog.bases import nearest_cuda_image, systems_for
from dlc_matrix.catalog.compatibility import why_no_framework, why_no_transformers
from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
from dlc_matrix.matrix.axes import ORIGINS
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.text import join_names


def contradiction(cell: Cell) -> str | None:
    """A mistake in the matrix."""
    frameworks = [name for name in FRAMEWORKS if name in cell.packages]
    if len(frameworks) > 1:
        return f'a cell has one framework, and these have {join_names(frameworks)}; set the others to "none"'
    if cell.framework == "paddlepaddle" and cell.cuda != CPU:
        return 'paddlepaddle for CUDA is not supported by this release; set cuda = "cpu"'
    if cell.framework and cell.packages[cell.framework].git:
        return f'{cell.framework} takes hours to build from git; use "nightly", or an image that has it'
    if cell.image and (unlocked := _needs_a_lock(cell)):
        return f"an image keeps the packages that it has, so it takes no {unlocked}; make it the base instead"
    for name, options in cell.options.items():
        if options.index == "pytorch" and cell.framework != "torch":
            return f'{name} has index = "pytorch", which follows the cell\'s torch; give it a torch'
        if options.index and options.index not in ("pytorch", *cell.indexes):
            return f'{name} has index = "{options.index}", which only another table names; move it to [defaults]'
    if cell.framework and "+" in (typed := cell.axes[cell.framework]):
        return f'write {cell.framework} = "{typed.partition("+")[0]}", and name the build as in cuda = "12.8"'
    if "toolkit-cuda" in cell.axes and (cell.settings.base or cell.spec or cell.image):
        other = next((origin for origin in ORIGINS if origin in cell.axes), "base")
        return f"toolkit-cuda and {other} both choose the base image; remove one of them"
    if "pytest" in cell.absent:
        return 'every cell needs pytest; remove pytest = "none"'
    return None


def _needs_a_lock(cell: Cell) -> str | None:
    if cell.axes.get("resolution") == "locked":
        return "versions from a lock file"
    if cell.axes.get("resolution") == "lowest-direct" or any(wanted.oldest for wanted in cell.packages.values()):
        return "oldest release"
    nightly = cell.framework and cell.packages[cell.framework].nightly
    return "build from PyTorch's index" if nightly or "pytorch" in (o.index for o in cell.options.values()) else None


def why_dropped(cell: Cell) -> str | None:
    """A corner of the product for which nothing was ever published."""
    if cell.framework and cell.cuda == CPU and cell.gpus != "0":
        return f"the CPU build of {cell.framework} cannot use a GPU; the nearest is gpus = 0"
    if cell.framework and cell.cpu_build and cell.gpus != "0":
        return (
            f"PyPI's {cell.planned_platform} wheel of {cell.framework} {cell.axes[cell.framework]} is a CPU build, "
            "which cannot use a GPU; set cuda, or gpus = 0"
        )
    if cell.spec and cell.axes.get("platform", cell.spec.processor) != cell.spec.processor:
        return f"{cell.spec.name} is an image for {cell.spec.processor}"
    if "gpu-model" in cell.axes and cell.gpus == "0":
        return f"a cell with no GPU has no {cell.axes['gpu-model']}; give it a table without gpu-model"
    # AWS published builds that nobody else did, and the tables are about public ones.
    if cell.spec or cell.image:
        return None
    return _why_no_wheels(cell) or _why_no_base(cell)


def _why_no_wheels(cell: Cell) -> str | None:
    specifier = cell.packages[cell.framework].specifier if cell.framework else ""
    reason = None
    # A package's own index may have builds that the tables do not know.
    if cell.framework and not cell.options_of(cell.framework).index:
        os = cell.axes.get("os")
        reason = why_no_framework(cell.framework, specifier, cell.python, cell.cuda, os, cell.planned_platform)
    if not reason and "transformers" in cell.packages:
        reason = why_no_transformers(cell.packages["transformers"].specifier, cell.python, cell.framework, specifier)
    return reason


def _why_no_base(cell: Cell) -> str | None:
    toolkit = cell.axes.get("toolkit-cuda")
    if toolkit and (nearest := nearest_cuda_image(toolkit)):
        return f"NVIDIA has no image of CUDA {toolkit}; the nearest is CUDA {nearest}"
    cuda, os = toolkit or cell.axes.get("cuda", CPU), cell.axes.get("os")
    if cuda != CPU and os and not cell.settings.base and (systems := systems_for(cuda)) and os not in systems:
        return f"NVIDIA has no CUDA {cuda} image for {os}; it has {join_names(systems)}"
    return None
