"""An existing image as a cell: what it is, and the little that is added to it."""

import contextlib
import dataclasses

from packaging.version import InvalidVersion, Version

from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
from dlc_matrix.catalog.tables import truncate_to_minor
from dlc_matrix.images.inspection import ImageInfo
from dlc_matrix.images.layers import Layer, plan_apt_layers, plan_setup_layers
from dlc_matrix.locking.model import LockedCell, Pin, Target
from dlc_matrix.locking.uv import build_as_of_options
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.product import add_implied_axes
from dlc_matrix.matrix.versions import satisfies
from dlc_matrix.util.text import pluralize

# The oldest that conda-forge's uv is built for.
_INSTALLER_GLIBC = "2.17"


def describe_existing_image(locked: LockedCell, facts: ImageInfo) -> LockedCell:
    """The cell, with the axes that only a look inside the image could give."""
    cell, versions = locked.cell, _valid(facts.packages)
    framework = cell.framework or next((name for name in FRAMEWORKS if name in versions), None)
    implied = {name: f"=={versions[name]}" for name in (framework, "transformers") if name in versions}
    cuda = facts.framework_cuda["torch"] if framework == "torch" else None
    cuda = cuda or facts.nvcc or truncate_to_minor(facts.env.get("CUDA_VERSION", CPU))
    if cell.framework is None:  # otherwise the matrix or the tag has said which build it is
        implied["cuda"] = cuda
    target = Target(facts.processor, _INSTALLER_GLIBC, facts.python, cell.as_of)
    pins = tuple(Pin(name, version) for name, version in versions.items())
    return LockedCell(add_implied_axes(cell, implied), target, facts.os, cuda, pins, declared=locked.declared)


def list_preserved_packages(cell: Cell, facts: ImageInfo) -> dict[str, str]:
    """What must stay as it is: all that is installed, but for what the cell asks to have at another version."""
    replaced = _to_install(cell, facts)
    return {name: version for name, version in _valid(facts.distributions).items() if name not in replaced}


def plan_extension_layers(locked: LockedCell, facts: ImageInfo) -> list[Layer]:
    cell, declared = locked.cell, locked.declared
    named = [name for name in cell.packages if name in _to_install(cell, facts) or cell.get_options(name).extras]
    tools = ["pytest", *["pytest-xdist"] * (cell.settings.workers != "0"), *["pip"] * bool(cell.settings.project)]
    missing = [*(name for name in tools if name not in facts.packages), *(_requirement(cell, name) for name in named)]
    missing += declared.list_requirements(constraints=False)
    if not missing:
        return [*plan_apt_layers(locked), *plan_setup_layers(cell)]
    pins = [
        *(f"{name}=={version}" for name, version in list_preserved_packages(cell, facts).items()),
        *declared.list_requirements(constraints=True),
    ]
    unisolated = [f"--no-build-isolation-package={name}" for name in named if not cell.get_options(name).isolated]
    layer = Layer(
        "additions",
        f"{pluralize(len(missing), 'package')} on the image",
        "additions",
        arguments={
            "PYTHON": facts.executable,
            "OPTIONS": " ".join([*build_as_of_options(cell.as_of, missing), *unisolated]),
        },
        files={
            "requirements.txt": "".join(f"{text}\n" for text in missing),
            "installed.txt": "".join(f"{text}\n" for text in sorted(pins)),
            "without.txt": "".join(f"{name}\n" for name in cell.absent),
        },
        python=dataclasses.replace(locked.target, python=""),
        indexes=tuple(sorted({index for name in named if (index := cell.get_options(name).index)})),
    )
    return [*plan_apt_layers(locked), layer, *plan_setup_layers(cell)]


def _to_install(cell: Cell, facts: ImageInfo) -> set[str]:
    present = _valid(facts.packages)
    return {
        name
        for name, wanted in cell.packages.items()
        if name not in cell.implied
        and (wanted.git or wanted.nightly or name not in present or not satisfies(present[name], wanted.specifier))
    }


def _requirement(cell: Cell, name: str) -> str:
    wanted, extras = cell.packages[name], cell.get_options(name).extras
    return name + (f"[{','.join(extras)}]" if extras else "") + (f" @ {wanted.git}" if wanted.git else wanted.specifier)


def _valid(packages: dict[str, str]) -> dict[str, str]:
    """Distributions' own packages may have versions that no installer accepts."""
    valid = {}
    for name, version in packages.items():
        with contextlib.suppress(InvalidVersion):
            valid[name] = str(Version(version))
    return valid
