"""The Python API, which the `dlc_matrix` package exports. It calls the same workflows as the command line.

Nothing here prints, exits the process or installs a signal handler. Warnings go to the logger `dlc_matrix`.
"""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypedDict, TypeVar

from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import CancelledError, CellError, ExitCode, MatrixError, UsageError
from dlc_matrix.matrix.document import InvalidValueError
from dlc_matrix.matrix.selection import Selection
from dlc_matrix.matrix.settings import COVERS
from dlc_matrix.matrix.values import parse_duration
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.results.model import CellResult, Status
from dlc_matrix.runtimes.registry import list_runtimes
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import suggest_choice
from dlc_matrix.workflows.merge import load_verdict
from dlc_matrix.workflows.planning import PlanRequest, plan_to_list
from dlc_matrix.workflows.progress import QuietProgress
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.run import RunRequest, run_matrix

__all__ = [
    "Cancellation",
    "CancelledError",
    "CellError",
    "CellReport",
    "ExitCode",
    "MatrixError",
    "Metric",
    "PlannedCell",
    "Results",
    "Status",
    "UsageError",
    "load_results",
    "plan",
    "run",
]

_T = TypeVar("_T")
_PathLike = str | os.PathLike[str]

_logger = logging.getLogger("dlc_matrix")
_logger.addHandler(logging.NullHandler())


@dataclass(frozen=True)
class PlannedCell:
    id: str
    axes: Mapping[str, str]
    # Why the cell's versions could not be chosen, such as an unreachable index. Such a cell cannot run.
    error: str | None = None


class Metric(TypedDict):
    test: str | None  # None for a value that was read from the log
    name: str
    value: float


@dataclass(frozen=True)
class CellReport:
    """One cell's result. The fields mean the same as in results.json."""

    id: str
    axes: Mapping[str, str]
    status: Status
    reason_code: str
    reason: str
    allowed: bool
    deviations: tuple[str, ...]
    notes: tuple[str, ...]
    tests: Mapping[str, int]
    versions: Mapping[str, str]
    metrics: list[Metric]
    seconds: float


@dataclass(frozen=True)
class Results:
    exit_code: ExitCode
    cells: tuple[CellReport, ...]
    # The ids of the cells that a cover or `last_failed` left out, and a sentence for each way that the run was reduced.
    left_out: tuple[str, ...] = ()
    omissions: tuple[str, ...] = ()


def plan(
    file: _PathLike = "matrix.toml",
    *,
    cells: Iterable[str] = (),
    all_tables: bool = False,
    with_versions: Iterable[str] = (),
    shard: tuple[int, int] | None = None,
    durations: _PathLike | None = None,
    cover: str | None = None,
) -> list[PlannedCell]:
    """Return the cells that `dlc-matrix plan` lists. Neither the matrix nor its lock is changed.

    Raises UsageError if an argument, the matrix or the lock is invalid.
    """
    path = _check_path("file", file)
    request = _make_plan_request(cells, all_tables, with_versions, shard, durations, cover)
    cancellation = Cancellation()
    planned = _call_interruptibly(lambda: plan_to_list(Project(path, cancellation), request), cancellation)
    for warning in planned.warnings:
        _logger.warning("%s", warning)
    return [
        PlannedCell(cell.id, dict(cell.shown_axes), cell.error.message if cell.error else None)
        for cell in planned.cells
    ]


