"""One cell's way through a run: what is known of it so far, and the result that this makes."""

import contextlib
import dataclasses
import errno
import itertools
import random
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

from packaging.specifiers import SpecifierSet

from dlc_matrix import __version__
from dlc_matrix.analysis.metrics import PrintedMetrics
from dlc_matrix.errors import CellError, HostError
from dlc_matrix.host.secrets import Masker
from dlc_matrix.images.image import Image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.results.masking import masked
from dlc_matrix.results.model import CellResult, Ending, Reason, Status
from dlc_matrix.results.record import Record
from dlc_matrix.results.verdict import Verdict, verdict_of_run
from dlc_matrix.runtimes.base import GpuTaken, Job, Preflight, Session, WorkerLost
from dlc_matrix.runtimes.kubernetes.states import POD_LOST
from dlc_matrix.runtimes.payload import list_install_commands
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.leases import SKIPPED, GpuPool
from dlc_matrix.util.concurrency import Cancellation, with_retries
from dlc_matrix.util.text import digest, first_line, pluralize
from dlc_matrix.workflows.progress import Progress

UNFINISHED: Verdict = Status.NOT_RUN, Reason("unfinished", "the run has not finished this cell")
MOST_PODS = 3


@dataclass(frozen=True)
class Surroundings:
    pool: GpuPool
    progress: Progress
    cancellation: Cancellation


@dataclass
class Attempt:
    cell: Cell
    root: Path  # of the code under test
    secrets: dict[str, str] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()  # about the copy of the code
    admission: Preflight | None = None
    pins: dict[str, str] = field(default_factory=dict)
    image: Image | None = None
    gpus: tuple[Gpu, ...] = ()
    record: Record = field(default_factory=Record)
    seconds: float = 0.0
    fingerprint: str | None = None
    metrics: PrintedMetrics = field(default_factory=lambda: PrintedMetrics(()))
    _started: float = 0.0

    @property
    def deviations(self) -> tuple[Deviation, ...]:
        return tuple(found for stage in (self.image, self.admission) if stage for found in stage.deviations)

    def run(self, admission: Preflight, job: Job, source: Path, log: Path, around: Surroundings) -> Verdict:
        job = dataclasses.replace(job, placement=admission.placement)
        for pods in itertools.count(1):
            try:
                return self._run(admission, job, source, log, around)
            except WorkerLost as lost:
                how = self.record.mask(str(lost))
            failed = sum(case.outcome.bad for case in self.record.reported.values())
            if failed and not self.cell.settings.retries:  # a second start could hide it
                return Status.FAILED, Reason("tests-failed", f"{pluralize(failed, 'test')} failed, and then {how}")
            if pods == MOST_PODS:
                break
            notice = f"{how}; starting again, in pod {pods + 1} of at most {MOST_PODS}"
            around.progress.warn(f"{self.cell.id}: {notice}")
            with log.open("a", encoding="utf-8") as file:
                file.write(f"\ndlc-matrix: {notice}\n")
            self.record, self.gpus, self.seconds = Record(), (), 0.0
            around.cancellation.sleep(2 * pods)
        raise HostError(POD_LOST, f"the cell lost {MOST_PODS} pods, so check the cluster; the last time, {how}")

    def _run(self, admission: Preflight, job: Job, source: Path, log: Path, around: Surroundings) -> Verdict:
        masker = Masker(self.secrets)
        self.record.mask, self.record.on_host = masker.text, job.image.on_host
        self.metrics = PrintedMetrics(self.cell.settings.metrics)
        self.record.printed = self.metrics.add
        with (
            log.open("ab", buffering=0) as file,
            contextlib.closing(_Output(file, self, masker, around.progress)) as output,
            admission.runtime.session(source, output, log.with_name("artifacts")) as session,
        ):
            # A build can take many minutes, and needs no card.
            if admission.gpus and list_install_commands(job.locked):
                with around.progress.task(f"installing the code in {self.cell.id}"), self._timed():
                    ending = session.install(job)
                if ending.exit_code:
                    return verdict_of_run(self.record, ending, had_gpus=False, deviated=False)
            ending = with_retries(
                lambda: self._test(admission, job, session, output, around),
                around.cancellation,
                lambda text: around.progress.warn(f"{self.cell.id}: {text}"),
                # Once it has begun, a second start could hide a failure of the first.
                # A wait on a cluster has had its own time limit.
                allowed=lambda: not (self.record.installed or output.waits),
            )
        return verdict_of_run(
            self.record, ending, had_gpus=bool(self.gpus or job.placement.gpus), deviated=bool(job.deviations)
        )

    def _test(
        self, admission: Preflight, job: Job, session: Session, output: "_Output", around: Surroundings
    ) -> Ending:
        while True:
            with (
                contextlib.suppress(GpuTaken),
                around.pool.lease(admission.gpus, admission.eligible) as lease,
                around.progress.task(f"testing {self.cell.id}") as output.show,
                self._timed(),
            ):
                self.gpus = lease.gpus
                return session.test(dataclasses.replace(job, gpus=lease.gpus, locks=lease.locks))
            around.cancellation.sleep(random.uniform(0.1, 1))  # the other run may have stepped back too

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self._started = time.monotonic()
        try:
            yield
        finally:
            self.seconds += time.monotonic() - self._started

    def placed(self, gpus: tuple[Gpu, ...]) -> None:
        """The wait in a cluster's queue is not the cell's time."""
        self.gpus, self._started = gpus, time.monotonic()

    def result(self, verdict: Verdict) -> CellResult:
        status, reason = verdict
        locked = self.image.locked if self.image else None
        result = CellResult(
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
            fingerprint=self.fingerprint,
            table=self.cell.table,
            workdir=self.cell.settings.workdir,
            pins=self.pins,
            log_metrics=self.metrics.values,
            gates=self.cell.settings.gates,
            allow_failure=self.cell.settings.allow_failure,
            notes=(
                *self.cell.notes,
                *self.warnings,
                *((*locked.notes, *locked.warnings, *_replaced(locked, self.record.installed)) if locked else ()),
            ),
        )
        return masked(result, Masker(self.secrets), self.root)


