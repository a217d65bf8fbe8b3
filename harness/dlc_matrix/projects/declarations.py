"""Turns a cell's `project` and `requirements` settings into its declared dependencies."""

import dataclasses
from collections.abc import Callable, Iterable
from pathlib import Path

from dlc_matrix.catalog.frameworks import DEFAULT_PYTHON
from dlc_matrix.errors import CellError
from dlc_matrix.host.architecture import host_architecture
from dlc_matrix.host.network import Network
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.projects import assembly, first_release, pyproject
from dlc_matrix.projects.addresses import find_package_name
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import report_malformed
from dlc_matrix.projects.lock_files import read_project_lock
from dlc_matrix.projects.markers import Interpreter
from dlc_matrix.projects.metadata import load_metadata, load_standard_metadata
from dlc_matrix.projects.model import DeclaredDependencies, Metadata, ProjectError, ProjectInfo, ProjectLock
from dlc_matrix.projects.readers import read_entry, split_entry
from dlc_matrix.util.concurrency import Cancellation, Once


class Declarations:
    """Reads a project on demand and caches each result. It is safe to share between threads."""

    def __init__(
        self,
        root: Path,
        network: Callable[[], Network],
        cancellation: Cancellation,
        locked_requirements: Callable[[], Iterable[str]] = tuple,
        has_first_release_lock: Callable[[], bool] = bool,
    ) -> None:
        """`locked_requirements` returns the requirements in matrix.lock, from which unnamed URLs get their names."""
        self._has_first_release_lock = has_first_release_lock
        self._root = root.absolute()
        self._network = network
        self._cancellation = cancellation
        self._locked_requirements = locked_requirements
        self._metadata: Once[Metadata] = Once()
        self._names: Once[str] = Once()
        self._entries: Once[ProjectInfo] = Once()
        self._collected: Once[Collector] = Once()
        self._locks: Once[ProjectLock] = Once()
        self._declared: Once[DeclaredDependencies] = Once()

    def project(self, directory: str) -> Metadata:
        """Return the project's metadata, with its sources applied and its local packages' dependencies included."""
        return self._metadata.get(("resolved", directory), lambda: self._resolve_project(directory))

    def read(self, entry: str) -> ProjectInfo:
        """Read one entry of `requirements`. If the entry installs the project itself, that part is left out."""
        return self._entries.get(entry, lambda: self._read(entry))

    def for_cell(self, cell: Cell) -> DeclaredDependencies:
        """Return the cell's dependencies.

        If only release 0.1.0 could read them, return what it read, with `error` set.
        """
        try:
            return self._declared.get(_cache_key(cell), lambda: self._declare(cell))
        except CellError as error:
            if self._has_first_release_lock() and (earlier := self.read_as_first_release(cell)):
                return dataclasses.replace(earlier, error=error)
            raise

    def _declare(self, cell: Cell) -> DeclaredDependencies:
        lock = self._project_lock(cell) if cell.axes.get("resolution") == "locked" else None
        return assembly.build_declaration(cell, self._collect(cell), lock)

    def read_as_first_release(self, cell: Cell) -> DeclaredDependencies | None:
        """Return what release 0.1.0 read for this cell, or None if that release could not have locked it."""

        def declare() -> DeclaredDependencies:
            entries = cell.settings.requirements
            directory, extras = assembly.split_project(cell.settings.project)
            dependencies = [
                dependency for entry in entries for dependency in first_release.read_entry(self._root, entry)
            ]
            project = self._standard_metadata(directory) if directory else None
            dependencies += project.list_dependencies(extras) if project else ()
            return assembly.apply_cell_settings(cell, dependencies, project)

        if cell.axes.get("resolution") == "locked":
            return None
        try:
            return self._declared.get(("first release", _cache_key(cell)), declare)
        except CellError:
            return None

    def add_project_indexes(self, cell: Cell) -> Cell:
        """Return the cell with the project's indexes added. An index that the matrix names takes precedence."""
        if self.for_cell(cell).error:
            return cell
        indexes = {**self._collect(cell).indexes, **cell.settings.indexes}
        if indexes == cell.settings.indexes:
            return cell
        return dataclasses.replace(cell, settings=dataclasses.replace(cell.settings, indexes=indexes))

    def _load(self, path: str) -> Metadata:
        return self._metadata.get(path, lambda: load_metadata(self._root, path, self._network, self._cancellation))

    def _standard_metadata(self, directory: str) -> Metadata:
        return self._metadata.get(
            ("standard", directory),
            lambda: load_standard_metadata(self._root, directory, self._network, self._cancellation),
        )

    def _find_name(self, address: str, origin: str) -> str:
        return self._names.get(
            address,
            lambda: find_package_name(address, origin, self._locked_requirements(), self._network, self._cancellation),
        )

    def _collector(self, interpreter: Interpreter | None = None) -> Collector:
        interpreter = interpreter or Interpreter(DEFAULT_PYTHON, host_architecture())
        return Collector(self._root, interpreter, self._load, self._find_name)

    def _list_directories(self, cell: Cell) -> list[Path]:
        """Return the directories whose settings and lock file apply to the cell."""
        project = assembly.split_project(cell.settings.project)[0]
        files = [self._root / split_entry(entry)[0] for entry in cell.settings.requirements]
        directories = [self._root / project] if project else []
        directories += [file.parent for file in files if file.name == pyproject.FILE]
        return list(dict.fromkeys(directories)) or ([self._root] if files else [])

    def _project_lock(self, cell: Cell) -> ProjectLock:
        directories = (*self._list_directories(cell), self._root)
        return self._locks.get(directories, lambda: read_project_lock(self._root, directories))

    def _collect(self, cell: Cell) -> Collector:
        settings = cell.settings
        interpreter = Interpreter(cell.python, settings.platform or host_architecture())

        def collect() -> Collector:
            collector = self._collector(interpreter)
            for entry in settings.requirements:
                read_entry(collector, entry)
            directory, extras = assembly.split_project(settings.project)
            if directory:
                self._load(directory).check_extras(extras)
                collector.add_local(self._root / directory, extras, "project")
            assembly.add_local_dependencies(collector, project=directory)
            for path in self._list_directories(cell):
                pyproject.apply_settings(collector, path)
            assembly.add_local_dependencies(collector, project=directory)  # An override may name a local package.
            return collector

        return self._collected.get((settings.project, settings.requirements, interpreter), collect)

    def _read(self, entry: str) -> ProjectInfo:
        collector = self._collector()
        read_entry(collector, entry)
        assembly.add_local_dependencies(collector, skipped=".")
        if (path := self._root / split_entry(entry)[0]).name == pyproject.FILE:
            pyproject.apply_settings(collector, path.parent)
        extras = (extra for package in collector.local if package.path == "." for extra in package.extras)
        return ProjectInfo(
            tuple(collector.dependencies),
            collector.python,
            collector.cuda,
            collector.indexes,
            tuple(dict.fromkeys(extras)),
            collector.env,
            collector.list_warnings(),
        )

    def _resolve_project(self, directory: str) -> Metadata:
        metadata = self._load(directory)
        requires, cuda = {}, None
        for extra, texts in metadata.requires.items():
            collector = self._collector()
            own = [text for text in texts if metadata.is_itself(text)]
            try:
                with report_malformed(metadata.origin):
                    others = [text for text in texts if text not in own]
                    pyproject.add_requirements(collector, self._root / directory, others, metadata.origin, extra=extra)
                    assembly.add_local_dependencies(collector, skipped=directory)
            except ProjectError:
                requires[extra] = texts  # The error is reported if a cell asks for this extra.
                continue
            requires[extra] = [*own, *(str(dependency.requirement) for dependency in collector.dependencies)]
            if not extra:
                cuda = collector.cuda
        return dataclasses.replace(metadata, requires=requires, cuda=cuda)


def _cache_key(cell: Cell) -> object:
    settings = cell.settings
    read = (settings.project, settings.requirements, settings.ignore_bounds, settings.install, settings.copy)
    with_own_index = tuple(name for name, options in cell.options.items() if options.index)
    return (*read, settings.platform, cell.python, tuple(cell.axes.items()), with_own_index)
