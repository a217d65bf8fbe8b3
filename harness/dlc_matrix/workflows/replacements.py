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
    return tuple(_copied(one, one.directory) if one.directory else one for one in replacements)


def _copied(replacement: Replacement, typed: str) -> Replacement:
    folder = Path(typed).expanduser()
    if not folder.is_dir():
        raise UsageError(f"--with {replacement}: {typed} is not a folder; give the folder of the package's source")
    if not has_build_files(folder):
        raise UsageError(f"--with {replacement}: {typed} has no pyproject.toml or setup.py; give the folder that has")
    return dataclasses.replace(replacement, value=str(commit_directory(folder)))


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
        if wrong := find_cell_error(cell):
            raise UsageError(f"{arguments} does not fit {cell.id}: {wrong}")
        if reason := explain_drop(cell):
            dropped.append(DroppedCell(cell, f"with {arguments}, {reason}"))
        else:
            kept.append(cell)
    if not kept:
        raise UsageError(f"no selected cell can exist {dropped[0].reason}")
    return kept, dropped


def describe_duplicates(cells: Sequence[Cell]) -> list[str]:
    alike: dict[str, list[str]] = {}
    for cell in cells:
        alike.setdefault(repr(sorted(cell.definition.items())), []).append(cell.id)
    return [
        f"--with makes {join_names(ids)} the same; name one of them to save time"
        for ids in alike.values()
        if len(ids) > 1
    ]