def _replaced(locked: LockedCell, installed: dict[str, str]) -> Iterator[str]:
    """Notes on the locked packages that the cell changed. Changing one that the matrix names fails the cell."""
    for name, version in locked.releases.items():
        found = installed.get(name, version)
        if found != version and name not in locked.cell.packages and not _is_release(found, version):
            yield f"{name} is locked at {version}, but the cell replaced it with {found}"


def _is_release(found: str, version: str) -> bool:
    try:
        return SpecifierSet(f"=={version}").contains(found, prereleases=True)
    except ValueError:
        return False


def fingerprint_of(job: Job, admission: Preflight, code: str) -> str:
    """Of all that a verdict depends on, as far as it can be known and may be stored."""
    cards = sorted({(gpu.name, gpu.driver) for gpu in admission.eligible})
    inputs = (job.image.tag, job.locked.pins, job.cell.axes, job.cell.settings, job.pytest_args, job.deviations)
    gpus = admission.gpus or admission.placement.gpus
    return digest(__version__, code, repr(inputs), admission.runtime.name, gpus, cards, *job.cell.notes, length=32)


def as_problem(error: Exception) -> CellError:
    """Even a bug in the harness costs only the cell that met it."""
    if isinstance(error, CellError):
        return error
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return HostError("no-disk", f"this machine's disk is full; free some space\n{error}")
    trace = "".join(traceback.format_exception(error))
    return HostError("internal-error", f"dlc-matrix itself failed ({error!r}); please report this\n{trace}")


class _Output:
    def __init__(self, file: BinaryIO, attempt: Attempt, masker: Masker, progress: Progress) -> None:
        self._file = file
        self._masker = masker
        self._cell_id = attempt.cell.id
        self._record = attempt.record
        self._progress = progress
        self.waits: set[str] = set()
        self.placed = attempt.placed
        self.show: Callable[[str], None] = lambda detail: None

    def log(self, data: bytes) -> None:
        self._write(self._masker.stream(data))

    def waiting(self, why: str) -> None:
        self.show(f"waiting: {why}")
        if not self.waits:
            self._progress.note(f"{self._cell_id} waits: {first_line(why)}")
        if why not in self.waits:
            self.waits.add(why)
            self.log(f"dlc-matrix: waiting: {why}\n".encode())

    def close(self) -> None:
        self._write(self._masker.rest())

    def _write(self, data: bytes) -> None:
        while data:  # a disk that is filling up takes a part
            data = data[self._file.write(data) :]

    def event(self, line: bytes) -> None:
        record = self._record
        if not record.read(line):
            self.log(
                f"dlc-matrix: unreadable event: {self._masker.text(line.decode(errors='replace')):.200}\n".encode()
            )
        elif record.running:
            begun = len(record.reported) + sum(test not in record.reported for test in record.running)
            test = self._masker.name(next(reversed(record.running)))
            self.show(f"{begun}/{max(begun, len(record.collected))} {test}")
