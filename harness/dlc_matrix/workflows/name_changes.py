"""Looks up when the names that a failed cell lacked were removed or added. Without a network it finds nothing."""

import contextlib
import os
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from importlib.util import decode_source
from pathlib import Path

from packaging.version import InvalidVersion, Version

from dlc_matrix.analysis.name_changes import describe_name_changes
from dlc_matrix.catalog.modules import list_modules
from dlc_matrix.errors import CellError, UsageError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.results.model import CellResult, Diagnosis, NameChange, NameKind
from dlc_matrix.symbols.model import State, Symbol
from dlc_matrix.symbols.releases import Releases
from dlc_matrix.symbols.search import find_history_around
from dlc_matrix.symbols.syntax import parse
from dlc_matrix.symbols.usage import find_uses
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.explain import Explainer
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Project

# The lookup only adds to a report, so it must not hold the report up for long.
_SECONDS_TO_REACH_INDEX = 15
_SECONDS_IN_ALL = 90
_MAX_NAMES_IN_CELL = 5
_MAX_CANDIDATES = 3


@dataclass(frozen=True)
class FailedCell:
    cell: Cell
    result: CellResult
    diagnoses: Sequence[Diagnosis]


@dataclass(frozen=True)
class _Candidate:
    """A symbol that the error may be about."""

    package: str
    version: Version
    symbol: Symbol


def record_name_changes(
    project: Project,
    cells: Sequence[Cell],
    results: Sequence[CellResult],
    explainer: Explainer,
    reports: ReportDirectory,
    progress: Progress,
) -> list[CellResult]:
    """Return the results with their name changes, and write again those that have any."""
    by_id = {cell.id: cell for cell in cells}
    failures = (FailedCell(by_id[one.id], one, explainer.list_diagnoses(one)) for one in results if one.status.failing)
    found = find_name_changes(project, failures, progress)
    updated = []
    for result in results:
        if changes := found.get(result.id):
            result = replace(result, name_changes=changes, diagnosis=describe_name_changes(result.diagnosis, changes))
            reports.write_cell(result)
        updated.append(result)
    return updated


def find_name_changes(
    project: Project, failures: Iterable[FailedCell], progress: Progress
) -> dict[str, tuple[NameChange, ...]]:
    """Return the changes by cell id."""
    questions = [
        (failure, diagnosis, candidates)
        for failure in failures
        for diagnosis in _list_missing_names(failure.diagnoses)
        if (candidates := _list_candidates(project.root, failure.result, diagnosis))
    ]
    if not questions or project.cancellation.requested or os.environ.get("UV_OFFLINE", "").lower() in ("1", "true"):
        return {}
    finder = _Finder(project)
    changes: dict[str, tuple[NameChange, ...]] = {}

    def find_all() -> None:
        try:
            for failure, diagnosis, candidates in questions:
                found = (finder.find(failure.cell, diagnosis, candidate) for candidate in candidates)
                if change := next(filter(None, found), None):
                    changes[failure.result.id] = (*changes.get(failure.result.id, ()), change)
        except CellError:
            pass  # The index cannot be reached, or the time is up.
        finally:
            finder.cancellation.request()

    with (
        progress.task("looking for the releases that have the missing names"),
        project.cancellation.stopping(finder.cancellation.request),
        finder.cancellation.stopping(finder.has_answered.set),
    ):
        threading.Thread(target=find_all, daemon=True).start()
        if finder.has_answered.wait(_SECONDS_TO_REACH_INDEX):
            with contextlib.suppress(CellError):
                finder.cancellation.sleep(_SECONDS_IN_ALL)
        finder.cancellation.request()
    return dict(changes)


class _Finder:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._releases: dict[object, Releases] = {}
        self.has_answered = threading.Event()
        self.cancellation = Cancellation()

    def find(self, cell: Cell, diagnosis: Diagnosis, candidate: _Candidate) -> NameChange | None:
        """Return a change only if the source confirms that the cell's release lacks the symbol."""
        history = find_history_around(self._list_releases(cell, candidate.package), candidate.symbol, candidate.version)
        span = history.find_span(candidate.version) if history else None
        if not (history and span and span.state is State.ABSENT and diagnosis.missing):
            return None
        before, after = (
            neighbour if neighbour and neighbour.state is State.PRESENT else None
            for neighbour in (history.get_neighbour(span, -1), history.get_neighbour(span, 1))
        )
        if not (before or after):
            return None
        return NameChange(
            diagnosis.missing,
            candidate.package,
            str(candidate.symbol),
            str(candidate.version),
            last_present=str(before.last) if before else None,
            removed_in=str(span.first) if before else None,
            added_in=str(after.first) if after else None,
        )

    def _list_releases(self, cell: Cell, package: str) -> Releases:
        index = cell.get_options(package).index
        key = (package, index, *cell.indexes.items())
        if key not in self._releases:
            network = self._project.network().with_indexes(cell.indexes)
            self._releases[key] = Releases(package, network, self.cancellation, None if index == "pytorch" else index)
            self.has_answered.set()
        return self._releases[key]


def _list_missing_names(diagnoses: Iterable[Diagnosis]) -> list[Diagnosis]:
    kinds = (NameKind.MODULE, NameKind.NAME, NameKind.KEYWORD)
    by_name = {one.missing: one for one in diagnoses if one.missing and one.missing.path and one.missing.kind in kinds}
    return list(by_name.values())[:_MAX_NAMES_IN_CELL]


def _list_candidates(root: Path, result: CellResult, diagnosis: Diagnosis) -> list[_Candidate]:
    """An error such as `Trainer.__init__() got an unexpected keyword argument` does not say where Trainer is from."""
    missing, versions = diagnosis.missing, {**result.pins, **result.versions}
    versions.pop("python", None)
    if not (missing and missing.path):
        return []
    try:
        printed = Symbol.parse(missing.path)
    except UsageError:
        return []
    owners = {module: package for package in versions for module in list_modules(package)}
    if missing.package in versions and printed.path.partition(".")[0].islower() and "." in printed.path:
        owners.setdefault(printed.path.partition(".")[0], missing.package)
    symbols = [printed, *_list_uses_near(root / result.workdir, diagnosis, printed, owners)]
    if missing.package in versions:
        symbols.append(Symbol(f"{list_modules(missing.package)[0]}.{printed.path}", printed.keyword))
    candidates = []
    for symbol in dict.fromkeys(symbols):
        top_level, _, rest = symbol.path.partition(".")
        if top_level in owners and rest.partition(".")[0] != top_level:
            with contextlib.suppress(InvalidVersion):
                version = Version(Version(versions[owners[top_level]]).public)
                candidates.append(_Candidate(owners[top_level], version, symbol))
    return candidates[:_MAX_CANDIDATES]


def _list_uses_near(root: Path, diagnosis: Diagnosis, printed: Symbol, modules: Collection[str]) -> list[Symbol]:
    """Return the symbols with the missing name that the failing file uses, the nearest to the failing line first."""
    file, _, line = (diagnosis.location or "").rpartition(":")
    path = root / file
    try:
        if not (line.isdigit() and path.resolve().is_relative_to(root.resolve()) and path.is_file()):
            return []
        uses = find_uses(parse(decode_source(path.read_bytes())), file, modules)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return []
    last_name = printed.path.rpartition(".")[2]
    return [
        use.symbol
        for use in sorted(uses, key=lambda use: abs(use.line - int(line)))
        if use.symbol.keyword == printed.keyword
        # The error may name the base class of what the line calls.
        and (use.symbol.path.rpartition(".")[2] == last_name or (printed.keyword and use.line == int(line)))
    ]
