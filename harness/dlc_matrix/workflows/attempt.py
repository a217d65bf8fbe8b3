"""One cell's way through a run: what is known of it so far, and the result that this makes."""

import contextlib
import dataclasses
import errno
import time
import traceback
from collections.abc import Callable, Iterator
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
from dlc_matrix.runtimes.orders import install_commands
from dlc_matrix.runtimes.protocol import Job
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.pool import SKIPPED, Pool
from dlc_matrix.support.text import first_line
from dlc_matrix.workflows.admission import Admission
from dlc_matrix.workflows.progress import Progress

UNFINISHED: Verdict = Status.NOT_RUN, Reason("unfinished", "the run has not finished this cell")


@dataclass
class Attempt:
    cell: Cell
    admission: Admission | None = None
    image: Image | None = None
    gpus: tuple[Gpu, ...] = ()
    record: Record = field(default_factory=Record)
    seconds: float = 0.0

    @property
    def deviations(self) -> tuple[Deviation, ...]:
        return tuple(found for stage in (self.image, self.admission) if stage for found in stage.deviations)

    def run(self, admission: Admission, job: Job, source: Path, log: Path, pool: Pool, progress: Progress) -> Verdict:
        with (
            log.open("ab", buffering=0) as file,
            admission.runtime.session(
                source, output := _Output(file, self.record), log.with_name("artifacts")
            ) as session,
        ):
            # A build can take many minutes, and needs no card.
            if admission.gpus and install_commands(job.locked):
                with progress.task(f"installing the code in {self.cell.id}"), self._timed():
                    ending = session.install(job)
                if ending.exit_code:
                    return verdict_of_run(self.record, ending, had_gpus=False, deviated=False)
            with (
                pool.lease(admission.gpus, admission.eligible) as self.gpus,
                progress.task(f"testing {self.cell.id}") as output.show,
                self._timed(),
            ):
                ending = session.test(dataclasses.replace(job, gpus=self.gpus))
        return verdict_of_run(self.record, ending, had_gpus=bool(self.gpus), deviated=bool(job.deviations))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - started

    def result(self, verdict: Verdict) -> CellResult:
        status, reason = verdict
        locked = self.image.locked if self.image else None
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
            seconds=self.seconds,
            runtime=self.admission.runtime.name if self.admission else None,
            ignored_bounds=locked.declared.overridden(locked.versions) if locked else (),
            image=self.image.tag if self.image else None,
            digest=self.image.digest if self.image else None,
            gpus=tuple(f"{gpu.name} ({gpu.uuid}, driver {gpu.driver})" for gpu in self.gpus),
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
    def __init__(self, file: BinaryIO, record: Record) -> None:
        self._file = file
        self._record = record
        self.show: Callable[[str], None] = lambda detail: None

    def log(self, data: bytes) -> None:
        self._file.write(data)

    def event(self, line: bytes) -> None:
        record = self._record
        if not record.read(line):
            self.log(b"dlc-matrix: unreadable event: " + line[:200] + b"\n")
        elif record.running:
            begun = len(record.reported) + sum(test not in record.reported for test in record.running)
            self.show(f"{begun}/{max(begun, len(record.collected))} {next(reversed(record.running))}")
