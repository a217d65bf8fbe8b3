"""Chooses `project`, `requirements` and `tests` from what a repository declares."""

import dataclasses
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from dlc_matrix.errors import BuildError, CellError, HostError
from dlc_matrix.projects.declarations import Declarations
from dlc_matrix.projects.discovery import discovers_flat_layout, is_installable
from dlc_matrix.projects.files import has_build_files
from dlc_matrix.projects.model import Dependency, Metadata, ProjectError, ProjectInfo
from dlc_matrix.projects.readers import find_sources
from dlc_matrix.starting.code import CodeSummary
from dlc_matrix.util.text import abbreviate_names, first_line, join_names

# In the order of preference.
_TEST_NAMES = ("test", "tests", "testing", "pytest", "unit", "unittest", "unit-tests", "test-core", "dev-test", "ci")
_DEVELOPMENT_NAMES = ("dev", "develop", "development", "devel", "dev-dependencies")
# A development group with one of these is for much more than tests, so only what the tests import is taken from it.
_DOCUMENTATION_TOOLS = re.compile(r"sphinx|mkdocs|jupyter|notebook|pdoc|nbdev|quartodoc|zensical")
_MAX_DEVELOPMENT_GROUP_SIZE = 25


@dataclass(frozen=True)
class Group:
    """An extra of the project, or an entry for `requirements`."""

    name: str  # This is "" for the runtime dependencies.
    entry: str | None  # This is None for an extra.
    info: ProjectInfo

    @property
    def label(self) -> str:
        return self.entry or f".[{self.name}]"

    @property
    def packages(self) -> set[str]:
        return {dependency.requirement.name for dependency in self.info.dependencies if not dependency.constraint}

    @property
    def is_for_development(self) -> bool:
        return self.name in (*_TEST_NAMES, *_DEVELOPMENT_NAMES) or "test" in self.name

    @property
    def is_too_broad(self) -> bool:
        return len(self.packages) > _MAX_DEVELOPMENT_GROUP_SIZE or any(map(_DOCUMENTATION_TOOLS.search, self.packages))


@dataclass(frozen=True)
class Survey:
    """What `init` has found in a repository, and which of its groups the cells install."""

    code: CodeSummary
    project: Metadata | None
    groups: tuple[Group, ...]
    chosen: tuple[Group, ...] = ()
    # Packages that none of the chosen groups installs, each with its value in the matrix.
    packages: dict[str, str] = field(default_factory=dict)
    # Groups that cannot be locked as a whole. Single packages may still be taken from them.
    rejected: tuple[Group, ...] = ()
    warnings: tuple[str, ...] = ()

    def with_groups(self, groups: Iterable[Group]) -> "Survey":
        return dataclasses.replace(
            self, chosen=(*self.chosen, *(group for group in groups if group not in self.chosen))
        )

    @property
    def extras(self) -> list[str]:
        return list(dict.fromkeys(extra for group in self.chosen for extra in group.info.extras))

    @property
    def dependencies(self) -> list[Dependency]:
        own = self.project.list_dependencies(self.extras) if self.project else []
        return [*own, *(dependency for group in self.chosen for dependency in group.info.dependencies)]

    @property
    def runtime_packages(self) -> set[str]:
        """The packages that all of the project's users install."""
        own = (
            {dependency.requirement.name for dependency in self.project.list_dependencies([])}
            if self.project
            else set()
        )
        return own.union(*(group.packages for group in self.chosen if not group.name))

    @property
    def cuda(self) -> str | None:
        hints = [self.project.cuda if self.project else None, *(group.info.cuda for group in self.chosen)]
        return next(filter(None, hints), None)

    @property
    def settings(self) -> dict[str, object]:
        extras = f"[{','.join(self.extras)}]" if self.extras else ""
        settings = {
            "project": f".{extras}" if self.project else None,
            "requirements": [group.entry for group in self.chosen if group.entry],
            "tests": list(self.code.tests),
            "env": {name: value for group in self.chosen for name, value in group.info.env.items()},
        }
        return {key: value for key, value in settings.items() if value}


def survey_project(root: Path, code: CodeSummary, declarations: Declarations) -> Survey:
    warnings = [] if code.has_tests else ["no test files were found; name them with `tests`, or set `command`"]
    if code.left_out:
        warnings.append(
            f"`tests` leaves out {abbreviate_names(code.left_out)}; "
            "to run everything that plain pytest runs, remove `tests` from the matrix"
        )
    project = None
    if is_installable(root):
        try:
            project = declarations.project(".")
        except ProjectError as error:
            warnings.append(f"the project is not installed in the cells: {error.message}")
    if project and discovers_flat_layout(root):
        warnings.append(
            "setuptools will take the reports directory for a package, which breaks `pip install .` outside the cells; "
            "to prevent that, list your packages under [tool.setuptools]"
        )
    groups, unreadable = _read_groups(root, project, declarations)
    runtime = (
        [] if project and project.requires[""] else [group for group in groups if not group.name and group.packages][:1]
    )
    chosen = [*runtime, *_choose_test_groups(groups)]
    # If the runtime or test dependencies cannot be read, the matrix would be wrong, so that is an error.
    needed = [] if runtime or (project and project.requires[""]) else [""]
    needed += [] if any(group.name for group in chosen) else _TEST_NAMES
    if blocking := [error for name, error in unreadable if name in needed]:
        raise blocking[0]
    warnings += [
        first_line(error.message) for name, error in unreadable if name in ("", *_TEST_NAMES, *_DEVELOPMENT_NAMES)
    ]
    if not (project or chosen) and (inner := [path.name for path in sorted(root.iterdir()) if has_build_files(path)]):
        warnings.append(
            f"this directory declares no dependencies, but there are projects in {join_names(inner)}; "
            f"to test one, run `dlc-matrix init -f {inner[0]}/matrix.toml`"
        )
    return Survey(code, project, tuple(groups), tuple(chosen), warnings=tuple(warnings))


def _read_groups(
    root: Path, project: Metadata | None, declarations: Declarations
) -> tuple[list[Group], list[tuple[str, CellError]]]:
    groups: list[Group] = []
    unreadable: list[tuple[str, CellError]] = []
    for extra in filter(None, project.requires if project else ()):
        try:
            needs = project.list_dependencies([extra])[len(project.list_dependencies([])) :] if project else []
            groups.append(Group(extra, None, ProjectInfo(tuple(needs), extras=(extra,))))
        except ProjectError as error:
            unreadable.append((extra, error))
    for source in find_sources(root):
        if project and re.fullmatch(r"pyproject\.toml(\[.*\])?", source.entry):
            continue
        try:
            info = declarations.read(source.entry)
            if project:
                project.check_extras(info.extras)
            groups.append(Group(source.name, source.entry, info))
        except (BuildError, HostError) as error:  # A URL in the entry may be unreachable.
            unreadable.append((source.name, error))
    return groups, unreadable


def _choose_test_groups(groups: list[Group]) -> list[Group]:
    """Projects often split what their tests need between an extra and a group, so the best of each is taken."""
    for names in (_TEST_NAMES, _DEVELOPMENT_NAMES):
        named = sorted((group for group in groups if group.name in names), key=lambda group: names.index(group.name))
        usable = [group for group in named if names is _TEST_NAMES or not group.is_too_broad]
        extras, entries = [group for group in usable if not group.entry], [group for group in usable if group.entry]
        if usable:
            return [*extras[:1], *entries[:1]]
    return []
