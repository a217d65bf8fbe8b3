"""One cell's way through a run: what is known of it so far, and the result that this makes."""

import errno
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from dlc_matrix.errors import CellProblem, HostProblem
from dlc_matrix.images.builder import Image
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.deviation import Deviation
from dlc_matrix.results.model import CellResult, Reason, Status
from dlc_matrix.results.record import Record
from dlc_matrix.results.verdict import Verdict, verdict_of_run
from dlc_matrix.runtimes.protocol import Job, Runtime
from dlc_matrix.scheduling.pool import SKIPPED
from dlc_matrix.support.text import first_line
from dlc_matrix.workflows.admission import Admission

UNFINISHED: Verdict = Status.NOT_RUN, Reason("unfinished", "the run has not finished this cell")


@dataclass
class Attempt:
    cell: Cell
    admission: Admission = field(default_factory=Admission)
    image: Image | None = None
    job: Job | None = None
    record: Record = field(default_factory=Record)
    started: float | None = None

    @property
    def deviations(self) -> tuple[Deviation, ...]:
        return (*(self.image.deviations if self.image else ()), *self.admission.deviations)

    def run(self, runtime: Runtime, job: Job, source: Path, log: Path, show: Callable[[str], None]) -> Verdict:
        self.job, self.started = job, time.monotonic()
        with log.open("ab", buffering=0) as file:
            ending = runtime.run(job, source, _Output(file, self.record, show), log.with_name("artifacts"))
        return verdict_of_run(self.record, ending, had_gpus=bool(job.gpus), deviated=bool(job.deviations))

    def result(self, verdict: Verdict) -> CellResult:
        status, reason = verdict
        return CellResult(
            self.cell.id,
            self.cell.shown_axes,
            status,
            reason,
            self.deviations,
            self.record.cases(first_line(reason.message)),
            self.record.installed,
            self.record.imported,
            allowed=reason.code == SKIPPED or (status.red and self.cell.settings.allow_failure),
            seconds=time.monotonic() - self.started if self.started else 0.0,
            image=self.image.tag if self.image else None,
            digest=self.image.digest if self.image else None,
            gpus=tuple(f"{gpu.name} ({gpu.uuid}, driver {gpu.driver})" for gpu in self.job.gpus) if self.job else (),
        )


def as_problem(error: Exception) -> CellProblem:
    """Even a bug in the harness costs only the cell that met it."""
    if isinstance(error, CellProblem):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HostProblem("no-disk", f"this machine's disk is full; free some space\n{error}")
    trace = "".join(traceback.format_exception(error))
    return HostProblem("internal-error", f"dlc-matrix itself failed ({error!r}); please report this\n{trace}")


class _Output:
    def __init__(self, file: BinaryIO, record: Record, show: Callable[[str], None]) -> None:
        self._file = file
        self._record = record
        self._show = show

    def log(self, data: bytes) -> None:
        self._file.write(data)

    def event(self, line: bytes) -> None:
        record = self._record
        if not record.read(line):
            self.log(b"dlc-matrix: unreadable event: " + line[:200] + b"\n")
        elif record.running:
            begun = len(record.reported) + sum(test not in record.reported for test in record.running)
            self._show(f"{begun}/{max(begun, len(record.collected))} {next(reversed(record.running))}")
