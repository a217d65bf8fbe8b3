"""Builds the question that the resolver is asked for a cell."""

from collections.abc import Mapping

from packaging.requirements import Requirement

from dlc_matrix.locking import builds
from dlc_matrix.locking.model import Inputs, Target
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.projects.model import Declared
from dlc_matrix.util.text import digest

# In every cell. pip and setuptools are there because training code assumes them, as it may in a DLC.
TOOLS = ("pip", "pytest", "pytest-xdist", "setuptools")


def build_inputs(cell: Cell, declared: Declared, target: Target, index: str | None, axes: Mapping[str, str]) -> Inputs:
    """`axes` has the requirement for each package that the matrix names."""
    unisolated = tuple(name for name in cell.packages if not cell.options_of(name).isolated)
    tools = [name for name in ((*TOOLS, "wheel") if unisolated else TOOLS) if name not in cell.axes]
    caps = ["numpy<2"] if cell.spec and cell.spec.needs_numpy_1 and "numpy" not in cell.axes else []
    needed = {one.requirement.name for one in declared.needs if not one.constraint} - cell.packages.keys()
    dlc_pins = [name + pin for name, pin in cell.spec.pins.items() if name in needed] if cell.spec else []
    # The code under test stands in for any release of itself that another package asks for.
    own = [declared.project.name] if declared.project else []
    excluded = [name for name in (*own, *declared.excluded) if name not in cell.axes]
    lowered = cell.axes.get("resolution") == "lowest-direct"
    return Inputs(
        target,
        tuple(dict.fromkeys([*axes.values(), *tools, *caps, *declared.texts(constraints=False), *dlc_pins])),
        (*cell.absent, *excluded),
        index,
        declared.texts(constraints=True),
        tuple((dict(declared.sources) | dict(builds.sources(cell, index, cell.packages))).items()),
        unisolated,
        tuple(sorted(declared.with_floor & needed - set(TOOLS))) if lowered else (),
        _overrides(declared, axes),
        digest(project_versions(declared, target), length=12) if declared.locked else None,
    )


def project_versions(declared: Declared, target: Target) -> dict[str, str]:
    """Return the versions in the project's own lock, for a cell with resolution = "locked"."""
    return declared.locked.versions(target.python, target.platform) if declared.locked else {}


def _overrides(declared: Declared, axes: Mapping[str, str]) -> tuple[str, ...]:
    """An override would replace an axis's version unnoticed, so the axis takes the override's place."""

    def override(requirement: Requirement) -> str:
        axis = Requirement(axes[requirement.name]) if requirement.name in axes else None
        return str(axis if axis and (axis.specifier or axis.url) else requirement)

    return tuple(sorted({override(one.requirement) for one in declared.overrides}))
