"""Turns combinations into cells. It applies excludes and overrides, and drops the combinations that cannot exist."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from dlc_matrix.catalog.base_images import (
    explain_missing_image,
    find_base_image,
    find_nearest_cuda_image,
    list_cuda_systems,
)
from dlc_matrix.catalog.frameworks import (
    CPU,
    FRAMEWORKS,
    explain_missing_framework,
    explain_missing_transformers,
)
from dlc_matrix.errors import CellError
from dlc_matrix.matrix.axes import IMAGE_AXES, sort_axes
from dlc_matrix.matrix.bases import predict_base_needs
from dlc_matrix.matrix.cell import Cell, ChooseVersion
from dlc_matrix.matrix.conditions import Condition
from dlc_matrix.matrix.document import KeyPath
from dlc_matrix.matrix.parser import Matrix, Section, Table
from dlc_matrix.matrix.product import apply_platform, apply_settings
from dlc_matrix.matrix.values import AUTO
from dlc_matrix.matrix.versions import DEFAULT_OPTIONS
from dlc_matrix.util.text import join_names


@dataclass(frozen=True)
class DroppedCell:
    cell: Cell
    reason: str


@dataclass(frozen=True)
class Expansion:
    # A cell that two tables share is listed twice, so that the name of either table selects it.
    cells: tuple[Cell, ...]
    dropped: tuple[DroppedCell, ...]
    warnings: tuple[str, ...]


def expand(matrix: Matrix, candidates: Sequence[tuple[Table, Cell]], choose: ChooseVersion) -> Expansion:
    rules = _Rules(matrix, choose)
    cells, dropped = [], []
    first_with_id: dict[str, tuple[Table, Cell]] = {}
    for table, candidate in candidates:
        if (cell := rules.apply(table, candidate)) is None:
            continue
        if error := find_cell_error(cell):
            matrix.document.add_error(table.path, error)
        elif reason := explain_drop(cell):
            dropped.append((table, DroppedCell(cell, reason)))
        else:
            cells.append((table, cell))
            _check_duplicate_id(matrix, first_with_id.setdefault(cell.id, (table, cell)), (table, cell))
    for table in matrix.tables:
        reasons = [entry.reason for owner, entry in dropped if owner is table]
        if not any(owner is table for owner, _ in cells) and (reasons or table.excludes):
            reason = reasons[0] if reasons else "exclude removes them all"
            matrix.document.add_error(table.path, f"this table has no cells left: {reason}")
    matrix.document.raise_errors()
    warnings = (
        *rules.warnings(),
        *_warn_of_untested_values(cells, dropped),
        *_warn_of_unknown_dlcs(cell for _, cell in cells),
    )
    return Expansion(tuple(cell for _, cell in cells), tuple(entry for _, entry in dropped), warnings)


def _warn_of_untested_values(
    cells: Sequence[tuple[Table, Cell]], dropped: Sequence[tuple[Table, DroppedCell]]
) -> list[str]:
    """Warn about each listed value whose cells were all dropped, because the user expects it to be tested."""
    used = {(table.path, *pair) for table, cell in cells for pair in cell.axes.items()}
    warnings: dict[tuple[object, ...], str] = {}
    for table, entry in dropped:
        for axis, value in entry.cell.axes.items():
            is_listed = axis in entry.cell.named and entry.cell.get_options(axis).pick in (None, "ends")
            if is_listed and (key := (table.path, axis, value)) not in used:
                warnings.setdefault(key, f'{entry.cell.places[axis]}: {axis}: "{value}" is in no cell: {entry.reason}')
    return list(warnings.values())


def _warn_of_unknown_dlcs(cells: Iterable[Cell]) -> list[str]:
    warnings = (
        f"{cell.places['dlc']}: dlc: {cell.spec.name} is not among the released images that this dlc-matrix knows; "
        "it is built from what its tag says, without the image's other pins"
        for cell in cells
        if cell.spec and cell.spec.uri.vendor == "huggingface" and not cell.spec.catalogued
    )
    return list(dict.fromkeys(warnings))


def apply_overrides(matrix: Matrix, cell: Cell, choose: ChooseVersion) -> Cell:
    """Apply the matrix's overrides to a cell that does not come from any of its tables."""
    return _Rules(matrix, choose).override(cell, [])


