"""Warns if a cell's copy of the code lacks something that plain pytest would see."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.host.pytest_files import (
    find_configuration,
    find_test_files,
    is_pytest_file,
    is_searched,
    is_test_module,
)
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reports.ownership import is_own_cell
from dlc_matrix.runtimes.container import CONTAINER_PATHS
from dlc_matrix.runtimes.payload import CODE
from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.text import abbreviate_names, join_names

# Caches, backups, and what installing the project creates again.
_NOT_PACKAGE_DATA = re.compile(
    r"[.#].*|.*~|__pycache__|build|dist|target|node_modules|_*version_*\.pyi?|Thumbs\.db"
    r"|.*\.(py[cod]|so(\.[\d.]+)?|dylib|dll|[acho]|cpp|egg-info|log|orig|rej|bak)|.*,cover"
)


class OmittedFiles:
    """Searches the ignored directories only once for all cells."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._ignored: Once[list[Path]] = Once()
        self._package_data: Once[list[str]] = Once()

    def warnings(self, cell: Cell, contents: SnapshotContents, stranded_links: Sequence[str]) -> tuple[str, ...]:
        return (
            *self._warn_of_pytest_files(cell, contents),
            *self._warn_of_package_data(contents),
            *self._warn_of_links(stranded_links, cell.settings.mounts),
        )

    def _warn_of_package_data(self, contents: SnapshotContents) -> Iterator[str]:
        """Tests often skip themselves without such files, for example if translations have not been compiled."""
        names = self._package_data.get(contents.ignored, lambda: list(filter(self._is_package_data, contents.ignored)))
        # A directory counts as provided if `copy` takes anything from it.
        missing = [
            name
            for name in names
            if not any(Path(name).is_relative_to(path) or Path(path).is_relative_to(name) for path in contents.copied)
        ]
        if missing:
            yield (
                f"the cells do not get {abbreviate_names(missing, 3)}, which git ignores inside a package; "
                "if the tests need such files, add them to copy, or create them in before"
            )

    def _is_package_data(self, name: str) -> bool:
        path = Path(name)
        if is_pytest_file(path.name) or any(part.startswith("test") for part in path.parts[:-1]):
            return False  # Tests often write their output next to themselves.
        if any(map(_NOT_PACKAGE_DATA.fullmatch, path.parts)):
            return False
        in_package = any((self._root / parent / "__init__.py").is_file() for parent in path.parents[:-1])
        return in_package and _holds_data(self._root / path)

    def _warn_of_links(self, stranded: Sequence[str], mounts: Sequence[str]) -> Iterator[str]:
        if links := [name for name in stranded if self._needs_a_mount(name, mounts)]:
            yield (
                f"the cells get {abbreviate_names(links)} as a link without its target; "
                "if the tests need the target, add it to mounts, or to copy if git ignores it"
            )

    def _warn_of_pytest_files(self, cell: Cell, contents: SnapshotContents) -> Iterator[str]:
        settings = cell.settings
        if settings.command and not any("pytest" in command for command in settings.command):
            return
        entries = [test.partition("::")[0] for test in settings.tests if not (settings.command or test.startswith("/"))]
        starts = [Path(os.path.normpath(self._root / settings.workdir / entry)) for entry in entries or ["."]]
        yield from self._warn_of_outer_configuration(cell, starts)
        yield from self._warn_of_ignored_tests(contents, starts)

    def _warn_of_outer_configuration(self, cell: Cell, starts: list[Path]) -> Iterator[str]:
        if any(argument.startswith(("-c", "--config-file")) for argument in cell.settings.pytest_args):
            return
        used = find_configuration(Path(os.path.commonpath(starts)))
        if above := [os.path.relpath(path, self._root) for path in used if not path.is_relative_to(self._root)]:
            yield (
                f"plain pytest would use {join_names(above)}, but the cells get nothing above the matrix file's "
                "directory; move the matrix file up and set workdir, or add a pytest.ini beside it"
            )

    def _warn_of_ignored_tests(self, contents: SnapshotContents, starts: list[Path]) -> Iterator[str]:
        def is_used(path: Path) -> bool:
            # Other files, such as conftest.py, also apply to the directories below their own.
            directory = None if is_test_module(path.name) else path.parent
            return any(path.is_relative_to(start) or directory in start.parents for start in starts)

        files = self._ignored.get(contents.ignored, lambda: list(self._find_ignored(contents)))
        copied = [self._root / path for path in contents.copied]
        missing = [
            path.relative_to(self._root).as_posix()
            for path in files
            if is_used(path) and not any(map(path.is_relative_to, copied))
        ]
        if missing and contents.git_error:
            raise UsageError(
                f"cannot tell whether {abbreviate_names(missing)} is part of the code: .gitignore matches it, and git "
                f"cannot list the tracked files ({contents.git_error}); repair git, or add it to copy"
            )
        if missing:
            names = abbreviate_names(missing)
            yield f"the cells do not get {names}, which git ignores; use `git add --force`, or add it to copy"
        elif contents.git_error:
            yield f"git cannot list the tracked files ({contents.git_error}), so .gitignore applies to them too"

    def _find_ignored(self, contents: SnapshotContents) -> Iterator[Path]:
        for name in contents.ignored:
            path = self._root / name
            if not all(is_searched(self._root / parent) for parent in Path(name).parents[:-1]):
                continue
            if not path.is_dir():
                if is_pytest_file(path.name):
                    yield path
            elif is_searched(path):
                yield from (file for file in find_test_files(path) if not any(map(is_own_cell, file.parents)))

    def _needs_a_mount(self, link: str, mounts: Sequence[str]) -> bool:
        if any((self._root / directory / "pyvenv.cfg").exists() for directory in Path(link).parents):
            return False
        in_cell = Path(os.path.normpath(Path(CONTAINER_PATHS.top, CODE, link).parent / (self._root / link).readlink()))
        return not any(in_cell.is_relative_to(mount.split(":")[1]) for mount in mounts)


def _holds_data(path: Path) -> bool:
    """Switching branches can leave a directory that has nothing but caches."""
    for _, directories, files in os.walk(path):
        if not all(map(_NOT_PACKAGE_DATA.fullmatch, files)):
            return True
        directories[:] = [name for name in directories if not _NOT_PACKAGE_DATA.fullmatch(name)]
    return path.is_file()
