"""Executes one task: installs the code, leases GPUs and runs the tests."""

import contextlib
import dataclasses
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from dlc_matrix.analysis.metrics import PrintedMetrics
from dlc_matrix.engines.errors import EngineError
from dlc_matrix.errors import HostError
from dlc_matrix.host.secrets import Masker
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.events import TestRunState
from dlc_matrix.results.model import ExitStatus, Reason, Status
from dlc_matrix.runtimes.base import GpuTaken, Job, Preflight, Session, WorkerLost
from dlc_matrix.runtimes.payload import list_install_commands
from dlc_matrix.runtimes.streams import log_notice
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.leases import Lease
from dlc_matrix.scheduling.tasks import Deadline, Task
from dlc_matrix.util.concurrency import with_retries
from dlc_matrix.util.text import first_line, pluralize
from dlc_matrix.workflows.gpu_retries import GpuRetries
from dlc_matrix.workflows.outcomes import TaskOutcome
from dlc_matrix.workflows.progress import Progress

# How many times a task is started if a cluster keeps taking its worker away.
MAX_STARTS = 3


@dataclass(frozen=True)
class TaskInputs:
    """What a task runs, and where."""

    preflight: Preflight
    job: Job
    source: Path  # the tar archive of the code
    log: Path  # the artifacts are copied to a directory beside this file
    secrets: Mapping[str, str]


def execute(
    task: Task, inputs: TaskInputs, deadline: Deadline, progress: Progress, observe: Callable[[TaskOutcome], None]
) -> TaskOutcome:
    """Run the task and return its outcome. Raise CellError if the host cannot run it.

    `observe` receives the unfinished outcome as it changes, so that the finished tests can be reported even if the
    task never returns.
    """
    gpus, runtime = GpuRetries(task.cell, inputs.preflight, progress.warn), inputs.preflight.runtime
    for start in range(1, MAX_STARTS + 1):
        execution = _Execution(task, inputs, deadline, progress, observe, gpus)
        try:
            return execution.run()
        except WorkerLost as lost:
            outcome = execution.outcome
            cause = outcome.events.mask(str(lost))
        failed = sum(case.outcome.failing for case in outcome.events.reported.values())
        if failed and not task.cell.settings.retries:  # starting again could hide the failure
            reason = Reason(ReasonCode.TESTS_FAILED, f"{pluralize(failed, 'test')} failed, and then {cause}")
            return dataclasses.replace(outcome, stopped=(Status.FAILED, reason))
        if start < MAX_STARTS:
            notice = f"{cause}; starting again, in {runtime.worker} {start + 1} of at most {MAX_STARTS}"
            progress.warn(f"{task.cell.id}: {notice}")
            with inputs.log.open("a", encoding="utf-8") as file:
                file.write(f"\ndlc-matrix: {notice}\n")
            observe(TaskOutcome(task, TestRunState(), PrintedMetrics(())))
            runtime.context.cancellation.sleep(2 * start)
    lost_workers = pluralize(MAX_STARTS, runtime.worker)
    raise HostError(runtime.worker_lost, f"the cell lost {lost_workers}, so check the cluster; the last time, {cause}")


