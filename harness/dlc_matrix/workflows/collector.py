"""A run's verdicts. Each cell gets one, which is on the disk from the moment that it is known."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from dlc_matrix.analysis.explanation import Explanation
from dlc_matrix.errors import CancelledError, ExitCode
from dlc_matrix.reports.folder import ReportFolder
from dlc_matrix.reports.wording import status_of
from dlc_matrix.results.model import CellResult, exit_code
from dlc_matrix.results.origin import Origin
from dlc_matrix.results.verdict import verdict_of_problem
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.workflows.executor import UNFINISHED, Attempt, as_problem
from dlc_matrix.workflows.explain import Explainer
from dlc_matrix.workflows.progress import Progress

# How long a cancelled run waits for its containers to go. GitHub kills it after 7.5 seconds.
CANCEL_SECONDS = 4
# The most of a run's time that goes to writing unfinished reports.
_SAVING_SHARE = 0.05


class Ledger:
    """Safe to share between threads."""

    def __init__(
        self,
        attempts: Sequence[Attempt],
        folder: ReportFolder,
        explainer: Explainer,
        progress: Progress,
        stop: Cancellation,
    ) -> None:
        self._attempts = attempts
        self._folder = folder
        self._explainer = explainer
        self._progress = progress
        self._stop = stop
        self._results: dict[str, CellResult] = {}
        self._saved_marks: dict[str, tuple[object, ...]] = {}
        self._settling = threading.Condition()

    def unsettled(self) -> list[Attempt]:
        return [attempt for attempt in self._attempts if attempt.cell.id not in self._results]

    @contextlib.contextmanager
    def on_its_own(self, attempt: Attempt) -> Iterator[None]:
        """Whatever goes wrong in the block settles this cell, and touches no other."""
        try:
            self._stop.check()
            yield
        except Exception as error:
            self.stop(attempt, error)

    def stop(self, attempt: Attempt, error: Exception) -> None:
        self.settle(attempt, attempt.result(verdict_of_problem(as_problem(error))))

    def settle(self, attempt: Attempt, result: CellResult) -> None:
        result = self._explainer.judged(result, self._results)
        with self._settling:
            if result.id in self._results:
                return
            try:
                self._folder.write_cell(result)
            except OSError as error:
                # A pass whose report is missing is no pass.
                result = result if result.status.red else attempt.result(verdict_of_problem(as_problem(error)))
            self._log(result)
            self._results[result.id] = result
            self._progress.finished(result)
            self._settling.notify_all()

    def wait(self, origin: Origin) -> None:
        """Wait for every verdict. Meanwhile the reports show the outcomes so far, which a killed run then keeps."""
        due = 0.0
        with self._settling:
            while len(self._results) < len(self._attempts) and not self._stop.requested:
                if (started := time.monotonic()) >= due:
                    self._save_progress(origin)
                    due = started + (time.monotonic() - started) / _SAVING_SHARE
                self._settling.wait(0.1)
            deadline = time.monotonic() + CANCEL_SECONDS
            while len(self._results) < len(self._attempts) and time.monotonic() < deadline:
                self._settling.wait(0.1)

    def _save_progress(self, origin: Origin) -> None:
        try:
            marks = {one.cell.id: (len(one.record.reported), *one.record.running) for one in self.unsettled()}
            if marks == self._saved_marks:
                return
            unfinished = {one.cell.id: one.result(UNFINISHED) for one in self.unsettled()}
        except RuntimeError:
            return  # an event changed a record while it was being read, so the next turn will see a change
        changed = [unfinished[cell] for cell, mark in marks.items() if mark != self._saved_marks.get(cell, (0,))]
        results = [self._results.get(one.cell.id) or unfinished[one.cell.id] for one in self._attempts]
        # An allowed failure cannot excuse the cells that have not finished.
        self._folder.write_progress(Explanation(results, exit_code(results) or ExitCode.NOT_RUN, origin), changed)
        self._saved_marks = marks

    def close(self) -> list[CellResult]:
        """Every cell's result. Only a cancel can have left one unsettled."""
        for attempt in self.unsettled():
            self.stop(attempt, CancelledError())
        return [self._judged_again(self._results[attempt.cell.id]) for attempt in self._attempts]

    def _judged_again(self, result: CellResult) -> CellResult:
        """A gate's baseline may have finished after the cell."""
        final = self._explainer.judged(result, self._results) if result.gates else result
        if (final.gate_cases, final.status) != (result.gate_cases, result.status):
            self._folder.write_cell(final)
            self._log(final)
        return final

    def _log(self, result: CellResult) -> None:
        path = self._folder.log(result.id)
        with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="replace") as log:
            log.writelines(f"dlc-matrix: {deviation}\n" for deviation in result.deviations)
            log.write(f"dlc-matrix: {status_of(result)}: {result.reason.message}\n")
