"""Supports cells that set `image`: describes the existing image, and plans the layers that are added to it."""

import contextlib
import dataclasses

from packaging.version import InvalidVersion, Version

from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
from dlc_matrix.catalog.tables import truncate_to_minor
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import Layer, list_cuda_build_variables, plan_apt_layers, plan_setup_layers
from dlc_matrix.incell.cuda_builds import ARCHITECTURES
from dlc_matrix.locking.model import LockedCell, Pin, Target
from dlc_matrix.locking.uv import build_as_of_options
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.product import add_implied_axes
from dlc_matrix.matrix.versions import satisfies
from dlc_matrix.util.text import pluralize

# The oldest glibc that conda-forge's uv supports.
_INSTALLER_GLIBC = "2.17"


def describe_existing_image(locked: LockedCell, info: ImageInfo) -> LockedCell:
    """Return the cell with the axes and versions that were found inside the image."""
    cell, versions = locked.cell, _with_valid_versions(info.packages)
    framework = cell.framework or next((name for name in FRAMEWORKS if name in versions), None)
    implied = {name: f"=={versions[name]}" for name in (framework, "transformers") if name in versions}
    cuda = info.framework_cuda["torch"] if framework == "torch" else None
    cuda = cuda or info.nvcc or truncate_to_minor(info.env.get("CUDA_VERSION", CPU))
    if cell.framework is None:  # Otherwise the matrix or the DLC's tag already names the CUDA build.
        implied["cuda"] = cuda
    target = Target(info.processor, _INSTALLER_GLIBC, info.python, cell.as_of)
    pins = tuple(Pin(name, version) for name, version in versions.items())
    return LockedCell(add_implied_axes(cell, implied), target, info.os, cuda, pins, declared=locked.declared)


def list_preserved_packages(cell: Cell, info: ImageInfo) -> dict[str, str]:
    """Return the installed packages that must not change, which is all except those that the cell replaces."""
    replaced = _find_packages_to_install(cell, info)
    return {name: version for name, version in _with_valid_versions(info.distributions).items() if name not in replaced}


def plan_extension_layers(locked: LockedCell, info: ImageInfo) -> list[Layer]:
    """Return the layers that add whatever the image lacks for this cell. The list may be empty."""
    cell, declared = locked.cell, locked.declared
    to_install = _find_packages_to_install(cell, info)
    named = [name for name in cell.packages if name in to_install or cell.get_options(name).extras]
    tools = ["pytest"]
    if cell.settings.workers != "0":
        tools.append("pytest-xdist")
    if cell.settings.coverage:
        tools.append("coverage")
    if cell.settings.project:
        tools.append("pip")
    missing = [
        *(name for name in tools if name not in info.packages),
        *(_format_requirement(cell, name) for name in named),
    ]
    missing += declared.list_requirements(constraints=False)
    if not missing:
        return [*plan_apt_layers(locked), *plan_setup_layers(cell)]
    pins = [
        *(f"{name}=={version}" for name, version in list_preserved_packages(cell, info).items()),
        *declared.list_requirements(constraints=True),
    ]
    unisolated = [f"--no-build-isolation-package={name}" for name in named if not cell.get_options(name).isolated]
    layer = Layer(
        "additions",
        f"{pluralize(len(missing), 'package')} on the image",
        "additions",
        arguments={
            "PYTHON": info.executable,
            "OPTIONS": " ".join([*build_as_of_options(cell.as_of, missing), *unisolated]),
        },
        files={
            "requirements.txt": "".join(f"{text}\n" for text in missing),
            "installed.txt": "".join(f"{text}\n" for text in sorted(pins)),
            "without.txt": "".join(f"{name}\n" for name in cell.absent),
        },
        python=dataclasses.replace(locked.target, python=""),
        indexes=tuple(sorted({index for name in named if (index := cell.get_options(name).index)})),
        cuda_variables=list_cuda_build_variables(locked, info.env.get(ARCHITECTURES, "").split()) if unisolated else {},
    )
    return [*plan_apt_layers(locked), layer, *plan_setup_layers(cell)]


def _find_packages_to_install(cell: Cell, info: ImageInfo) -> set[str]:
    present = _with_valid_versions(info.packages)
    return {
        name
        for name, wanted in cell.packages.items()
        if name not in cell.implied
        and (wanted.git or wanted.nightly or name not in present or not satisfies(present[name], wanted.specifier))
    }


def _format_requirement(cell: Cell, name: str) -> str:
    wanted, extras = cell.packages[name], cell.get_options(name).extras
    requirement = f"{name}[{','.join(extras)}]" if extras else name
    if wanted.git:
        return f"{requirement} @ {wanted.git}"
    return requirement + wanted.specifier


def _with_valid_versions(packages: dict[str, str]) -> dict[str, str]:
    """Drop packages whose versions no installer accepts, as some that come with a Linux distribution have."""
    valid = {}
    for name, version in packages.items():
        with contextlib.suppress(InvalidVersion):
            valid[name] = str(Version(version))
    return valid
