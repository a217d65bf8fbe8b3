"""Builds every combination of each table's axes, and gives each combination an id."""

import contextlib
import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from dlc_matrix.catalog.frameworks import FRAMEWORKS
from dlc_matrix.catalog.specs import derive_axes, explain_unsupported_dlc
from dlc_matrix.catalog.uris import InvalidDlcError, parse_uri
from dlc_matrix.errors import CellError
from dlc_matrix.matrix.axes import ENV_PREFIX, IMAGE_AXES, sort_axes
from dlc_matrix.matrix.cell import Cell, Entry, PickVersions, add_id_suffix, make_cell_id
from dlc_matrix.matrix.conditions import TABLE_NAME
from dlc_matrix.matrix.document import Document
from dlc_matrix.matrix.keys import ListKey, ValueKey, field_name, key_name, merge_settings
from dlc_matrix.matrix.parser import AxisValues, Matrix, Section, Table
from dlc_matrix.matrix.settings import SETTINGS, Settings
from dlc_matrix.matrix.versions import DEFAULT_OPTIONS, PackageOptions

MAX_CELLS = 20_000


class _Value(NamedTuple):
    """One value of an axis."""

    text: str
    options: PackageOptions
    error: CellError | None = None


def list_combinations(matrix: Matrix, pick: PickVersions) -> list[tuple[Table, Cell]]:
    """Return every combination, before excludes and overrides. Raise MatrixError with all the errors found so far."""
    found: list[tuple[Table, Cell]] = []
    for table in matrix.tables:
        cells: list[Cell] = []
        for section, blank in _make_blank_cells(matrix, table):
            cells += _multiply_axes(matrix, table, section, blank, pick, len(found) + len(cells))
        found += [(table, cell) for cell in (_disambiguate_ids(cells) if table.one_of else cells)]
    matrix.document.raise_errors()
    return found


def apply_settings(settings: Settings, section: Section) -> Settings:
    """Merge a section's settings into the inherited ones, and then append its `extend-` lists."""
    merged = merge_settings(settings, section.settings)
    extended = {name: (*getattr(merged, field_name(name)), *items) for name, items in section.extensions.items()}
    return merge_settings(merged, extended) if extended else merged


def apply_platform(cell: Cell) -> Cell:
    """Copy the `platform` axis into the settings. It stays an axis only if it is part of the id."""
    if "platform" not in cell.axes:
        return cell
    axes = {axis: value for axis, value in cell.axes.items() if axis != "platform" or axis in cell.named}
    settings = dataclasses.replace(cell.settings, platform=cell.axes["platform"])
    return dataclasses.replace(cell, axes=axes, settings=settings)


def _make_blank_cells(matrix: Matrix, table: Table) -> Iterator[tuple[Section, Cell]]:
    """Yield each entry of `one-of` with a cell that has its settings and no axes yet."""
    shared = apply_settings(apply_settings(Settings(), matrix.defaults), table.section)
    sections = table.one_of or (Section(),)
    settings = [apply_settings(shared, section) for section in sections]
    varied = _find_varied_settings(settings) | _find_overridden_by_name(matrix, table)
    table_number = [other.path for other in matrix.tables].index(table.path)
    for number, (section, own) in enumerate(zip(sections, settings, strict=True), start=1):
        entry = Entry(number, section.name, varied) if table.one_of else None
        yield section, Cell("", {}, own, table.name, table.default, entry=entry, table_number=table_number)


