"""Which build of the framework a cell needs, and which it got."""

import re

from dlc_matrix.catalog.frameworks import CPU, release_of, releases
from dlc_matrix.catalog.tables import minor_of, numbers
from dlc_matrix.locking.model import Pins
from dlc_matrix.matrix.cell import Cell


def own_index(cell: Cell, version: str | None, platform: str) -> str | None:
    """The index with torch for the cell's CUDA, unless the default index is known to have that build."""
    if cell.framework != "torch" or cell.cuda is None:
        return None
    release = release_of("torch", version)
    if release and platform == "x86_64" and (release.default_cuda == cell.cuda or release.lacks(cell.cuda)):
        return None
    return "pytorch/cpu" if cell.cuda == CPU else f"pytorch/cu{cell.cuda.replace('.', '')}"


def built_for(framework: str, cuda: str | None) -> list[str]:
    """Specifiers that keep to the releases which the tables know to be built for this CUDA."""
    known = releases(framework).values()
    fitting = [release.minor for release in known if cuda in release.cudas]
    if not fitting:
        return []
    first, last = numbers(fitting[0]), numbers(fitting[-1])
    gaps = [f"!={r.minor}.*" for r in known if first < numbers(r.minor) < last and r.minor not in fitting]
    return [f">={fitting[0]}", f"<{last[0]}.{last[1] + 1}", *gaps]


def cuda_of(cell: Cell, pins: Pins, platform: str) -> str:
    """The CUDA that the pinned framework was built for."""
    framework = next((pin for pin in pins if pin.name == cell.framework), None)
    if framework is None or framework.index or (framework.name != "torch" and cell.cuda):
        return cell.cuda or CPU
    release = release_of(framework.name, framework.version)
    if framework.name == "tensorflow":
        return (release or list(releases("tensorflow").values())[-1]).default_cuda
    # The default index may be a mirror that serves any build, and only its version says which.
    if local := re.search(r"\+(?:cpu|cu(\d+)(\d))", framework.version):
        return f"{local[1]}.{local[2]}" if local[1] else CPU
    if runtime := next((pin for pin in pins if pin.name.startswith("nvidia-cuda-runtime")), None):
        return minor_of(runtime.version)
    return release.default_cuda if release and platform == "x86_64" else CPU
