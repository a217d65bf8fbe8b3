"""Combines the outcomes of a cell's tasks into the cell's result."""

import dataclasses
import errno
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.specifiers import SpecifierSet

from dlc_matrix.analysis.metrics import PrintedMetrics
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.secrets import Masker
from dlc_matrix.images.image import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.events import TestRunState
from dlc_matrix.results.masking import mask_result
from dlc_matrix.results.model import CellResult, ExitStatus, Outcome, Reason, Status
from dlc_matrix.results.verdict import Verdict, judge_cell_error, judge_run
from dlc_matrix.runtimes.base import Preflight
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.tasks import Part, Task
from dlc_matrix.util.text import first_line

_ALLOWED_REASONS = (ReasonCode.SKIPPED_WITHOUT_GPU, ReasonCode.OVER_BUDGET)
UNFINISHED: Verdict = Status.NOT_RUN, Reason(ReasonCode.UNFINISHED, "the run has not finished this cell")


@dataclass(frozen=True)
class CellSetup:
    """What is known about a cell before its tests run. Each stage of a run fills in more of it."""

    cell: Cell
    root: Path  # the directory of the code under test
    warnings: tuple[str, ...] = ()  # about files that the cell's copy of the code lacks
    secrets: dict[str, str] = field(default_factory=dict)
    preflight: Preflight | None = None
    pins: dict[str, str] = field(default_factory=dict)
    image: Image | None = None
    fingerprint: str | None = None
    run_started: str | None = None
    last_failed: tuple[str, ...] = ()  # the tests that --last-failed selects

    @property
    def deviations(self) -> tuple[Deviation, ...]:
        return tuple(deviation for stage in (self.image, self.preflight) if stage for deviation in stage.deviations)


@dataclass(frozen=True)
class TaskOutcome:
    """What happened in one task. While the task runs, its `events` and `metrics` keep growing."""

    task: Task
    events: TestRunState
    metrics: PrintedMetrics
    exit_status: ExitStatus | None = None  # None until the task's process has ended
    gpus: tuple[Gpu, ...] = ()
    seconds: float = 0.0
    # The cell's verdict, if the task ended in a way that its events do not show.
    stopped: Verdict | None = None


def combine(setup: CellSetup, outcomes: Sequence[TaskOutcome], stopped: Verdict | None = None) -> CellResult:
    """Return the cell's result. A missing part or a missing test is never a pass.

    `stopped` is the verdict of a cell that was stopped from outside, such as by a failed build or by Ctrl-C.
    """
    cell, image = setup.cell, setup.image
    events = _merge_events([outcome.events for outcome in outcomes])
    status, reason = stopped or _decide(setup, outcomes, events)
    locked = image.locked if image else None
    notes = [*cell.notes, *setup.warnings, *(setup.preflight.warnings if setup.preflight else ())]
    if locked:
        notes += [*locked.notes, *locked.warnings, *_describe_replaced_packages(locked, events.installed)]
    gpus = dict.fromkeys(gpu for outcome in outcomes for gpu in outcome.gpus)
    metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.values}
    result = CellResult(
        cell.id,
        cell.shown_axes,
        status,
        reason,
        setup.deviations,
        events.cases(first_line(reason.message)),
        events.installed,
        events.imported,
        allowed=reason.code in _ALLOWED_REASONS or (status.failing and cell.settings.allow_failure),
        seconds=sum((outcome.seconds for outcome in outcomes), 0.0),
        runtime=setup.preflight.runtime.name if setup.preflight else None,
        ignored_bounds=locked.declared.list_ignored_bounds(locked.versions) if locked else (),
        image=image.tag if image else None,
        digest=image.digest if image else None,
        gpus=tuple(f"{gpu.name} ({gpu.uuid}, driver {gpu.driver})" for gpu in gpus),
        fingerprint=setup.fingerprint,
        table=cell.table,
        workdir=cell.settings.workdir,
        pins=setup.pins,
        log_metrics=tuple(metrics.items()),
        gates=cell.settings.gates,
        allow_failure=cell.settings.allow_failure,
        notes=tuple(notes),
        run_started=setup.run_started,
        only_failed=bool(setup.last_failed and outcomes),
    )
    return mask_result(result, Masker(setup.secrets), setup.root)