def _multiply_axes(
    matrix: Matrix, table: Table, entry: Section, blank: Cell, pick: PickVersions, cells_so_far: int
) -> Iterator[Cell]:
    merged = _merge_axes((matrix.defaults, table.section, entry), matrix.document)
    names = sort_axes(merged)
    places = {axis: matrix.document.place(axis_values.path) for axis, axis_values in merged.items()}
    named = tuple(axis for axis in names if merged[axis].named)
    blank = dataclasses.replace(blank, id=make_cell_id(blank.prefix, {}), named=named, places=places)
    lists = [_list_axis_values(blank, axis, merged[axis].values, pick) for axis in names]
    if (size := cells_so_far + math.prod(map(len, lists))) > MAX_CELLS:
        if not matrix.document.has_error(table.path):
            matrix.document.add_error(table.path, f"{size:,} cells is over the limit of {MAX_CELLS:,}; shorten a list")
        return
    # In the id, an entry's name replaces the axes that it sets to a single value.
    replaced_by_name = [axis for axis, axis_values in entry.axes.items() if entry.name and len(axis_values.values) == 1]
    in_id = [
        axis
        for axis in named
        if axis not in replaced_by_name or any(options.pick for options in merged[axis].values.values())
    ]
    for combination in itertools.product(*lists):
        chosen = dict(zip(names, combination, strict=True))
        cell = dataclasses.replace(
            blank,
            id=make_cell_id(blank.prefix, {axis: chosen[axis].text for axis in in_id}),
            axes={axis: value.text for axis, value in chosen.items()},
            options={axis: value.options for axis, value in chosen.items() if value.options is not DEFAULT_OPTIONS},
            error=next((value.error for value in combination if value.error), None),
        )
        yield _add_image_axes(apply_platform(cell))


def _list_axis_values(
    blank: Cell, axis: str, written: Mapping[str, PackageOptions], pick: PickVersions
) -> list[_Value]:
    """Return the values of an axis, with each `pick` expanded to the versions that it selects."""
    found: dict[str, _Value] = {}
    for text, options in written.items():
        if options.pick not in ("all", "minors"):
            found[text] = _Value(text, options)
            continue
        try:
            picked = pick(dataclasses.replace(blank, axes={axis: text}, options={axis: options}), axis)
            found |= {version: _Value(version, options) for version in picked}
        except CellError as error:  # The versions are unknown, so a single cell carries the error.
            found[text] = _Value(text, options, error)
    return list(found.values())


_SYSTEM_AXES = ("cuda", "toolkit-cuda", "python", "os")
# The axes that cannot be set together with `dlc` or `image`.
_CONFLICTING_AXES = {"dlc": (*FRAMEWORKS, *_SYSTEM_AXES, "image"), "image": (*_SYSTEM_AXES, "dlc")}
# A table with `dlc` or `image` does not inherit these, so that the same [defaults] works for all tables.
_NOT_INHERITED = (*FRAMEWORKS, *_SYSTEM_AXES, "transformers", *IMAGE_AXES)


def _merge_axes(sections: Sequence[Section], document: Document) -> dict[str, AxisValues]:
    """Merge the axes of [defaults], a table and an entry of `one-of`, in that order."""
    merged: dict[str, AxisValues] = {}
    for section in sections:
        if section.axes.keys() & IMAGE_AXES:
            inherited = [axis for axis in _NOT_INHERITED if axis in merged and merged[axis].path[0] == "defaults"]
            merged = {axis: found for axis, found in merged.items() if axis not in inherited}
        merged |= section.axes
    for image_axis in merged.keys() & IMAGE_AXES:
        for axis in merged.keys() & _CONFLICTING_AXES[image_axis]:
            document.add_error(
                merged[axis].path, f"{image_axis} already sets this; remove one of them, or use separate tables"
            )
    if "image" in merged:
        for key in {key for section in sections[1:] for key in section.settings} & {"base", "toolkit"}:
            document.add_error(merged["image"].path, f"image cannot be combined with {key}; remove one of them")
    return merged


def _add_image_axes(cell: Cell) -> Cell:
    """Add the axes that the cell's DLC or image determines."""
    if spec := cell.spec:
        if cell.settings.platform is None:
            settings = dataclasses.replace(cell.settings, platform=spec.architecture)
            cell = dataclasses.replace(cell, settings=settings)
        return add_implied_axes(cell, derive_axes(spec.uri) | spec.installed)
    if cell.image:
        return add_implied_axes(cell, infer_image_axes(cell.image))
    return cell


