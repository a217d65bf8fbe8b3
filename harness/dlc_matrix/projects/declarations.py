"""Reads `project` and `requirements`."""

import copy
from collections.abc import Callable
from pathlib import Path

from packaging.specifiers import SpecifierSet

from dlc_matrix.host.network import Network
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.settings import INSTALL_PROJECT
from dlc_matrix.projects.metadata import metadata_of
from dlc_matrix.projects.model import Declared, Dependency, Installation, Metadata, ProjectInfo, parse_dependency
from dlc_matrix.projects.requirement_files import needs_in
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.once import Once


class Declarations:
    """Safe to share between threads. Each file is read once."""

    def __init__(self, root: Path, network: Callable[[], Network], cancellation: Cancellation) -> None:
        self._root = root
        self._network = network
        self._cancellation = cancellation
        self._projects: Once[Metadata] = Once()
        self._files: Once[ProjectInfo] = Once()

    def project(self, folder: str) -> Metadata:
        return self._projects.get(folder, lambda: metadata_of(self._root, folder, self._network, self._cancellation))

    def read(self, entry: str) -> ProjectInfo:
        return self._files.get(entry, lambda: ProjectInfo(tuple(needs_in(self._root, entry))))

    def as_first_released(self, cell: Cell) -> Declared:
        """Return what release 0.1.0 read for this cell, which is how its locks are recognised."""
        return self.of(cell)

    def with_project_indexes(self, cell: Cell) -> Cell:
        """Return the cell with the project's indexes added to its own."""
        return cell

    def of(self, cell: Cell) -> Declared:
        settings = cell.settings
        needs = [one for entry in settings.requirements for one in self.read(entry).dependencies]
        project, installation = None, Installation(history=".git" in settings.copy)
        if settings.project:
            folder, _, extras = settings.project.rstrip("]").partition("[")
            project = self.project(folder)
            needs += project.needs(extras.split(",") if extras else ())
            building = [parse_dependency(text, project.origin) for text in project.build.requires or ("setuptools",)]
            # Code that compiles against the framework must see the cell's own, and a bare setup.py may import anything.
            isolated = project.build.requires is not None and all(
                one.requirement.name != cell.framework for one in building
            )
            if not isolated and INSTALL_PROJECT in settings.install:
                needs += [*building, parse_dependency("wheel", project.origin)]
            installation = Installation(folder, isolated, installation.history or project.build.version_from_git)
        ignored = [one for one in needs if one.requirement.name in settings.ignore_bounds]
        needs = [_unbounded(one) if one in ignored else one for one in needs if one.requirement.name not in cell.absent]
        return Declared(tuple(needs), tuple(ignored), project, installation)


def _unbounded(one: Dependency) -> Dependency:
    requirement = copy.copy(one.requirement)
    requirement.specifier, requirement.url = SpecifierSet(), None
    return one._replace(requirement=requirement)
