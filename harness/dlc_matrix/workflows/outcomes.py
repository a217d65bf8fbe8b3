"""Combines the outcomes of a cell's tasks into the cell's result."""

import dataclasses
import errno
import traceback
from collections import Counter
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
from dlc_matrix.results.model import OUTCOME_RANKS, CellResult, ExitStatus, PartResult, Reason, Split, Status
from dlc_matrix.results.parts import check_agreement, describe_share, summarize_part
from dlc_matrix.results.verdict import Verdict, judge_cell_error, judge_run
from dlc_matrix.runtimes.base import Preflight
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.tasks import Part, Task
from dlc_matrix.util.text import first_line, pluralize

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
    parts: tuple[Part, ...] = ()  # the parts that this run takes, once they are chosen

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
    notes: tuple[str, ...] = ()  # about GPUs that failed


def combine(setup: CellSetup, outcomes: Sequence[TaskOutcome], stopped: Verdict | None = None) -> CellResult:
    """Return the cell's result. A missing part or a missing test is never a pass.

    `stopped` is the verdict of a cell that was stopped from outside, such as by a failed build or by Ctrl-C.
    """
    cell, image = setup.cell, setup.image
    events = _merge_events([outcome.events for outcome in outcomes])
    split = _summarize_parts(setup, outcomes, events)
    deviations = setup.deviations
    if events.skipped_threshold:
        deviations += (Deviation("cov-fail-under", f"{events.skipped_threshold:g}%", "no check, as the cell is split"),)
    if split and len(split.parts) < split.count:
        deviations += (describe_share(split),)
    status, reason = stopped or _decide(setup, outcomes, events, split, deviated=bool(deviations))
    locked = image.locked if image else None
    notes = [*cell.notes, *setup.warnings, *(setup.preflight.warnings if setup.preflight else ())]
    if locked:
        notes += [*locked.notes, *locked.warnings, *_describe_replaced_packages(locked, events.installed)]
    notes += dict.fromkeys(note for outcome in outcomes for note in (*outcome.notes, *outcome.events.notes))
    gpus = dict.fromkeys(gpu for outcome in outcomes for gpu in outcome.gpus)
    metrics = {name: value for outcome in outcomes for name, value in outcome.metrics.values}
    result = CellResult(
        cell.id,
        cell.shown_axes,
        status,
        reason,
        deviations,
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
        split=split,
        coverage=cell.settings.coverage,
    )
    return mask_result(result, Masker(setup.secrets), setup.root)


def has_every_part(setup: CellSetup, outcomes: Sequence[TaskOutcome]) -> bool:
    """Tell whether each part that this run takes has ended exactly once."""
    ended = [outcome.task.part for outcome in outcomes if outcome.exit_status or outcome.stopped]
    return Counter(ended) == Counter(setup.parts or (Part(),))


def judge_error(error: Exception) -> Verdict:
    """Return the verdict of a cell that an exception stopped. Even a bug in dlc-matrix costs only that cell."""
    if isinstance(error, CellError):
        return judge_cell_error(error)
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return judge_cell_error(HostError(ReasonCode.NO_DISK, f"this machine's disk is full; free some space\n{error}"))
    trace = "".join(traceback.format_exception(error))
    message = f"dlc-matrix itself failed ({error!r}); please report this\n{trace}"
    return judge_cell_error(HostError(ReasonCode.INTERNAL_ERROR, message))


def _summarize_parts(setup: CellSetup, outcomes: Sequence[TaskOutcome], events: TestRunState) -> Split | None:
    if not setup.parts or setup.parts[0].count == 1:
        return None
    parts = {part.index: PartResult(part.index) for part in setup.parts}
    for outcome in outcomes:
        index = outcome.task.part.index
        finished = _judge_part(setup, outcome)[0] is not Status.NOT_RUN
        parts[index] = summarize_part(index, outcome.events, outcome.seconds, finished=finished)
    return Split(setup.parts[0].count, tuple(parts.values()), tuple(events.setups))


def _judge_part(setup: CellSetup, outcome: TaskOutcome) -> Verdict:
    if outcome.stopped or not outcome.exit_status:
        return outcome.stopped or UNFINISHED
    return judge_run(outcome.events, outcome.exit_status, had_gpus=_had_gpus(setup), deviated=False, whole=False)


