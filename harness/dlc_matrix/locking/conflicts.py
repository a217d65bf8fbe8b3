"""Finds the fewest requirements that conflict, and says so in the matrix's terms."""

import dataclasses
import re
from collections.abc import Callable, Mapping

from packaging.requirements import Requirement

from dlc_matrix.errors import BuildError
from dlc_matrix.locking.model import Conflict, Inputs, Target
from dlc_matrix.locking.uv import Unsatisfiable
from dlc_matrix.matrix.axes import AXES
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.text import join_names


def narrow(inputs: Inputs, detail: str, resolve: Callable[[Inputs], object]) -> Conflict:
    """Leave out one requirement at a time, and for good where the conflict stays."""
    culprits = (*inputs.requires, *inputs.constraints)
    words = set(re.findall(r"[\w.-]+", detail))
    # First all that uv did not mention, at once: a project may have a hundred requirements.
    for candidates in [[text for text in culprits if Requirement(text).name not in words], *([c] for c in culprits)]:
        others = tuple(text for text in culprits if text not in candidates)
        requires = tuple(text for text in inputs.requires if text in others)
        try:
            if requires and others != culprits:
                constraints = tuple(text for text in inputs.constraints if text in others)
                resolve(dataclasses.replace(inputs, requires=requires, constraints=constraints))
        except Unsatisfiable as error:
            culprits, detail = others, str(error)
        except BuildError:
            continue  # unpinned, some other release could not be read: that says nothing of the conflict
    return Conflict(culprits, detail)


def problem_of(conflict: Conflict, cell: Cell, target: Target, origins: Mapping[str, str]) -> BuildError:
    """`origins` says where the code under test states each of its requirements."""
    culprits = conflict.culprits
    terms = join_names(
        f"{text} ({origins[text]})" if text in origins else _term(Requirement(text), cell) for text in culprits
    )
    capped = [name for text in culprits if text in origins and (name := Requirement(text).name) in cell.packages]
    waiver = f'set ignore-bounds = ["{capped[0]}"], ' if capped else ""
    if len(conflict.culprits) == 1:
        summary = f"{terms} cannot be installed on {target}; check the name and version, or exclude this cell"
    else:
        summary = f"{terms} cannot be installed together on {target}; change one, {waiver}or exclude this cell"
    return BuildError("conflict", f"{summary}\n{conflict.detail}")


def _term(requirement: Requirement, cell: Cell) -> str:
    name = requirement.name
    if name not in cell.packages:
        return f"{name} (which every cell has)" if not requirement.specifier else f"{requirement} (as in the DLC)"
    notes = [cell.places[name]] if name in cell.places else []
    if (
        requirement.specifier
        and not cell.packages[name].exact
        and str(requirement.specifier) != cell.packages[name].specifier
    ):
        notes.append(f"which is {str(requirement.specifier).removeprefix('==')} here")
    key = name if name in AXES else f"packages.{name}"
    return f'{key} = "{cell.shown_axes[name]}"' + (f" ({', '.join(notes)})" if notes else "")