def infer_image_axes(image: str) -> dict[str, str]:
    """Return the axes that an image's name states, if it is the name of a training DLC."""
    with contextlib.suppress(InvalidDlcError):
        uri = parse_uri(image)
        # TensorFlow's inference images contain TensorFlow Serving instead of the package that their tag names.
        if uri.job != "inference" and not explain_unsupported_dlc(uri):
            return derive_axes(uri)
    return {}


def add_implied_axes(cell: Cell, implied: Mapping[str, str]) -> Cell:
    """Add those of these axes that the cell does not set itself, and mark them as implied."""
    added = {axis: value for axis, value in implied.items() if axis not in cell.axes}
    axes = {**cell.axes, **added}
    place = next((cell.places[origin] for origin in IMAGE_AXES if origin in cell.places), "")
    return dataclasses.replace(
        cell,
        axes={axis: axes[axis] for axis in sort_axes(axes)},
        implied=cell.implied | frozenset(added),
        places={**dict.fromkeys(added, place), **cell.places},
    )


def _find_varied_settings(settings: Sequence[Settings]) -> frozenset[str]:
    """Return the keys of the settings that are not the same in all of these."""
    first = vars(settings[0])
    return frozenset(key_name(key) for other in settings for key, value in vars(other).items() if value != first[key])


def _find_overridden_by_name(matrix: Matrix, table: Table) -> frozenset[str]:
    """Return the settings and variables that an override changes for a named entry of this table."""
    names = {name for entry in table.one_of if entry.name for name in (entry.name, f"{table.name}-{entry.name}")}
    keys: set[str] = set()
    for override in matrix.overrides:
        if names.intersection(override.when.patterns.get(TABLE_NAME, ())):
            section = override.section
            # Tables such as `indexes` are merged instead of replaced, and they are not counted.
            replaced = [name for name in section.settings if isinstance(SETTINGS[name], ValueKey | ListKey)]
            keys.update(replaced, section.extensions, (axis for axis in section.axes if axis.startswith(ENV_PREFIX)))
    return frozenset(keys)


def _disambiguate_ids(cells: Sequence[Cell]) -> list[Cell]:
    """Add a platform or a number to the ids of a table's cells that differ but would share an id."""
    by_id = _group_by_id(cells)
    cells = [_add_platform_to_id(cell, by_id[cell.id]) for cell in cells]
    by_id = _group_by_id(cells)
    result = [_add_number_to_id(cell, by_id[cell.id]) for cell in cells]
    any_numbered = any(before.id != after.id for before, after in zip(cells, result, strict=True))
    if any_numbered or any(cell.entry and cell.entry.name and cell.entry.varied for cell in cells):
        return [dataclasses.replace(cell, entry=dataclasses.replace(_get_entry(cell), shown=True)) for cell in result]
    return result


def _group_by_id(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    found: dict[str, list[Cell]] = defaultdict(list)
    for cell in cells:
        found[cell.id].append(cell)
    return found


def _add_platform_to_id(cell: Cell, with_same_id: Sequence[Cell]) -> Cell:
    """Add the platform to the id if the entries differ in it, because it is more informative than a number."""
    platform = cell.settings.platform
    if platform is None or all(other.settings.platform == platform for other in with_same_id):
        return cell
    axes, named = {**cell.axes, "platform": platform}, tuple(sort_axes([*cell.named, "platform"]))
    identifier = make_cell_id(cell.prefix, {axis: axes[axis] for axis in named})
    return dataclasses.replace(cell, id=identifier, axes={axis: axes[axis] for axis in sort_axes(axes)}, named=named)


def _add_number_to_id(cell: Cell, with_same_id: Sequence[Cell]) -> Cell:
    if len(with_same_id) == 1 or _get_entry(cell).name:
        return cell
    equal = [other for other in with_same_id if other.definition == cell.definition]
    if len(equal) == len(with_same_id):
        return cell
    # An entry that repeats an earlier one takes its number, so that the two become one cell.
    entry = _get_entry(equal[0])
    return dataclasses.replace(cell, id=add_id_suffix(cell.id, str(entry.number)), entry=entry)


def _get_entry(cell: Cell) -> Entry:
    assert cell.entry is not None
    return cell.entry