def _had_gpus(setup: CellSetup) -> bool:
    return bool(setup.preflight and (setup.preflight.gpus or setup.preflight.placement.gpus))


def _decide(
    setup: CellSetup, outcomes: Sequence[TaskOutcome], events: TestRunState, split: Split | None, *, deviated: bool
) -> Verdict:
    """Judge the merged events. Judging each part alone would fail a part whose tests were all skipped."""
    if not has_every_part(setup, outcomes):
        return UNFINISHED
    if split and (problem := _find_broken_part(setup, outcomes, split)):
        return problem
    for outcome in outcomes:
        if outcome.stopped:
            return outcome.stopped
    statuses = [outcome.exit_status for outcome in outcomes if outcome.exit_status]
    worst = max(statuses, key=lambda status: (status.overdue, status.out_of_memory, abs(status.exit_code)))
    whole = split is None or len(split.parts) == split.count
    return judge_run(events, worst, had_gpus=_had_gpus(setup), deviated=deviated, whole=whole)


def _find_broken_part(setup: CellSetup, outcomes: Sequence[TaskOutcome], split: Split) -> Verdict | None:
    """Return the cell's verdict if more is wrong with its parts than that some tests failed."""
    verdicts = [(outcome.task.part, *_judge_part(setup, outcome)) for outcome in outcomes]
    failed_tests = [reason for _, _, reason in verdicts if reason.code == ReasonCode.TESTS_FAILED]
    broken = [verdict for verdict in verdicts if not verdict[1].passing and verdict[2] not in failed_tests]
    if broken:
        part, status, reason = max(broken, key=lambda verdict: verdict[1].failing)
        if status is Status.NOT_RUN and failed_tests and reason.code != ReasonCode.CANCELLED:
            failed = sum(case.outcome.failing for outcome in outcomes for case in outcome.events.reported.values())
            message = f"{pluralize(failed, 'test')} failed, and {part} did not run: {reason.message}"
            return Status.FAILED, Reason(ReasonCode.TESTS_FAILED, message)
        in_every_part = len(broken) == split.count and all(verdict[2] == reason for verdict in broken)
        return status, reason if in_every_part else Reason(reason.code, f"{part}: {reason.message}")

    def find_example(*indexes: int) -> str | None:
        one, other = (
            {test for part in outcome.events.divisions[0] for test in part}
            for outcome in outcomes
            if outcome.task.part.index in indexes
        )
        return Masker(setup.secrets).name(min(one ^ other))

    divided = [part for part in split.parts if part.collection or not failed_tests]
    return check_agreement(divided, find_example) if divided else None


def _merge_events(parts: Sequence[TestRunState]) -> TestRunState:
    if len(parts) < 2:
        return parts[0] if parts else TestRunState()
    # A test that several parts report keeps its worst outcome.
    reported = (case for part in parts for case in part.reported.values())
    cases = sorted(reported, key=lambda case: OUTCOME_RANKS[case.outcome])
    return dataclasses.replace(
        parts[0],
        installed={name: version for part in parts for name, version in part.installed.items()},
        imported={name: version for part in parts for name, version in part.imported.items()},
        problems=[problem for part in parts for problem in part.problems],
        launches=[launch for part in parts for launch in part.launches],
        dead_workers=sum(part.dead_workers for part in parts),
        setups=[setup for part in parts for setup in part.setups],
        recordings={test: found for part in parts for test, found in part.recordings.items()},
        skipped_threshold=max(part.skipped_threshold for part in parts),
        gpus_work=all(part.gpus_work for part in parts),
        ended=all(part.ended and part.launches for part in parts),
        collected=dict.fromkeys(test for part in parts for test in part.collected),
        running=dict.fromkeys(test for part in parts for test in part.running),
        reported={case.id: case for case in cases},
        victims=[test for part in parts for test in part.victims],
        stack="\n\n".join(part.stack for part in parts if part.stack),
        collection_errors={path: error for part in parts for path, error in part.collection_errors.items()},
    )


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
