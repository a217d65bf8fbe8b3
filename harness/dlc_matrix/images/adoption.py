"""An existing image as a cell: what it is, and the little that is added to it."""

import contextlib
import dataclasses

from packaging.version import InvalidVersion, Version

from dlc_matrix.catalog.frameworks import CPU, FRAMEWORKS
from dlc_matrix.catalog.tables import minor_of
from dlc_matrix.images.inspection import Facts
from dlc_matrix.images.layers import Layer, apt_layers, setup_layers
from dlc_matrix.locking.model import LockedCell, Pin, Target
from dlc_matrix.locking.uv import as_of_options
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.origins import implying
from dlc_matrix.matrix.versions import fits
from dlc_matrix.support.text import listed

# The oldest that conda-forge's uv is built for.
_INSTALLER_GLIBC = "2.17"


def adopted(cell: Cell, facts: Facts) -> LockedCell:
    """The cell, with the axes that only a look inside the image could give."""
    versions = _valid(facts.packages)
    framework = cell.framework or next((name for name in FRAMEWORKS if name in versions), None)
    implied = {name: f"=={versions[name]}" for name in (framework, "transformers") if name in versions}
    cuda = facts.framework_cuda["torch"] if framework == "torch" else None
    cuda = cuda or facts.nvcc or minor_of(facts.env.get("CUDA_VERSION", CPU))
    if cell.framework is None:  # otherwise the matrix or the tag has said which build it is
        implied["cuda"] = cuda
    target = Target(facts.processor, _INSTALLER_GLIBC, facts.python, cell.as_of)
    pins = tuple(Pin(name, version) for name, version in versions.items())
    return LockedCell(implying(cell, implied), target, facts.os, cuda, pins)


def kept(cell: Cell, facts: Facts) -> dict[str, str]:
    """What must stay as it is: all that is installed, but for what the cell asks to have at another version."""
    named = {name: wanted.specifier for name, wanted in cell.packages.items() if name not in cell.implied}
    return {name: v for name, v in _valid(facts.distributions).items() if fits(v, named.get(name, ""))}


def additions(locked: LockedCell, facts: Facts) -> list[Layer]:
    cell = locked.cell
    tools = ["pytest", *(["pytest-xdist"] if cell.settings.workers != "0" else [])]
    named = {name: wanted.specifier for name, wanted in cell.packages.items() if name not in cell.implied}
    wanted = dict.fromkeys(tools, "") | named
    present = _valid(facts.packages)
    missing = [name + spec for name, spec in wanted.items() if name not in present or not fits(present[name], spec)]
    if not missing:
        return [*apt_layers(cell), *setup_layers(cell)]
    layer = Layer(
        "additions",
        f"{listed(missing)} on the image",
        "additions",
        arguments={"PYTHON": facts.executable, "OPTIONS": " ".join(as_of_options(cell.as_of, missing))},
        files={
            "requirements.txt": "".join(f"{text}\n" for text in missing),
            "installed.txt": "".join(f"{name}=={version}\n" for name, version in sorted(kept(cell, facts).items())),
            "without.txt": "".join(f"{name}\n" for name in cell.absent),
        },
        python=dataclasses.replace(locked.target, python=""),
    )
    return [*apt_layers(cell), layer, *setup_layers(cell)]


def _valid(packages: dict[str, str]) -> dict[str, str]:
    """Distributions' own packages may have versions that no installer accepts."""
    valid = {}
    for name, version in packages.items():
        with contextlib.suppress(InvalidVersion):
            valid[name] = str(Version(version))
    return valid
