"""Collects a run's results. Each cell gets exactly one, which is written to disk as soon as it is known."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace

from dlc_matrix.analysis.metrics import PrintedMetrics
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import CancelledError, ExitCode
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.text import format_status
from dlc_matrix.results.events import TestRunState
from dlc_matrix.results.model import CellResult, RunMetadata, exit_code
from dlc_matrix.results.verdict import Verdict
from dlc_matrix.scheduling.tasks import Part, Task
from dlc_matrix.workflows.explain import Explainer
from dlc_matrix.workflows.outcomes import UNFINISHED, CellSetup, TaskOutcome, combine, has_every_part, judge_error
from dlc_matrix.workflows.progress import Progress

# At most this share of a run's time is spent on writing interim reports.
_INTERIM_REPORT_SHARE = 0.05
# Interim reports would delay the start of the first cell, and have nothing to add before then.
_FIRST_SAVE_SECONDS = 1.0
# The longest that diagnosing failures may keep a run from noticing that it was cancelled.
_DIAGNOSIS_SECONDS = 0.3


class ResultCollector:
    """Holds what is known about each cell until the cell has a result. Safe to share between threads."""

    def __init__(
        self,
        setups: Sequence[CellSetup],
        reports: ReportDirectory,
        explainer: Explainer,
        progress: Progress,
    ) -> None:
        self._reports = reports
        self._explainer = explainer
        self._progress = progress
        self._setups = {setup.cell.id: setup for setup in setups}
        self._outcomes: dict[str, dict[Part, TaskOutcome]] = {cell_id: {} for cell_id in self._setups}
        self._results: dict[str, CellResult] = {}
        self._lock = threading.Lock()
        # How far each cell had come in the last interim reports, and when the next ones may be written.
        self._saved_positions: dict[str, tuple[object, ...]] = {}
        self._next_save = time.monotonic() + _FIRST_SAVE_SECONDS

    def list_pending(self) -> list[CellSetup]:
        """Return the cells that have no result yet."""
        return [setup for cell_id, setup in self._setups.items() if cell_id not in self._results]

    def list_results(self) -> list[CellResult]:
        with self._lock:
            return list(self._results.values())

    def update(self, setup: CellSetup) -> CellSetup:
        """Store what is now known about a cell, so that its result includes it even if the next stage fails."""
        self._setups[setup.cell.id] = setup
        return setup

    def observe(self, outcome: TaskOutcome) -> None:
        """Store a task's latest outcome, which may be unfinished."""
        self._outcomes[outcome.task.cell.id][outcome.task.part] = outcome

    def finish(self, outcome: TaskOutcome) -> None:
        """Store a task's final outcome, and record the cell's result if this was its last part."""
        cell_id = outcome.task.cell.id
        self.observe(outcome)
        if has_every_part(self._setups[cell_id], outcomes := self._list_outcomes(cell_id)):
            self.record(combine(self._setups[cell_id], outcomes))

    def fail(self, cell_id: str, error: Exception) -> None:
        """Record an error as the cell's result."""
        self.record(self._make_error_result(cell_id, error))

    def fail_task(self, task: Task, error: Exception) -> None:
        """Record an error as a task's outcome. The cell's other parts go on."""
        known = self._outcomes[task.cell.id].get(task.part) or TaskOutcome(task, TestRunState(), PrintedMetrics(()))
        self.finish(replace(known, stopped=judge_error(error)))

    def skip(self, cell_id: str, verdict: Verdict) -> None:
        """Record the result of a cell that is not going to run."""
        self.record(combine(self._setups[cell_id], (), verdict))

    @contextlib.contextmanager
    def isolate(self, cell_id: str) -> Iterator[None]:
        """Record any exception as this cell's result, so that the other cells continue."""
        try:
            yield
        except Exception as error:
            self.fail(cell_id, error)

    def record(self, result: CellResult) -> None:
        """Apply the cell's gates, diagnose it and write its reports. Only a cell's first result counts."""
        result = self._explainer.judged(result, self._results)
        with self._lock:
            if result.id in self._results:
                return
            try:
                self._reports.write_cell(result)
            except OSError as error:
                if not result.status.failing:  # a pass without a report does not count
                    result = self._make_error_result(result.id, error)
            self._append_to_log(result)
            self._results[result.id] = result
            self._progress.finished(result)

    def catch_up(self, metadata: RunMetadata) -> None:
        """Write the outcomes so far, so that a killed run keeps them, and diagnose the latest failures."""
        started = time.monotonic()
        if started >= self._next_save:
            with self._lock:
                self._write_interim_reports(metadata)
            self._next_save = started + (time.monotonic() - started) / _INTERIM_REPORT_SHARE
        until = time.monotonic() + _DIAGNOSIS_SECONDS
        for setup in self.list_pending():
            for outcome in self._list_outcomes(setup.cell.id):
                while outcome.events.new_failures and time.monotonic() < until:
                    self._explainer.diagnose_early(outcome.events.new_failures.popleft())

    def close(self) -> list[CellResult]:
        """Return every cell's result. A cell can be without one only if the run was cancelled."""
        for setup in self.list_pending():
            self.fail(setup.cell.id, CancelledError())
        return [self._apply_gates_again(self._results[cell_id]) for cell_id in self._setups]

    def _list_outcomes(self, cell_id: str) -> list[TaskOutcome]:
        return sorted(self._outcomes[cell_id].values(), key=lambda outcome: outcome.task.part.index)

    def _make_error_result(self, cell_id: str, error: Exception) -> CellResult:
        return combine(self._setups[cell_id], self._list_outcomes(cell_id), judge_error(error))

    def _write_interim_reports(self, metadata: RunMetadata) -> None:
        pending = {setup.cell.id: setup for setup in self.list_pending()}
        try:
            positions = {cell_id: self._get_position(cell_id) for cell_id in pending}
            if positions == self._saved_positions:
                return
            unfinished = {
                cell_id: combine(setup, self._list_outcomes(cell_id), UNFINISHED) for cell_id, setup in pending.items()
            }
        except RuntimeError:
            return  # an event arrived while the events were being read, so try again next time
        changed = [
            unfinished[cell_id]
            for cell_id, position in positions.items()
            if position != self._saved_positions.get(cell_id, (0,))
        ]
        results = [self._results.get(cell_id) or unfinished[cell_id] for cell_id in self._setups]
        # An unfinished run is never a success, even if its only failures are allowed.
        self._reports.write_progress(RunResult(results, exit_code(results) or ExitCode.NOT_RUN, metadata), changed)
        self._saved_positions = positions

    def _get_position(self, cell_id: str) -> tuple[object, ...]:
        """Return the number of reported tests, followed by the ids of the running ones."""
        parts = [outcome.events for outcome in self._list_outcomes(cell_id)]
        return (sum(len(part.reported) for part in parts), *(test for part in parts for test in part.running))

    def _apply_gates_again(self, result: CellResult) -> CellResult:
        """Judge the gates once more, because a gate's baseline cell may have finished after this one."""
        final = self._explainer.judged(result, self._results) if result.gates else result
        if (final.gate_cases, final.status) != (result.gate_cases, result.status):
            self._reports.write_cell(final)
            self._append_to_log(final)
        return final

    def _append_to_log(self, result: CellResult) -> None:
        path = self._reports.log(result.id)
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as log:
            log.writelines(f"dlc-matrix: {deviation}\n" for deviation in result.deviations)
            log.write(f"dlc-matrix: {format_status(result)}: {result.reason.message}\n")
