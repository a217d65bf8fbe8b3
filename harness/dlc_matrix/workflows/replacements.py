"""Applies --with to a plan."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.checkouts import commit_directory
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.expansion import DroppedCell, explain_drop, find_cell_error
from dlc_matrix.matrix.replacements import Replacement, describe_replacement, replace_axes
from dlc_matrix.projects.files import has_build_files
from dlc_matrix.util.text import join_names


def snapshot_local_sources(replacements: Sequence[Replacement]) -> tuple[Replacement, ...]:
    return tuple(_snapshot(one, one.directory) if one.directory else one for one in replacements)


def _snapshot(replacement: Replacement, path: str) -> Replacement:
    directory = Path(path).expanduser()
    if not directory.is_dir():
        raise UsageError(f"--with {replacement}: {path} is not a directory; give the directory of the package's source")
    if not has_build_files(directory):
        raise UsageError(
            f"--with {replacement}: {path} has no pyproject.toml or setup.py; give the directory that has one"
        )
    return dataclasses.replace(replacement, value=str(commit_directory(directory)))


def replace_in_cells(
    cells: Sequence[Cell],
    candidates: Mapping[str, Cell],
    replacements: Sequence[Replacement],
    apply_overrides: Callable[[Cell], Cell],
) -> tuple[list[Cell], list[DroppedCell]]:
    """Return the cells with the new values, and those that cannot exist with them.

    `candidates` has each cell as its table made it. The conditions of [[override]] see the new values, so that a cell
    gets the settings that the matrix gives to such a version, but no [[override]] can change those values.
    """
    kept, dropped = [], []
    arguments = " ".join(f"--with {replacement}" for replacement in replacements)
    for original in cells:
        cell = replace_axes(apply_overrides(replace_axes(candidates[original.id], replacements)), replacements)
        cell = dataclasses.replace(cell, notes=tuple(describe_replacement(one, original) for one in replacements))
        if error := find_cell_error(cell):
            raise UsageError(f"{arguments} does not fit {cell.id}: {error}")
        if reason := explain_drop(cell):
            dropped.append(DroppedCell(cell, f"with {arguments}, {reason}"))
        else:
            kept.append(cell)
    if not kept:
        raise UsageError(f"no selected cell can exist {dropped[0].reason}")
    return kept, dropped


def describe_duplicates(cells: Sequence[Cell]) -> list[str]:
    ids_by_definition: dict[str, list[str]] = {}
    for cell in cells:
        ids_by_definition.setdefault(repr(sorted(cell.definition.items())), []).append(cell.id)
    return [
        f"--with makes {join_names(ids)} the same; name one of them to save time"
        for ids in ids_by_definition.values()
        if len(ids) > 1
    ]
