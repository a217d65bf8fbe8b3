"""Builds the resolver's request for a cell, including the index that has the right build of its framework."""

import re
from collections.abc import Iterable, Mapping

from packaging.requirements import Requirement

from dlc_matrix.catalog.frameworks import CPU, X86_64, find_release, load_releases
from dlc_matrix.catalog.tables import split_version, truncate_to_minor
from dlc_matrix.locking.model import Pins, ResolveRequest, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.projects.model import DeclaredDependencies
from dlc_matrix.util.text import digest

# Every cell gets these. pip and setuptools are included because DLCs have them, and training code assumes so.
TOOLS = ("pip", "pytest", "pytest-xdist", "setuptools")
# Only a cell that is measured gets this, so that the locks of other cells stay valid.
COVERAGE = "coverage>=5"


def build_request(
    cell: Cell, declared: DeclaredDependencies, target: Target, index: str | None, axes: Mapping[str, str]
) -> ResolveRequest:
    """Combine the matrix's packages with the project's. `axes` has the requirement for each package in the matrix."""
    unisolated = tuple(name for name in cell.packages if not cell.get_options(name).isolated)
    tools = [name for name in ((*TOOLS, "wheel") if unisolated else TOOLS) if name not in cell.axes]
    tools += [COVERAGE] if cell.settings.coverage else []
    caps = ["numpy<2"] if cell.spec and cell.spec.needs_numpy_1 and "numpy" not in cell.axes else []
    needed = {need.requirement.name for need in declared.dependencies if not need.constraint} - cell.packages.keys()
    dlc_pins = [name + pin for name, pin in cell.spec.pins.items() if name in needed] if cell.spec else []
    # If another package depends on the project itself, the code under test is used instead of a release.
    project = [declared.project.name] if declared.project else []
    excluded = [name for name in (*project, *declared.excluded) if name not in cell.axes]
    lowest_direct = cell.axes.get("resolution") == "lowest-direct"
    return ResolveRequest(
        target,
        requires=tuple(
            dict.fromkeys([*axes.values(), *tools, *caps, *declared.list_requirements(constraints=False), *dlc_pins])
        ),
        without=(*cell.absent, *excluded),
        index=index,
        constraints=declared.list_requirements(constraints=True),
        sources=tuple((dict(declared.sources) | dict(find_package_indexes(cell, index, cell.packages))).items()),
        unisolated=unisolated,
        lowest=tuple(sorted(declared.packages_with_lower_bound & (needed - set(TOOLS)))) if lowest_direct else (),
        overrides=_build_overrides(declared, axes),
        project_lock=digest(get_project_versions(declared, target), length=12) if declared.locked else None,
    )


def get_project_versions(declared: DeclaredDependencies, target: Target) -> dict[str, str]:
    """Return the versions in the project's own lock, for a cell with resolution = "locked"."""
    return declared.locked.versions(target.python, target.platform) if declared.locked else {}


def _build_overrides(declared: DeclaredDependencies, axes: Mapping[str, str]) -> tuple[str, ...]:
    """Return the project's overrides.

    An axis replaces the override for its package, which would otherwise win silently.
    """

    def override(requirement: Requirement) -> str:
        axis = Requirement(axes[requirement.name]) if requirement.name in axes else None
        return str(axis if axis and (axis.specifier or axis.url) else requirement)

    return tuple(sorted({override(dependency.requirement) for dependency in declared.overrides}))


def choose_torch_index(cell: Cell, version: str | None, platform: str) -> str | None:
    """Return the index that has torch for the cell's CUDA version, or None if the default index has that build."""
    if cell.framework != "torch" or cell.get_options("torch").index not in (None, "pytorch"):
        return None
    nightly, release = cell.packages["torch"].nightly, find_release("torch", version, platform)
    if not nightly and "pytorch" not in (options.index for options in cell.options.values()):
        # An Arm cell uses PyTorch's index even if PyPI has the build, because existing locks do. It can fall back to
        # PyPI.
        on_default = release and platform == X86_64 and release.default_cuda == cell.cuda
        if cell.cuda is None or on_default or (release and release.lacks(cell.cuda)):
            return None
    newest = list(load_releases("torch").values())[-1]
    cuda = cell.cuda or (newest if nightly or not release else release).default_cuda
    build = CPU if cuda == CPU else f"cu{cuda.replace('.', '')}"
    return f"pytorch/nightly/{build}" if nightly else f"pytorch/{build}"


def find_package_indexes(cell: Cell, torch_index: str | None, packages: Iterable[str]) -> tuple[tuple[str, str], ...]:
    """Return each of these packages that names an index, with that index. "pytorch" means `torch_index`."""
    named = {name: cell.get_options(name).index for name in packages}
    found = {name: torch_index if index == "pytorch" else index for name, index in named.items()}
    return tuple((name, index) for name, index in found.items() if index)


def get_cuda_specifiers(framework: str, cuda: str | None, platform: str = X86_64) -> list[str]:
    """Return specifiers that allow only the releases that are known to have a build for this CUDA version."""
    known = load_releases(framework, platform).values()
    matching = [release.minor for release in known if cuda in release.cudas]
    if not matching:
        return []
    first, last = split_version(matching[0]), split_version(matching[-1])
    gaps = [
        f"!={release.minor}.*"
        for release in known
        if first < split_version(release.minor) < last and release.minor not in matching
    ]
    return [f">={matching[0]}", f"<{last[0]}.{last[1] + 1}", *gaps]


def detect_cuda(cell: Cell, pins: Pins, platform: str) -> str:
    """Return the CUDA version that the pinned framework was built for, or "cpu"."""
    framework = next((pin for pin in pins if pin.name == cell.framework), None)
    if framework is None or (framework.name != "torch" and cell.cuda):
        return cell.cuda or CPU
    if build := re.fullmatch(r"pytorch/.*?(?:cpu|cu(\d+)(\d))", framework.index or ""):
        return f"{build[1]}.{build[2]}" if build[1] else CPU
    release = find_release(framework.name, framework.version, platform)
    if framework.name == "tensorflow":
        return (release or list(load_releases("tensorflow", platform).values())[-1]).default_cuda
    # The default index may be a mirror that serves any build, which only the local version reveals.
    if local := re.search(r"\+(?:cpu|cu(\d+)(\d))", framework.version):
        return f"{local[1]}.{local[2]}" if local[1] else CPU
    if runtime := next((pin for pin in pins if pin.name.startswith("nvidia-cuda-runtime")), None):
        return truncate_to_minor(runtime.version)
    return release.default_cuda if release else CPU
