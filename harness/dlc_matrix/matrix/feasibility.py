"""Cells that make no sense, and cells that cannot exist."""

from dlc_matrix.catalog.bases import systems_for
from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS, why_impossible
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.support.text import listed


def contradiction(cell: Cell) -> str | None:
    """A mistake in the matrix."""
    frameworks = [name for name in FRAMEWORKS if name in cell.packages]
    if len(frameworks) > 1:
        return f'a cell has one framework, and these have {listed(frameworks)}; set the others to "none"'
    if cell.framework == "paddlepaddle" and cell.cuda != CPU:
        return 'paddlepaddle for CUDA is not supported by this release; set cuda = "cpu"'
    if cell.framework and "+" in (typed := cell.axes[cell.framework]):
        return f'write {cell.framework} = "{typed.partition("+")[0]}", and name the build as in cuda = "12.8"'
    if "pytest" in cell.absent:
        return 'every cell needs pytest; remove pytest = "none"'
    return None


def why_dropped(cell: Cell) -> str | None:
    """A corner of the product for which nothing was ever published."""
    if cell.framework and cell.cuda == CPU and cell.gpus != "0":
        return f"the CPU build of {cell.framework} cannot use a GPU; the nearest is gpus = 0"
    if cell.framework:
        asked = cell.packages[cell.framework]
        if asked.minor and (why := why_impossible(cell.framework, asked.exact or asked.minor, cell.python, cell.cuda)):
            return why
    cuda, os = cell.axes.get("cuda", CPU), cell.axes.get("os")
    if cuda != CPU and os and not cell.settings.base and (systems := systems_for(cuda)) and os not in systems:
        return f"NVIDIA has no CUDA {cuda} image for {os}; it has {listed(systems)}"
    return None
