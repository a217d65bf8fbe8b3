"""Which build of the framework a cell needs, and which it got."""

import re
from collections.abc import Iterable

from dlc_matrix.catalog.frameworks import CPU, X86_64, release_of, releases
from dlc_matrix.catalog.tables import minor_of, numbers
from dlc_matrix.locking.model import Pins
from dlc_matrix.matrix.cell import Cell


def own_index(cell: Cell, version: str | None, platform: str) -> str | None:
    """The index with torch for the cell's CUDA, unless the default index is known to have that build."""
    if cell.framework != "torch" or cell.options_of("torch").index not in (None, "pytorch"):
        return None
    nightly, release = cell.packages["torch"].nightly, release_of("torch", version, platform)
    if not nightly and "pytorch" not in (options.index for options in cell.options.values()):
        # An Arm cell asks PyTorch's index even for PyPI's build, as existing locks do, and falls back to PyPI.
        on_default = release and platform == X86_64 and release.default_cuda == cell.cuda
        if cell.cuda is None or on_default or (release and release.lacks(cell.cuda)):
            return None
    newest = list(releases("torch").values())[-1]
    cuda = cell.cuda or (newest if nightly or not release else release).default_cuda
    return f"pytorch/{'nightly/' * nightly}" + (CPU if cuda == CPU else f"cu{cuda.replace('.', '')}")


def sources(cell: Cell, own: str | None, packages: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """The index of each of these packages that names one. "pytorch" is the one that the cell's torch comes from."""
    named = {name: cell.options_of(name).index for name in packages}
    found = {name: own if index == "pytorch" else index for name, index in named.items()}
    return tuple((name, index) for name, index in found.items() if index)


def built_for(framework: str, cuda: str | None, platform: str = X86_64) -> list[str]:
    """Specifiers that keep to the releases which the tables know to be built for this CUDA."""
    known = releases(framework, platform).values()
    fitting = [release.minor for release in known if cuda in release.cudas]
    if not fitting:
        return []
    first, last = numbers(fitting[0]), numbers(fitting[-1])
    gaps = [f"!={r.minor}.*" for r in known if first < numbers(r.minor) < last and r.minor not in fitting]
    return [f">={fitting[0]}", f"<{last[0]}.{last[1] + 1}", *gaps]


def cuda_of(cell: Cell, pins: Pins, platform: str) -> str:
    """The CUDA that the pinned framework was built for."""
    framework = next((pin for pin in pins if pin.name == cell.framework), None)
    if framework is None or (framework.name != "torch" and cell.cuda):
        return cell.cuda or CPU
    if folder := re.fullmatch(r"pytorch/.*?(?:cpu|cu(\d+)(\d))", framework.index or ""):
        return f"{folder[1]}.{folder[2]}" if folder[1] else CPU
    release = release_of(framework.name, framework.version, platform)
    if framework.name == "tensorflow":
        return (release or list(releases("tensorflow", platform).values())[-1]).default_cuda
    # The default index may be a mirror that serves any build, and only its version says which.
    if local := re.search(r"\+(?:cpu|cu(\d+)(\d))", framework.version):
        return f"{local[1]}.{local[2]}" if local[1] else CPU
    if runtime := next((pin for pin in pins if pin.name.startswith("nvidia-cuda-runtime")), None):
        return minor_of(runtime.version)
    return release.default_cuda if release else CPU
