"""Finds a repository's tests, and the third-party modules that the tests and the code under test import."""

import os
import re
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path, PurePosixPath

from dlc_matrix.catalog.modules import find_plugins, list_providers
from dlc_matrix.host.snapshot import select_contents
from dlc_matrix.starting.imports import ImportKind, Scan, scan_file
from dlc_matrix.starting.pytest_config import PytestConfig, read_pytest_config

_TEST_DIRECTORIES = ("tests", "test", "unittests", "unit_tests", "testing")
# Top-level directories that contain neither the code under test nor its tests.
_UNRELATED_DIRECTORIES = re.compile(
    r"benchmarks?|build|demos?|dist|docs?|examples?|extern(al)?|notebooks|third_?party|tutorials|vendor"
)
# This includes the modules that only some supported Python versions have.
_STANDARD_LIBRARY = sys.stdlib_module_names | {"annotationlib", "compression", "distutils", "imp"}
# The imports of at most this many of the project's own files are counted, which is enough to rank packages.
_MAX_SAMPLED_FILES = 600


@dataclass(frozen=True)
class CodeSummary:
    # The value for `tests`. It is empty where pytest finds them by itself.
    tests: tuple[str, ...]
    has_tests: bool
    # Each third-party module that the tests import, directly or through the project's modules.
    test_needs: dict[str, ImportKind]
    plugins: frozenset[str]
    # For each third-party module, the fraction of the project's files that import it.
    usage: dict[str, float]
    # The third-party modules that at least one of the project's files imports unconditionally.
    required: frozenset[str]
    # What plain pytest would collect but `tests` leaves out.
    left_out: tuple[str, ...] = ()


