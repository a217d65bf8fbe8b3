"""Merges the cells' measurements with coverage.py, and writes its reports.

This module runs as a program in the directory of the code, because coverage.py finds the project's settings and
names its files relative to the working directory.
"""

import contextlib
import hashlib
import io
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import coverage
import msgspec
from coverage.files import GlobMatcher, prep_patterns

from dlc_matrix.reports.coverage_files import DATA_FILE, XML_FILE
from dlc_matrix.results.coverage import CoverageSummary

_TEST_FILE = re.compile(r"(.*/)?(tests?/.*|test_[^/]*|[^/]*_test\.py|conftest\.py)")


@dataclass(frozen=True)
class _File:
    path: str
    sha256: str
    lines: list[int]
    arcs: list[tuple[int, int]]


@dataclass(frozen=True)
class _Measurement:
    """The file that `incell/measurement.py` writes."""

    format: Literal[1]
    branch: bool
    files: list[_File]


def write_reports(cells: Mapping[str, Sequence[str]], out: Path) -> CoverageSummary:
    """`cells` has the paths of each cell's measurements."""
    project = coverage.Coverage(data_file=str(out / DATA_FILE))
    sources = [*_get_list(project, "run:source"), *_get_list(project, "run:source_pkgs")]
    sources += _get_list(project, "run:source_dirs")
    # The paths are already those of the repository, and the project's plugins are installed only in the cells.
    for option in ("run:source", "run:source_pkgs", "run:source_dirs", "run:plugins"):
        project.set_option(option, [])
    project.set_option("paths", {})
    project.set_option("run:parallel", False)

    # Each file is read twice, so that only one is in memory at a time.
    hashes: dict[str, set[str]] = defaultdict(set)
    branch, usable, damaged = True, [], set()
    for cell, path in ((cell, path) for cell, paths in cells.items() for path in paths):
        if (measurement := _load(path)) is None:
            damaged.add(cell)
        elif measurement.files:
            usable.append((cell, path))
            branch &= measurement.branch
            for file in measurement.files:
                hashes[file.path].add(file.sha256)
    names = _select_files(project, sources, hashes)
    if not names:
        return CoverageSummary(incomplete=tuple(cells), problem="no cell measured a file of the project")
    _write_data(project, usable, names, branch=branch)

    measured = tuple(dict.fromkeys(cell for cell, _ in usable))
    incomplete = tuple(cell for cell in cells if cell in damaged or cell not in measured)
    shown = [name for name in names if _can_report(project, name, hashes.get(name, ()))]
    left_out = tuple(sorted(names.difference(shown)))
    if not shown:
        problem = "the code that the cells measured is not here; run this in a checkout of the same commit"
        return CoverageSummary(None, branch, measured, incomplete, left_out, problem)
    percent = project.report(sorted(shown), file=io.StringIO())
    project.xml_report(sorted(shown), outfile=str(out / XML_FILE))
    project.html_report(sorted(shown), directory=str(out), show_contexts=True)
    return CoverageSummary(percent, branch, measured, incomplete, left_out)


def _load(path: str) -> _Measurement | None:
    try:
        return msgspec.json.decode(Path(path).read_bytes(), type=_Measurement)
    except (OSError, ValueError):
        return None


def _get_list(project: coverage.Coverage, option: str) -> list[str]:
    return cast(list[str], project.get_option(option) or [])


def _select_files(project: coverage.Coverage, sources: Sequence[str], measured: Iterable[str]) -> set[str]:
    """Return the project's files, including those that no test imported. Its own settings come first."""
    names = {name for name in measured if not Path(name).is_absolute() and ".." not in Path(name).parts}
    # A source is a directory, or the name of a package that may be anywhere, such as under src/.
    directories = [Path(source).resolve() for source in sources if Path(source).is_dir()]
    packages = [f"/{source.replace('.', '/')}/" for source in sources if not Path(source).is_dir()]
    names |= _list_siblings(names, directories)
    if sources:
        names = {
            name
            for name in names
            if any(map(Path(name).absolute().is_relative_to, directories))
            or any(package in f"/{name.removesuffix('.py')}/" for package in packages)
        }
    elif include := _get_list(project, "run:include"):
        names = _match(names, include)
    elif not _get_list(project, "report:include"):
        code = {name for name in names if not _TEST_FILE.fullmatch(name)}
        names = code or names
    return names - _match(names, _get_list(project, "run:omit"))


def _match(names: Iterable[str], patterns: Sequence[str]) -> set[str]:
    matcher = GlobMatcher(prep_patterns(patterns))
    return {name for name in names if patterns and matcher.match(str(Path(name).absolute()))}


def _list_siblings(names: Iterable[str], directories: Sequence[Path]) -> set[str]:
    """Return all modules of the packages that have one of these files, and of the source directories."""
    parents = {parent for name in names for parent in Path(name).parents[:-1]}
    pending = [parent for parent in parents if (parent / "__init__.py").is_file()]
    pending += [directory.relative_to(Path.cwd()) for directory in directories if directory.is_relative_to(Path.cwd())]
    found, seen = set[str](), set[Path]()
    while pending:
        if (directory := pending.pop()) not in seen and not directory.is_symlink():
            seen.add(directory)
            found.update(str(path) for path in directory.glob("*.py") if path.name[0] != "." and not path.is_symlink())
            pending += [path.parent for path in directory.glob("*/__init__.py")]
    return found


def _write_data(
    project: coverage.Coverage, measurements: Sequence[tuple[str, str]], names: Collection[str], *, branch: bool
) -> None:
    """Each cell is a context. Branches are kept only if every cell measured them."""
    keys = {name: name if project.get_option("run:relative_files") else str(Path(name).resolve()) for name in names}
    data = project.get_data()
    for cell, path in measurements:
        data.set_context(cell)
        measurement = _load(path)
        for file in measurement.files if measurement else ():
            if file.path in keys and branch:
                data.add_arcs({keys[file.path]: file.arcs})
            elif file.path in keys:
                data.add_lines({keys[file.path]: file.lines})
    (data.add_arcs if branch else data.add_lines)({})  # the data must have a kind before files can be added
    data.touch_files(keys.values())
    data.write()


def _can_report(project: coverage.Coverage, name: str, hashes: Collection[str]) -> bool:
    """Line numbers mean nothing unless the source here is the one that every cell ran."""
    with contextlib.suppress(OSError, coverage.CoverageException):
        if Path(name).is_file() and set(hashes) <= {hashlib.sha256(Path(name).read_bytes()).hexdigest()}:
            project.analysis2(name)
            return True
    return False


def main(request: Path, out: Path, answer: Path) -> None:
    try:
        summary = write_reports(msgspec.json.decode(request.read_bytes(), type=dict[str, list[str]]), out)
    except (coverage.CoverageException, OSError) as error:
        summary = CoverageSummary(problem=f"coverage.py failed: {error}")
    answer.write_bytes(msgspec.json.encode(summary))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
