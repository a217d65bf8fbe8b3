"""Cells that start from a DLC's spec (`dlc`) or from an existing image (`image`), which fix some axes."""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence

from dlc_matrix.catalog.frameworks import FRAMEWORKS
from dlc_matrix.catalog.specs import axes_of, why_no_cell
from dlc_matrix.catalog.uris import NotADlc, parse_uri
from dlc_matrix.matrix.axes import ORIGINS, in_order
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.document import Document
from dlc_matrix.matrix.sections import AxisValues, Section

_SYSTEM = ("cuda", "toolkit-cuda", "python", "os")
# What may not stand beside each origin.
_FIXED = {"dlc": (*FRAMEWORKS, *_SYSTEM, "image"), "image": (*_SYSTEM, "dlc")}
# What an origin does not inherit, so that one [defaults] can serve tables of both kinds.
_NOT_INHERITED = (*FRAMEWORKS, *_SYSTEM, "transformers", *ORIGINS)


def merged_axes(sections: Sequence[Section], document: Document) -> dict[str, AxisValues]:
    """The axes of [defaults], a table and an entry of one-of, together."""
    merged: dict[str, AxisValues] = {}
    for section in sections:
        if section.axes.keys() & ORIGINS:
            inherited = [axis for axis in _NOT_INHERITED if axis in merged and merged[axis].path[0] == "defaults"]
            merged = {axis: found for axis, found in merged.items() if axis not in inherited}
        merged |= section.axes
    for origin in merged.keys() & ORIGINS:
        for axis in merged.keys() & _FIXED[origin]:
            document.mistake(merged[axis].path, f"{origin} decides this; remove one, or give each a table of its own")
    if "image" in merged:
        for key in {key for section in sections[1:] for key in section.settings} & {"base", "toolkit"}:
            document.mistake(merged["image"].path, f"an image is used as it is, so it takes no {key}; remove one")
    return merged


def with_implied_axes(cell: Cell) -> Cell:
    if cell.spec:
        if cell.settings.platform is None:
            settings = dataclasses.replace(cell.settings, platform=cell.spec.processor)
            cell = dataclasses.replace(cell, settings=settings)
        return implying(cell, axes_of(cell.spec.uri) | cell.spec.installed) if cell.spec else cell
    return implying(cell, stated_by(cell.image)) if cell.image else cell


def stated_by(image: str) -> dict[str, str]:
    """The axes that an image's name gives away, if it is a training DLC's."""
    with contextlib.suppress(NotADlc):
        uri = parse_uri(image)
        # TensorFlow's inference images have TensorFlow Serving, and not the package that their tag names.
        if uri.job != "inference" and not why_no_cell(uri):
            return axes_of(uri)
    return {}


def implying(cell: Cell, implied: Mapping[str, str]) -> Cell:
    """The cell with those of these axes that it does not have."""
    added = {axis: value for axis, value in implied.items() if axis not in cell.axes}
    axes = {**cell.axes, **added}
    place = next((cell.places[origin] for origin in ORIGINS if origin in cell.places), "")
    return dataclasses.replace(
        cell,
        axes={axis: axes[axis] for axis in in_order(axes)},
        implied=cell.implied | frozenset(added),
        places={**dict.fromkeys(added, place), **cell.places},
    )