def has_every_part(outcomes: Sequence[TaskOutcome]) -> bool:
    """Tell whether each part of the cell has ended exactly once."""
    ended = {outcome.task.part for outcome in outcomes if outcome.exit_status or outcome.stopped}
    count = len(outcomes)
    return count > 0 and ended == {Part(index, count) for index in range(1, count + 1)}


def judge_error(error: Exception) -> Verdict:
    """Return the verdict of a cell that an exception stopped. Even a bug in dlc-matrix costs only that cell."""
    if isinstance(error, CellError):
        return judge_cell_error(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return judge_cell_error(HostError(ReasonCode.NO_DISK, f"this machine's disk is full; free some space\n{error}"))
    trace = "".join(traceback.format_exception(error))
    message = f"dlc-matrix itself failed ({error!r}); please report this\n{trace}"
    return judge_cell_error(HostError(ReasonCode.INTERNAL_ERROR, message))


def _decide(setup: CellSetup, outcomes: Sequence[TaskOutcome], events: TestRunState) -> Verdict:
    """Judge the merged events. Judging each part alone would fail a part whose tests were all skipped."""
    for outcome in outcomes:
        if outcome.stopped:
            return outcome.stopped
    if not has_every_part(outcomes):
        return UNFINISHED
    statuses = [outcome.exit_status for outcome in outcomes if outcome.exit_status]
    worst = max(statuses, key=lambda status: (status.overdue, status.out_of_memory, abs(status.exit_code)))
    had_gpus = bool(setup.preflight and (setup.preflight.gpus or setup.preflight.placement.gpus))
    return judge_run(events, worst, had_gpus=had_gpus, deviated=bool(setup.deviations))


def _merge_events(parts: Sequence[TestRunState]) -> TestRunState:
    if len(parts) < 2:
        return parts[0] if parts else TestRunState()
    # A test that several parts report keeps its worst outcome.
    cases = sorted((case for part in parts for case in part.reported.values()), key=lambda case: _rank(case.outcome))
    return dataclasses.replace(
        parts[0],
        installed={name: version for part in parts for name, version in part.installed.items()},
        imported={name: version for part in parts for name, version in part.imported.items()},
        problems=[problem for part in parts for problem in part.problems],
        launches=[launch for part in parts for launch in part.launches],
        dead_workers=sum(part.dead_workers for part in parts),
        gpus_work=all(part.gpus_work for part in parts),
        ended=all(part.ended and part.launches for part in parts),
        collected=dict.fromkeys(test for part in parts for test in part.collected),
        running=dict.fromkeys(test for part in parts for test in part.running),
        reported={case.id: case for case in cases},
        victims=[test for part in parts for test in part.victims],
        stack="\n\n".join(part.stack for part in parts if part.stack),
        collection_errors={path: error for part in parts for path, error in part.collection_errors.items()},
    )


def _rank(outcome: Outcome) -> int:
    return list(Outcome).index(outcome)


def _describe_replaced_packages(locked: LockedCell, installed: dict[str, str]) -> Iterator[str]:
    """Yield a note for each locked package that the cell replaced. Replacing one that the matrix names is an error."""
    for name, version in locked.releases.items():
        found = installed.get(name, version)
        if found != version and name not in locked.cell.packages and not _is_same_release(found, version):
            yield f"{name} is locked at {version}, but the cell replaced it with {found}"


def _is_same_release(found: str, version: str) -> bool:
    try:
        return SpecifierSet(f"=={version}").contains(found, prereleases=True)
    except ValueError:
        return False
