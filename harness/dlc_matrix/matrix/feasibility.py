"""Cells that make no sense, and cells that cannot exist."""

from dlc_matrix.catalog.bases import systems_for
from dlc_matrix.catalog.compatibility import why_no_framework, why_no_transformers
from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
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
    # AWS published builds that nobody else did, and the tables are about public ones.
    if cell.spec or cell.image:
        return None
    return _why_no_wheels(cell) or _why_no_base(cell)


def _why_no_wheels(cell: Cell) -> str | None:
    specifier = cell.packages[cell.framework].specifier if cell.framework else ""
    reason = None
    if cell.framework and cell.settings.platform != "aarch64":
        reason = why_no_framework(cell.framework, specifier, cell.python, cell.cuda, cell.axes.get("os"))
    if not reason and "transformers" in cell.packages:
        reason = why_no_transformers(cell.packages["transformers"].specifier, cell.python, cell.framework, specifier)
    return reason


def _why_no_base(cell: Cell) -> str | None:
    cuda, os = cell.axes.get("cuda", CPU), cell.axes.get("os")
    if cuda != CPU and os and not cell.settings.base and (systems := systems_for(cuda)) and os not in systems:
        return f"NVIDIA has no CUDA {cuda} image for {os}; it has {listed(systems)}"
    return None
