"""Builds the question that the resolver is asked for a cell."""

import re
from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement

from dlc_matrix.catalog.frameworks import CPU, X86_64, find_release, load_releases
from dlc_matrix.catalog.tables import split_version, truncate_to_minor
from dlc_matrix.locking.model import Pins, ResolveRequest, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.projects.model import Declared
from dlc_matrix.util.text import digest

# In every cell. pip and setuptools are there because training code assumes them, as it may in a DLC.
TOOLS = ("pip", "pytest", "pytest-xdist", "setuptools")


def build_request(
    cell: Cell, declared: Declared, target: Target, index: str | None, axes: Mapping[str, str]
) -> ResolveRequest:
    """`axes` has the requirement for each package that the matrix names."""
    unisolated = tuple(name for name in cell.packages if not cell.get_options(name).isolated)
    tools = [name for name in ((*TOOLS, "wheel") if unisolated else TOOLS) if name not in cell.axes]
    caps = ["numpy<2"] if cell.spec and cell.spec.needs_numpy_1 and "numpy" not in cell.axes else []
    needed = {one.requirement.name for one in declared.needs if not one.constraint} - cell.packages.keys()
    dlc_pins = [name + pin for name, pin in cell.spec.pins.items() if name in needed] if cell.spec else []
    # The code under test stands in for any release of itself that another package asks for.
    own = [declared.project.name] if declared.project else []
    excluded = [name for name in (*own, *declared.excluded) if name not in cell.axes]
    lowered = cell.axes.get("resolution") == "lowest-direct"
    return ResolveRequest(
        target,
        tuple(dict.fromkeys([*axes.values(), *tools, *caps, *declared.texts(constraints=False), *dlc_pins])),
        (*cell.absent, *excluded),
        index,
        declared.texts(constraints=True),
        tuple((dict(declared.sources) | dict(find_package_indexes(cell, index, cell.packages))).items()),
        unisolated,
        tuple(sorted(declared.with_floor & needed - set(TOOLS))) if lowered else (),
        _build_overrides(declared, axes),
        digest(get_project_versions(declared, target), length=12) if declared.locked else None,
    )


def get_project_versions(declared: Declared, target: Target) -> dict[str, str]:
    """Return the versions in the project's own lock, for a cell with resolution = "locked"."""
    return declared.locked.versions(target.python, target.platform) if declared.locked else {}


def _build_overrides(declared: Declared, axes: Mapping[str, str]) -> tuple[str, ...]:
    """An override would replace an axis's version unnoticed, so the axis takes the override's place."""

    def override(requirement: Requirement) -> str:
        axis = Requirement(axes[requirement.name]) if requirement.name in axes else None
        return str(axis if axis and (axis.specifier or axis.url) else requirement)

    return tuple(sorted({override(one.requirement) for one in declared.overrides}))


def choose_torch_index(cell: Cell, version: str | None, platform: str) -> str | None:
    """The index with torch for the cell's CUDA, unless the default index is known to have that build."""
    if cell.framework != "torch" or cell.get_options("torch").index not in (None, "pytorch"):
        return None
    nightly, release = cell.packages["torch"].nightly, find_release("torch", version, platform)
    if not nightly and "pytorch" not in (options.index for options in cell.options.values()):
        # An Arm cell asks PyTorch's index even for PyPI's build, as existing locks do, and falls back to PyPI.
        on_default = release and platform == X86_64 and release.default_cuda == cell.cuda
        if cell.cuda is None or on_default or (release and release.lacks(cell.cuda)):
            return None
    newest = list(load_releases("torch").values())[-1]
    cuda = cell.cuda or (newest if nightly or not release else release).default_cuda
    return f"pytorch/{'nightly/' * nightly}" + (CPU if cuda == CPU else f"cu{cuda.replace('.', '')}")


def find_package_indexes(cell: Cell, own: str | None, packages: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """The index of each of these packages that names one. "pytorch" is the one that the cell's torch comes from."""
    named = {name: cell.get_options(name).index for name in packages}
    found = {name: own if index == "pytorch" else index for name, index in named.items()}
    return tuple((name, index) for name, index in found.items() if index)


def get_cuda_specifiers(framework: str, cuda: str | None, platform: str = X86_64) -> list[str]:
    """Specifiers that keep to the releases which the tables know to be built for this CUDA."""
    known = load_releases(framework, platform).values()
    fitting = [release.minor for release in known if cuda in release.cudas]
    if not fitting:
        return []
    first, last = split_version(fitting[0]), split_version(fitting[-1])
    gaps = [f"!={r.minor}.*" for r in known if first < split_version(r.minor) < last and r.minor not in fitting]
    return [f">={fitting[0]}", f"<{last[0]}.{last[1] + 1}", *gaps]


def detect_cuda(cell: Cell, pins: Pins, platform: str) -> str:
    """The CUDA that the pinned framework was built for."""
    framework = next((pin for pin in pins if pin.name == cell.framework), None)
    if framework is None or (framework.name != "torch" and cell.cuda):
        return cell.cuda or CPU
    if folder := re.fullmatch(r"pytorch/.*?(?:cpu|cu(\d+)(\d))", framework.index or ""):
        return f"{folder[1]}.{folder[2]}" if folder[1] else CPU
    release = find_release(framework.name, framework.version, platform)
    if framework.name == "tensorflow":
        return (release or list(load_releases("tensorflow", platform).values())[-1]).default_cuda
    # The default index may be a mirror that serves any build, and only its version says which.
    if local := re.search(r"\+(?:cpu|cu(\d+)(\d))", framework.version):
        return f"{local[1]}.{local[2]}" if local[1] else CPU
    if runtime := next((pin for pin in pins if pin.name.startswith("nvidia-cuda-runtime")), None):
        return truncate_to_minor(runtime.version)
    return release.default_cuda if release else CPU