class _Rules:
    """Applies excludes and overrides, and remembers which of them ever matched."""

    def __init__(self, matrix: Matrix, choose: ChooseVersion) -> None:
        self._matrix = matrix
        self._choose = choose
        self._matched: set[KeyPath] = set()

    def apply(self, table: Table, original: Cell) -> Cell | None:
        errors: list[CellError] = []
        if self._any_holds(table.excludes, original, errors):
            return None
        return self.override(original, errors)

    def override(self, original: Cell, errors: list[CellError]) -> Cell:
        cell = original
        # Conditions are checked against the original cell, so one override cannot trigger another.
        for override in self._matrix.overrides:
            if self._any_holds([override.when], original, errors):
                cell = self._apply_section(cell, override.section)
        return dataclasses.replace(cell, error=errors[0]) if errors else cell

    def warnings(self) -> tuple[str, ...]:
        conditions = [condition for table in self._matrix.tables for condition in table.excludes]
        conditions += [override.when for override in self._matrix.overrides]
        return tuple(
            self._matrix.document.describe(condition.path, "it matches no cell")
            for condition in conditions
            if condition.path not in self._matched
        )

    def _any_holds(self, conditions: Sequence[Condition], cell: Cell, errors: list[CellError]) -> bool:
        holds = False
        for condition in conditions:
            try:
                if not condition.holds(cell, self._choose):
                    continue
                holds = True
            except CellError as error:
                errors.append(error)
            self._matched.add(condition.path)  # A condition that could not be checked may match, so it gets no warning.
        return holds

    def _apply_section(self, cell: Cell, section: Section) -> Cell:
        axes, options = dict(cell.axes), dict(cell.options)
        for axis, found in section.axes.items():
            axes[axis], options[axis] = next(iter(found.values.items()))
        places = {axis: self._matrix.document.place(found.path) for axis, found in section.axes.items()}
        changed = dataclasses.replace(
            cell,
            axes={axis: axes[axis] for axis in sort_axes(axes)},
            settings=apply_settings(cell.settings, section),
            options={axis: found for axis, found in options.items() if found != DEFAULT_OPTIONS},
            implied=cell.implied.difference(section.axes),
            places={**cell.places, **places},
        )
        return apply_platform(changed)


def _check_duplicate_id(matrix: Matrix, first: tuple[Table, Cell], second: tuple[Table, Cell]) -> None:
    """Record an error if two cells have the same id but would run different things."""
    (first_table, first_cell), (table, second_cell) = first, second
    if first_cell is second_cell:
        return
    first_values, second_values = first_cell.definition, second_cell.definition
    differing = ", ".join(
        sorted(
            key for key in first_values.keys() | second_values.keys() if first_values.get(key) != second_values.get(key)
        )
    )
    if differing and table is first_table:
        matrix.document.add_error(
            (*table.path, "one-of"),
            f"two entries make the cell {first_cell.id}, and they differ in {differing}; "
            "give the entries different names",
        )
    elif differing:
        matrix.document.add_error(
            table.path,
            f"cell {first_cell.id} also comes from {matrix.document.place(first_table.path)}, with a different "
            f"{differing}; give the tables different names",
        )


def find_cell_error(cell: Cell) -> str | None:
    """Describe a contradiction in the cell's axes and settings, which is an error in the matrix."""
    frameworks = [name for name in FRAMEWORKS if name in cell.packages]
    if len(frameworks) > 1:
        return f'a cell can have only one framework, but these have {join_names(frameworks)}; set the others to "none"'
    if cell.framework == "paddlepaddle" and cell.cuda != CPU:
        return 'paddlepaddle for CUDA is not supported by this release; set cuda = "cpu"'
    if cell.framework and cell.packages[cell.framework].git:
        return f'{cell.framework} takes hours to build from git; use "nightly", or an image that has it'
    if cell.image and (feature := _find_lock_only_feature(cell)):
        return f"an existing image keeps its packages, so it cannot use {feature}; set base instead of image"
    for name, options in cell.options.items():
        if options.index == "pytorch" and cell.framework != "torch":
            return f'{name} has index = "pytorch", but the cell has no torch; add a torch version'
        if options.index and options.index not in ("pytorch", *cell.indexes):
            return f'{name} has index = "{options.index}", which is defined in another table; move it to [defaults]'
    if cell.framework and "+" in (written := cell.axes[cell.framework]):
        return f'write {cell.framework} = "{written.partition("+")[0]}", and name the build as in cuda = "12.8"'
    if "toolkit-cuda" in cell.axes and (cell.settings.base or cell.spec or cell.image):
        other = next((origin for origin in IMAGE_AXES if origin in cell.axes), "base")
        return f"toolkit-cuda and {other} both choose the base image; remove one of them"
    if cell.settings.command and cell.settings.split not in ("1", AUTO):
        return "split divides pytest's tests, but the cell runs a command; set split = 1, or use tests instead"
    if "pytest" in cell.absent:
        return 'every cell needs pytest; remove pytest = "none"'
    return None