class _Execution:
    """One start of a task, on one worker."""

    def __init__(
        self,
        task: Task,
        inputs: TaskInputs,
        deadline: Deadline,
        progress: Progress,
        observe: Callable[[TaskOutcome], None],
        gpus: GpuRetries,
    ) -> None:
        self._inputs = inputs
        self._gpus = gpus
        self._deadline = deadline
        self._progress = progress
        self._observe = observe
        self._cell_id = task.name
        self._context = inputs.preflight.runtime.context
        self._masker = Masker(dict(inputs.secrets))
        self._started = 0.0
        self.outcome = self._make_empty_outcome(task)

    def _make_empty_outcome(self, task: Task) -> TaskOutcome:
        metrics = PrintedMetrics(task.cell.settings.metrics)
        events = TestRunState(on_host=self._inputs.job.image.on_host, mask=self._masker.text, printed=metrics.add)
        events.on_gpus_work = self._gpus.confirm
        return TaskOutcome(task, events, metrics, notes=self._gpus.notes)

    def run(self) -> TaskOutcome:
        """Run the task, and start it again on other GPUs if its GPUs fail. No test has run by then."""
        while True:
            try:
                outcome = self._run_session()
            except EngineError:  # The fault is the engine's, so another GPU would not help.
                raise
            except HostError as error:
                if error.code != ReasonCode.GPU_UNUSABLE or not self._switch_gpus((), error.message):
                    raise
            else:
                events = outcome.events
                cause = events.problems[-1].message if events.problems else "the check did not finish"
                if events.failed_gpus is None or not self._switch_gpus(events.failed_gpus, cause):
                    return dataclasses.replace(outcome, notes=self._gpus.notes)

    def _switch_gpus(self, blamed: Sequence[str], cause: str) -> bool:
        if not self._gpus.retry(self.outcome.gpus, blamed, cause):
            self._update(dataclasses.replace(self.outcome, notes=self._gpus.notes))
            return False
        notice = f"{self._gpus.notes[-1]}; starting again on another GPU"
        self._progress.warn(f"{self._cell_id}: {notice}")
        with self._inputs.log.open("a", encoding="utf-8") as file:
            file.write(f"\ndlc-matrix: {notice}\n")
        self.outcome = self._make_empty_outcome(self.outcome.task)
        return True

    def _run_session(self) -> TaskOutcome:
        inputs = self._inputs
        self._observe(self.outcome)
        with (
            inputs.log.open("ab", buffering=0) as file,
            contextlib.closing(_Output(file, self.outcome, self._masker, self._progress, self._start_on)) as output,
            inputs.preflight.runtime.session(inputs.source, output, inputs.log.with_name("artifacts")) as session,
        ):
            exit_status = self._install(session)
            if not exit_status.exit_code:
                exit_status = with_retries(
                    lambda: self._test(session, output),
                    self._context.cancellation,
                    lambda text: self._progress.warn(f"{self._cell_id}: {text}"),
                    # Once the cell has begun, starting again could hide a failure. A wait on a cluster has already
                    # had its own time limit.
                    allowed=lambda: not (self.outcome.events.installed or output.wait_reasons),
                )
        return dataclasses.replace(self.outcome, exit_status=exit_status)

    def _install(self, session: Session) -> ExitStatus:
        """Install the code before leasing GPUs, because compiling it can take many minutes and needs none."""
        if not (self._inputs.preflight.gpus and list_install_commands(self._inputs.job.locked)):
            return ExitStatus(0)
        with self._progress.task(f"installing the code in {self._cell_id}"), self._timed():
            return session.install(self._inputs.job)

    def _test(self, session: Session, output: "_Output") -> ExitStatus:
        while True:
            with (
                contextlib.suppress(GpuTaken),
                self._lease_gpus(output) as lease,
                self._progress.task(f"testing {self._cell_id}") as output.show,
                self._timed(),
            ):
                self._start_on(lease.gpus)
                return session.test(dataclasses.replace(self._inputs.job, gpus=lease.gpus, locks=lease.locks))
            # The pause is random, because the other run may have backed off at the same moment.
            self._context.cancellation.sleep(random.uniform(0.1, 1))

    @contextlib.contextmanager
    def _lease_gpus(self, output: "_Output") -> Iterator[Lease]:
        preflight = self._gpus.preflight
        waiting = f"waiting for {pluralize(preflight.gpus, 'GPU')}"
        with contextlib.ExitStack() as display:

            def report_wait() -> None:
                log_notice(output, f"{waiting} to be released by another cell or container")
                display.enter_context(self._progress.task(f"{waiting} for {self._cell_id}"))

            with self._context.gpu_pool.lease(preflight.gpus, preflight.eligible, self._deadline, report_wait) as lease:
                display.close()
                yield lease

    def _start_on(self, gpus: tuple[Gpu, ...], elapsed: float = 0) -> None:
        """Record the task's GPUs and restart its clock, so that a wait in a queue does not count as its time."""
        self._started = time.monotonic() - elapsed
        self._update(dataclasses.replace(self.outcome, gpus=gpus))

    @contextlib.contextmanager
    def _timed(self) -> Iterator[None]:
        self._started = time.monotonic()
        try:
            yield
        finally:
            seconds = self.outcome.seconds + time.monotonic() - self._started
            self._update(dataclasses.replace(self.outcome, seconds=seconds))

    def _update(self, outcome: TaskOutcome) -> None:
        self.outcome = outcome
        self._observe(outcome)


class _Output:
    """Writes a cell's output to its log with the secrets masked, and reads its events."""

    def __init__(
        self,
        file: BinaryIO,
        outcome: TaskOutcome,
        masker: Masker,
        progress: Progress,
        on_placed: Callable[[tuple[Gpu, ...], float], None],
    ) -> None:
        self._file = file
        self._cell_id = outcome.task.name
        self._events = outcome.events
        self._masker = masker
        self._progress = progress
        self._on_placed = on_placed
        self._shown_test = ""
        self.wait_reasons: set[str] = set()
        # Updates the detail of the cell's line in the progress display.
        self.show: Callable[[str], None] = lambda detail: None

    def log(self, data: bytes) -> None:
        self._write(self._masker.stream(data))

    def event(self, line: bytes) -> None:
        events = self._events
        if not events.read(line):
            text = self._masker.text(line.decode(errors="replace"))
            log_notice(self, f"unreadable event: {text:.200}")
        elif events.running and (test := next(reversed(events.running))) != self._shown_test:
            self._shown_test = test
            begun = len(events.reported) + len([test for test in events.running if test not in events.reported])
            self.show(f"{begun}/{max(begun, len(events.collected))} {self._masker.name(test)}")

    def waiting(self, why: str) -> None:
        self.show(f"waiting: {why}")
        if not self.wait_reasons:
            self._progress.note(f"{self._cell_id} waits: {first_line(why)}")
        if why not in self.wait_reasons:
            self.wait_reasons.add(why)
            log_notice(self, f"waiting: {why}")

    def placed(self, gpus: tuple[Gpu, ...], elapsed: float = 0) -> None:
        self._on_placed(gpus, elapsed)

    def close(self) -> None:
        self._write(self._masker.rest())

    def _write(self, data: bytes) -> None:
        while data:  # a nearly full disk may accept only part of the data
            data = data[self._file.write(data) :]