def read_code(root: Path) -> CodeSummary:
    config = read_pytest_config(root)
    files = _Files(root)
    test_files = [path for path in files.paths if _is_test_file(path, config)]
    directories = [] if config.words("testpaths") else _choose_test_directories(test_files)
    outside = [str(path) for path in test_files if not _is_under(path, directories or ["."])]
    collectors = _list_other_collectors(files, config)
    if collectors and not outside:
        directories = []  # Naming them would only lose tests, such as the doctests of the package.
    left_out = [*(f"what {collector} collects elsewhere" for collector in collectors), *outside] if directories else []
    test_files = [path for path in test_files if _is_under(path, config.words("testpaths") or directories or ["."])]
    parents = {parent for path in test_files for parent in path.parents}
    test_files += [path for path in files.paths if path.name == "conftest.py" and path.parent in parents]

    own = [
        path
        for path in files.paths
        if not _UNRELATED_DIRECTORIES.fullmatch(path.parts[0]) and not _belongs_to_tests(path, config)
    ]
    own = own[:: len(own) // _MAX_SAMPLED_FILES + 1]
    imports_by_file = [dict(sorted(files.list_external_imports(path), key=lambda item: item[1])) for path in own]
    counts = Counter(module for modules in imports_by_file for module in modules)
    return CodeSummary(
        tests=tuple(directories),
        has_tests=bool(test_files),
        test_needs=_find_test_imports(test_files, files, config),
        plugins=frozenset(_find_used_plugins([files.scan(path) for path in test_files], config)),
        usage={module: count / len(own) for module, count in counts.items()},
        required=frozenset(
            module for modules in imports_by_file for module in modules if modules[module] is ImportKind.REQUIRED
        ),
        left_out=tuple(left_out),
    )


class _Files:
    """The Python files that would be copied into a cell."""

    def __init__(self, root: Path) -> None:
        self.paths = sorted(list_python_files(root))
        self.scan = cache(lambda path: scan_file(root / path))
        self._files = set(self.paths)
        self._directories = {parent for path in self.paths for parent in path.parents}
        # A name from anywhere in the repository may be importable, since tests often add to sys.path.
        self._names = {path.stem for path in self.paths} | {directory.name for directory in self._directories}

    def list_external_imports(self, path: PurePosixPath) -> Iterator[tuple[str, ImportKind]]:
        for imported in self.scan(path).imports:
            top = imported.module.partition(".")[0]
            if not top or top in _STANDARD_LIBRARY or self.find_own_files(path, imported.module):
                continue
            # A file such as integrations/wandb.py is named after the package that it imports.
            if top not in self._names or list_providers(top):
                yield top, imported.kind

    def find_own_files(self, importer: PurePosixPath, module: str) -> list[PurePosixPath]:
        """Return the repository's files that this import runs."""
        parts = module.lstrip(".").split(".")
        if level := len(module) - len(module.lstrip(".")):
            bases = list(importer.parents[level - 1 : level])
        else:
            # pytest adds the first directory above a test that is not a package to sys.path.
            above = (directory for directory in importer.parents if directory / "__init__.py" not in self._files)
            beside = [next(above, PurePosixPath())]
            bases = [PurePosixPath(), PurePosixPath("src"), *(() if list_providers(parts[0]) else beside)]
        for base in bases:
            prefixes = [base.joinpath(*parts[: count + 1]) for count in range(len(parts))]
            names = (path for prefix in prefixes for path in (prefix / "__init__.py", PurePosixPath(f"{prefix}.py")))
            if found := [path for path in names if path in self._files]:
                return found
        return []


def list_python_files(root: Path) -> Iterator[PurePosixPath]:
    ignored = set(select_contents(root, []).ignored)
    for directory, children, names in os.walk(root):
        base = PurePosixPath(Path(directory).relative_to(root))
        children[:] = [
            child
            for child in children
            if not (
                child.startswith(".") or str(base / child) in ignored or Path(directory, child, "pyvenv.cfg").exists()
            )
        ]
        yield from (base / name for name in names if name.endswith(".py") and str(base / name) not in ignored)


def _is_test_file(path: PurePosixPath, config: PytestConfig) -> bool:
    excluded = _is_under(path, config.ignored) or any(
        fnmatchcase(directory.name, glob) or fnmatchcase(str(directory), glob)
        for glob in config.words("norecursedirs")
        for directory in path.parents[:-1]
    )
    return any(path.match(glob) for glob in config.test_patterns if glob) and not excluded


def _belongs_to_tests(path: PurePosixPath, config: PytestConfig) -> bool:
    by_name = path.name in ("conftest.py", "setup.py") or any(map(path.match, ("test_*.py", "*_test.py")))
    return by_name or not {"tests", "test"}.isdisjoint(path.parts) or _is_under(path, config.ignored)


def _is_under(path: PurePosixPath, globs: list[str]) -> bool:
    places = [str(place) for place in (path, *path.parents)]
    return any(fnmatchcase(place, str(PurePosixPath(glob))) for glob in globs for place in places)


def _list_other_collectors(files: _Files, config: PytestConfig) -> list[str]:
    """Return the options and the conftest.py that make pytest collect more than test modules."""
    conftest = PurePosixPath("conftest.py")
    has_hook = conftest in files.paths and "pytest_collect_file" in files.scan(conftest).functions
    return [*config.collecting_options, *([str(conftest)] if has_hook else [])]


def _choose_test_directories(test_files: list[PurePosixPath]) -> list[str]:
    """Prefer a top-level test directory, then test directories inside packages, then any directory with tests."""
    nested = [
        path for path in test_files if len(path.parts) > 1 and not _UNRELATED_DIRECTORIES.fullmatch(path.parts[0])
    ]
    tops = {path.parts[0] for path in nested}
    if named := [name for name in _TEST_DIRECTORIES if name in tops]:
        return named
    inner = {
        str(directories[-1])
        for path in nested
        if (directories := [directory for directory in path.parents if directory.name in _TEST_DIRECTORIES[:2]])
    }
    loose = [path for path in nested if not _is_under(path, list(inner))]
    if inner and len(inner) <= 4 and len(loose) < len(nested) / 4:
        return sorted(inner)
    return sorted(tops) if len(nested) >= sum(len(path.parts) == 1 for path in test_files) else []


def _find_test_imports(test_files: list[PurePosixPath], files: _Files, config: PytestConfig) -> dict[str, ImportKind]:
    needs: dict[str, ImportKind] = {}
    pending, seen = list(test_files), set(test_files)
    while pending:
        path = pending.pop()
        is_test = _belongs_to_tests(path, config)
        for module, kind in files.list_external_imports(path):
            if is_test or kind is ImportKind.REQUIRED:
                needs[module] = max(kind, needs.get(module, kind))
        required = (imported.module for imported in files.scan(path).imports if imported.kind is ImportKind.REQUIRED)
        reached = {own for module in required for own in files.find_own_files(path, module)} - seen
        seen |= reached
        pending += reached
    return needs


def _find_used_plugins(scans: list[Scan], config: PytestConfig) -> set[str]:
    marks = {mark for scan in scans for mark in scan.marks} - config.own_marks
    fixtures = {name for scan in scans for name in scan.arguments} - {name for scan in scans for name in scan.functions}
    return config.plugins | find_plugins("mark", marks) | find_plugins("fixture", fixtures)