def _find_lock_only_feature(cell: Cell) -> str | None:
    """Name something that the cell asks for and that works only if all of its packages are locked together."""
    if cell.axes.get("resolution") == "locked":
        return "versions from a lock file"
    if cell.axes.get("resolution") == "lowest-direct" or any(spec.oldest for spec in cell.packages.values()):
        return "the oldest releases"
    nightly = cell.framework and cell.packages[cell.framework].nightly
    if nightly or any(options.index == "pytorch" for options in cell.options.values()):
        return "a build from PyTorch's index"
    return None


def explain_drop(cell: Cell) -> str | None:
    """Explain why this combination cannot exist, for example because no wheel was published for it."""
    if cell.framework and cell.cuda == CPU and cell.gpus != "0":
        return f"the CPU build of {cell.framework} cannot use a GPU; set gpus = 0"
    if cell.framework and cell.cpu_build and cell.gpus != "0":
        return (
            f"PyPI's {cell.planned_platform} wheel of {cell.framework} {cell.axes[cell.framework]} is a CPU build, "
            "which cannot use a GPU; set cuda, or gpus = 0"
        )
    if cell.spec and cell.axes.get("platform", cell.spec.architecture) != cell.spec.architecture:
        return f"{cell.spec.name} is an image for {cell.spec.architecture}"
    if "gpu-model" in cell.axes and cell.gpus == "0":
        return f"gpus = 0 conflicts with gpu-model {cell.axes['gpu-model']}; use a table without gpu-model"
    # The catalog covers only public builds, and DLCs and other images may contain private ones.
    if cell.spec or cell.image:
        return None
    return _explain_missing_wheels(cell) or _explain_missing_base(cell)


def _explain_missing_wheels(cell: Cell) -> str | None:
    specifier = cell.packages[cell.framework].specifier if cell.framework else ""
    reason = None
    # A package's own index may have builds that the tables do not know.
    if cell.framework and not cell.get_options(cell.framework).index:
        os = cell.axes.get("os")
        reason = explain_missing_framework(cell.framework, specifier, cell.python, cell.cuda, os, cell.planned_platform)
    if not reason and "transformers" in cell.packages:
        reason = explain_missing_transformers(
            cell.packages["transformers"].specifier, cell.python, cell.framework, specifier
        )
    return reason


def _explain_missing_base(cell: Cell) -> str | None:
    toolkit = cell.axes.get("toolkit-cuda")
    if toolkit and (nearest := find_nearest_cuda_image(toolkit)):
        return f"NVIDIA has no image of CUDA {toolkit}; the nearest is CUDA {nearest}"
    cuda, os = toolkit or cell.axes.get("cuda", CPU), cell.axes.get("os")
    if cuda != CPU and os and not cell.settings.base and (systems := list_cuda_systems(cuda)) and os not in systems:
        return f"NVIDIA has no CUDA {cuda} image for {os}; it has {join_names(systems)}"
    # Any other cell may run without that image, as in a virtual environment, so it is refused only if it must be built.
    if not toolkit or cell.settings.base or cell.settings.substitutes or cell.settings.without_gpu == "cpu":
        return None
    needs = predict_base_needs(cell)
    if needs and not find_base_image(needs):
        return f"{explain_missing_image(needs)}; set `base` to an image of your own"
    return None
