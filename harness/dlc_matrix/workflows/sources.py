"""Takes the snapshots of the code that the cells get."""

import hashlib
import io
import os
import stat
import tarfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import cast

from dlc_matrix.errors import CellError
from dlc_matrix.host.snapshot import SnapshotContents, expand_glob, select_contents, write_snapshot
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.projects.assembly import split_project
from dlc_matrix.projects.metadata import takes_version_from_git
from dlc_matrix.reports.ownership import find_own_paths
from dlc_matrix.runtimes.payload import CODE
from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.text import find_nearest
from dlc_matrix.workflows.omitted_files import OmittedFiles
from dlc_matrix.workflows.project import Project


def find_cell_contents(project: Project, cells: Sequence[Cell], reports: Path) -> dict[str, SnapshotContents]:
    root = project.root
    common = select_contents(root, find_own_paths(reports))

    @cache
    def contents(patterns: tuple[str, ...], history: bool) -> SnapshotContents:
        copied = {path for pattern in patterns if pattern != ".git" for path in expand_glob(root, pattern)}
        return replace(common, copied=tuple(sorted(copied)), history=history)

    return {cell.id: contents(cell.settings.copy, _needs_history(project, cell)) for cell in cells}


def _needs_history(project: Project, cell: Cell) -> bool:
    """Tell whether the cell asks for .git, or installs a package that takes its version from git."""
    try:
        return project.declarations.for_cell(cell).installation.history
    except CellError:  # the host runtime can run a cell whose dependencies cannot be read
        directory = split_project(cell.settings.project)[0]
        return ".git" in cell.settings.copy or bool(directory and takes_version_from_git(project.root / directory))


class Snapshots:
    """Holds a tar archive of the code for each cell. Cells with the same contents share one."""

    def __init__(
        self, project: Project, cells: Sequence[Cell], reports: Path, scratch: Path, matrix_files: Collection[str]
    ) -> None:
        """`matrix_files` names the matrix and its lock. They are left out of the hash, as they have their own."""
        self._contents = find_cell_contents(project, cells, reports)
        # The contents that are the same in every shard, whichever cells it runs.
        self._common = replace(next(iter(self._contents.values())), copied=(), history=False)
        distinct = dict.fromkeys([self._common, *self._contents.values()])
        self._archives = {one: scratch / f"source-{n}.tar" for n, one in enumerate(distinct)}
        trees = {one: write_snapshot(project.root, one, tar, directory=CODE) for one, tar in self._archives.items()}
        omitted = OmittedFiles(project.root)
        # For each cell, the warnings about files that plain pytest would see and the cell does not.
        self.warnings = {
            cell.id: omitted.warnings(cell, self._contents[cell.id], trees[self._contents[cell.id]].stranded)
            for cell in cells
        }
        self._matrix_files = matrix_files
        # CI may keep each shard's own log beside its reports, and the shards must still count as the same code.
        inside = f"{os.path.relpath(reports.resolve(), project.root)}/"
        self._beside_reports = [
            name for name in trees[self._common].sources if name.startswith(inside) and not name.endswith(".py")
        ]
        self._hashes: Once[str] = Once()

    def archive(self, cell_id: str) -> Path:
        return self._archives[self._contents[cell_id]]

    def hash(self, cell_id: str | None = None) -> str:
        archive = self._archives[self._contents[cell_id] if cell_id else self._common]
        skipped = frozenset((*self._matrix_files, *(() if cell_id else self._beside_reports)))
        return self._hashes.get((archive, skipped), lambda: _hash_contents(archive, skipped))


def _hash_contents(archive: Path, skipped: Collection[str]) -> str:
    """Hash only what git tracks, and no times, directories or umask, so that two checkouts of a commit agree."""
    total = hashlib.sha256()
    with tarfile.open(archive) as tar:
        for member in tar:
            name = member.name.removeprefix(f"{CODE}/")
            if not (member.isdir() or name in skipped or name.startswith((".git/objects", ".git/index"))):
                content = tar.extractfile(member) if member.isfile() else None
                file_hash = (
                    hashlib.file_digest(cast(io.BufferedReader, content), "sha256").hexdigest() if content else ""
                )
                total.update(repr((name, member.mode & stat.S_IXUSR, member.linkname, file_hash)).encode())
    return total.hexdigest()


def describe_missing_files(root: Path, cells: Sequence[Cell]) -> list[str]:
    """Return warnings about missing test paths and `copy` globs. A mount or `before` may still supply the files."""
    warnings = []
    tests = (
        (cell.settings.workdir, test) for cell in cells for test in cell.settings.tests if not cell.settings.command
    )
    for workdir, entry in dict.fromkeys(tests):
        path = root / workdir / entry.partition("::")[0]
        if not entry.startswith("/") and not os.path.lexists(path):
            nearest = find_nearest(path.name, [sibling.name for sibling in path.parent.glob("*")])
            warnings.append(
                f'tests names "{entry}", which is not there' + (f'; did you mean "{nearest}"?' if nearest else "")
            )
    patterns = dict.fromkeys(pattern for cell in cells for pattern in cell.settings.copy)
    return warnings + [
        f'copy has "{pattern}", which matches nothing' for pattern in patterns if not expand_glob(root, pattern)
    ]