def run(
    file: _PathLike = "matrix.toml",
    *,
    cells: Iterable[str] = (),
    all_tables: bool = False,
    with_versions: Iterable[str] = (),
    shard: tuple[int, int] | None = None,
    durations: _PathLike | None = None,
    cover: str | None = None,
    runtime: str | None = None,
    strict: bool = False,
    locked: bool = False,
    out: _PathLike = "reports",
    jobs: int | None = None,
    pytest_args: Iterable[str] = (),
    resume: bool = False,
    last_failed: bool = False,
    budget: str | None = None,
    baseline: _PathLike | None = None,
    cancellation: Cancellation | None = None,
) -> Results:
    """Run the matrix as `dlc-matrix run` does, write the reports to `out`, and return the results.

    A cell that fails or cannot run is a result, not an exception. Raises UsageError if an argument, the matrix or the
    lock is invalid, CellError if the run ends before it has cells to report on, and OSError if `out` is not writable.
    """
    if runtime is not None and runtime not in list_runtimes("run"):
        raise UsageError(f'there is no runtime "{runtime}"; {suggest_choice(str(runtime), list_runtimes("run"))}')
    if jobs is not None and not _is_positive_int(jobs):
        raise UsageError(f"jobs must be a whole number from 1, found {jobs!r}")
    plan_request = _make_plan_request(cells, all_tables, with_versions, shard, durations, cover)
    request = RunRequest(
        _check_path("file", file),
        replace(plan_request, runtime=runtime, strict=strict, locked=locked),
        _check_path("out", out),
        jobs=jobs,
        pytest_args=_check_strings("pytest_args", pytest_args),
        resume=resume,
        last_failed=last_failed,
        budget=None if budget is None else _parse_budget(budget),
        baseline=None if baseline is None else _check_path("baseline", baseline),
    )
    progress = QuietProgress(lambda warning: _logger.warning("%s", warning))
    cancellation = cancellation or Cancellation()
    result = _call_interruptibly(lambda: run_matrix(request, progress, cancellation), cancellation)
    return _make_results(result)


def load_results(path: _PathLike = "reports") -> Results:
    """Return the results in a reports directory, without changing it. Several runs below it are merged.

    Raises UsageError if the directory has no readable reports, or has runs that cannot be merged.
    """
    return _make_results(load_verdict(_check_path("path", path)))


def _call_interruptibly(work: Callable[[], _T], cancellation: Cancellation) -> _T:
    """Run `work` on its own thread, so that a KeyboardInterrupt cancels it cleanly before it reaches the caller."""
    with ThreadPoolExecutor(1, "dlc-matrix") as pool:
        future = pool.submit(work)
        try:
            future.exception()  # waits without raising the work's own exception
        except BaseException:
            cancellation.request()
            raise
    return future.result()


def _make_plan_request(
    cells: Iterable[str],
    all_tables: bool,
    with_versions: Iterable[str],
    shard: tuple[int, int] | None,
    durations: _PathLike | None,
    cover: str | None,
) -> PlanRequest:
    if cover is not None and cover not in COVERS:
        raise UsageError(f'cover must be "all" or "pairs", found {cover!r}')
    if shard is not None and not (
        isinstance(shard, tuple) and len(shard) == 2 and all(map(_is_positive_int, shard)) and shard[0] <= shard[1]
    ):
        raise UsageError(f"shard must be (K, N) with K from 1 to N, such as (1, 4), found {shard!r}")
    return PlanRequest(
        Selection(_check_strings("cells", cells), all_tables),
        _check_strings("with_versions", with_versions),
        shard,
        None if durations is None else _check_path("durations", durations),
        cover=cover,
    )


def _parse_budget(budget: object) -> float:
    try:
        return parse_duration(budget)
    except InvalidValueError as error:
        raise UsageError(f"budget: {error}") from None


def _check_strings(name: str, value: object) -> tuple[str, ...]:
    # A string is iterable too, and would silently be read as a list of its characters.
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        items = tuple(value)
        if all(isinstance(item, str) for item in items):
            return items
    # The value is not quoted, because it may hold a secret.
    raise UsageError(f'{name} must be a list of strings, such as ["one", "two"]')


def _check_path(name: str, value: object) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value):
        raise UsageError(f"{name} must be a path, found {value!r}")
    return Path(value)


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _make_results(run: RunResult) -> Results:
    return Results(
        run.code,
        tuple(map(_make_cell_report, run.results)),
        tuple(cell.id for cell in run.left_out),
        tuple(omission.message for omission in list_omissions(run)),
    )


def _make_cell_report(result: CellResult) -> CellReport:
    return CellReport(
        id=result.id,
        axes=dict(result.axes),
        status=result.status,
        reason_code=str(result.reason.code),
        reason=result.reason.message,
        allowed=result.allowed,
        deviations=tuple(map(str, result.deviations)),
        notes=result.notes,
        tests=result.counts,
        versions=dict(result.versions),
        metrics=[Metric(test=test, name=name, value=value) for test, name, value in result.metrics],
        seconds=result.seconds,
    )
