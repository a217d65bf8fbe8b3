"""Runs a matrix in stages: check the host, lock, build, test, explain and report."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dlc_matrix import __version__
from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import CancelledError, CellError, ExitCode
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.secrets import Masker
from dlc_matrix.images.image import Image
from dlc_matrix.locking.lockfile import hash_lock_entries
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.durations import measure_durations
from dlc_matrix.results.history import format_time, make_record
from dlc_matrix.results.model import COVER, LAST_FAILED, LeftOutCell, RunMetadata
from dlc_matrix.runtimes.base import Job, Preflight, Runtime
from dlc_matrix.scheduling.durations import Durations, TestDurations, load_local_durations, save_local_durations
from dlc_matrix.scheduling.order import order_for_testing
from dlc_matrix.scheduling.scheduler import Scheduler
from dlc_matrix.scheduling.shards import Shard
from dlc_matrix.scheduling.tasks import Deadline, Task
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.files import BUILD_LOGS, cache_directory
from dlc_matrix.util.text import digest
from dlc_matrix.workflows.budget import Budget
from dlc_matrix.workflows.build import count_builders, make_step_reporter
from dlc_matrix.workflows.collector import ResultCollector
from dlc_matrix.workflows.coverage import merge_coverage
from dlc_matrix.workflows.executor import TaskInputs, execute
from dlc_matrix.workflows.explain import Baseline, Explainer, make_rules_loader
from dlc_matrix.workflows.history import remember
from dlc_matrix.workflows.last_failed import Failures, load_failures, select_failures
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.outcomes import UNFINISHED, CellSetup, combine
from dlc_matrix.workflows.planning import PlanRequest, choose_shard, load_durations, plan_to_build
from dlc_matrix.workflows.preflight import RuntimeSelector, collect_secrets
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.sources import Snapshots, describe_missing_files
from dlc_matrix.workflows.splitting import choose_parts, open_task_log, repeat_by_parts
from dlc_matrix.workflows.stale_reports import replacing_last_run


@dataclass(frozen=True)
class RunRequest:
    """A run as the command line and the Python API ask for it."""

    file: Path
    cells: PlanRequest
    out: Path
    jobs: int | None = None
    pytest_args: tuple[str, ...] = ()
    resume: bool = False
    baseline: Path | None = None
    last_failed: bool = False
    budget: float | None = None  # in seconds


@dataclass(frozen=True)
class RunOptions:
    """How to run the cells of a plan."""

    folder: ReportDirectory
    jobs: int | None
    pytest_args: tuple[str, ...]
    runtime: str | None
    resume: bool = False
    strict: bool = False
    baseline: Baseline | None = None
    shard: Shard | None = None
    # Whether this is a step of a bisection, whose images are not pushed and whose durations are not saved.
    trial: bool = False
    # If there are any, only these cells run, and within them these tests.
    failures: Failures = field(default_factory=dict)
    budget: float | None = None
    # The durations that all shards share.
    durations: Durations = field(default_factory=Durations)


def run_matrix(request: RunRequest, progress: Progress, cancellation: Cancellation) -> RunResult:
    """Read the matrix, plan its cells and run them."""
    reports, cells = ReportDirectory(request.out), request.cells
    failures = load_failures(reports) if request.last_failed else {}
    with replacing_last_run(reports, request.baseline) as baseline:
        project = Project(request.file, cancellation)
        plan = plan_to_build(project, cells, progress)
        needs_durations = request.budget or any(cell.settings.split != "1" for cell in plan.cells)
        durations = load_durations(project, cells.durations) if needs_durations else Durations()
        shard = None
        if cells.shard or not request.budget:
            # Each shard spends its own budget, so a cell that they shared might never have all of its parts.
            shard = choose_shard(project, plan, cells, whole_cells=bool(request.budget))
        if request.last_failed:
            plan, failures = select_failures(plan, shard, failures)
            if not failures:
                progress.note("none of these cells failed in the last run, so all of them run")
        options = RunOptions(
            reports, request.jobs, request.pytest_args, cells.runtime, request.resume, cells.strict, baseline, shard
        )
        options = replace(options, failures=failures, budget=request.budget, durations=durations)
        return run_plan(project, plan, options, progress)


def run_plan(project: Project, plan: Plan, options: RunOptions, progress: Progress) -> RunResult:
    folder, started = options.folder, format_time(time.time())
    cells, left_out = _divide_cells(plan, options)
    rules = make_rules_loader(project.file)
    for warning in (*describe_missing_files(project.root, cells), *folder.describe_taken_names()):
        progress.warn(warning)
    folder.check_ownership([cell.id for cell in cells], coverage=any(cell.settings.coverage for cell in cells))
    with folder.locked(), tempfile.TemporaryDirectory(prefix=this_run().prefix) as scratch:
        own_files = (project.file.name, project.lock_path.name)
        sources = Snapshots(project, cells, folder.path, Path(scratch), own_files)
        for warning in dict.fromkeys(warning for found in sources.warnings.values() for warning in found):
            progress.warn(warning)
        explainer = Explainer(folder, rules, options.baseline)
        # A failure is repeated where it happened, without the other shards.
        shared_parts = options.shard.parts if options.shard and not options.failures else {}
        setups = [
            CellSetup(
                cell,
                project.root,
                sources.warnings[cell.id],
                run_started=started,
                last_failed=options.failures.get(cell.id, ()),
                parts=shared_parts.get(cell.id, ()),
            )
            for cell in cells
        ]
        collector = ResultCollector(setups, folder, explainer, progress)
        stages = _Stages(project, plan, options, progress, sources, collector, left_out)

        folder.begin([combine(setup, (), UNFINISHED) for setup in setups], stages.describe_run(), resume=options.resume)
        stages.check()
        stages.run_cells(stages.lock())
        results = collector.close()
        diagnoses = (found for result in results if result.status.failing for found in explainer.list_diagnoses(result))
        if not options.trial and any(found.missing for found in diagnoses):
            from dlc_matrix.workflows.name_changes import record_name_changes  # Slow to import.

            results = record_name_changes(project, cells, results, explainer, folder, progress)
        run = explainer.explain(results, stages.describe_run(), cancelled=project.cancellation.requested)
        if not options.trial:
            record = make_record((result, run.metadata) for result in results if not result.reused)
            # A cancelled run has only seconds left, so its page does without the trends.
            shown = set() if project.cancellation.requested else {cell.id for cell in cells}
            trends = remember(folder.history, [record], shown, progress.warn)
            run = replace(
                run, trends=trends, coverage=merge_coverage(results, folder, project.root, project.cancellation)
            )
        folder.write_run(run)

        if run.code is not ExitCode.CANCELLED and not options.trial:
            folder.delete_earlier_results(result.id for result in results if not result.over_budget)
            save_local_durations(project.file, measure_durations(run.results))
    return run


def _divide_cells(plan: Plan, options: RunOptions) -> tuple[Sequence[Cell], tuple[LeftOutCell, ...]]:
    """Return the cells that this run takes, and those that it leaves out."""
    cells = options.shard.cells if options.shard else plan.cells
    left_out = [(cell, COVER) for cell in plan.left_out]
    if options.failures:
        left_out += [(cell, LAST_FAILED) for cell in cells if cell.id not in options.failures]
        cells = tuple(cell for cell in cells if cell.id in options.failures)
    return cells, tuple(LeftOutCell(cell.id, cell.shown_axes, cell.table, reason) for cell, reason in left_out)


class _Stages:
    """Each stage takes the cells that have no result yet, and records a result for those that cannot go on."""

    def __init__(
        self,
        project: Project,
        plan: Plan,
        options: RunOptions,
        progress: Progress,
        sources: Snapshots,
        collector: ResultCollector,
        left_out: tuple[LeftOutCell, ...],
    ) -> None:
        self._project = project
        self._plan = plan
        self._options = options
        self._progress = progress
        self._sources = sources
        self._collector = collector
        self._left_out = left_out
        self._runtimes = RuntimeSelector(project, options.runtime)
        self._budget: Budget | None = None
        self._durations = load_local_durations(project.file).updated(options.durations)
        if all(cell.settings.split == "1" for cell in plan.cells):  # only a split needs each test's duration
            self._durations = Durations(self._durations.cells)
        self._starts: Once[bool] = Once()

    def describe_run(self) -> RunMetadata:
        project, options = self._project, self._options
        return RunMetadata(
            str(project.file),
            options.runtime,
            self._mask_pytest_args(),
            options.strict,
            options.shard.name if options.shard else None,
            tuple(cell.id for cell in self._plan.cells),
            self._sources.hash(),
            project.hash,
            hash_lock_entries(project.lock),
            self._plan.replacements,
            left_out=self._left_out,
            last_failed=bool(options.failures),
        )

    def check(self) -> None:
        for setup in self._collector.list_pending():
            with self._collector.isolate(setup.cell.id):
                self._project.cancellation.check()
                preflight = self._runtimes.check(setup.cell)
                secrets = collect_secrets(setup.cell, self._project.network(), preflight.runtime.name)
                self._collector.update(replace(setup, preflight=preflight, secrets=secrets))

    def lock(self) -> dict[str, LockedCell]:
        setups, shard = self._collector.list_pending(), self._options.shard
        cells = [setup.cell for setup in setups]
        if shard and cells:
            # Lock the other shards' cells too, so that all shards end up with the same lock.
            own_ids = {cell.id for cell in shard.cells}
            cells += [cell for cell in self._plan.cells if cell.id not in own_ids]
        outcomes = lock_missing(self._project, self._plan, cells, self._progress)
        locked = {}
        for setup in setups:
            outcome = outcomes[setup.cell.id]
            if isinstance(outcome, CellError):
                self._collector.fail(setup.cell.id, outcome)
            else:
                locked[setup.cell.id] = outcome
                self._collector.update(replace(setup, pins=outcome.identities))
        return locked

    def run_cells(self, locked: dict[str, LockedCell]) -> None:
        options, collector = self._options, self._collector
        setups = collector.list_pending()
        if options.budget is None:
            self._build_and_test([setup.cell for setup in setups], locked)
            return
        durations = self._durations.cells
        history = options.folder.history.load(warn=lambda _: None)  # adding this run gives the warnings
        budget = Budget(options.budget, setups, history, durations, self.describe_run(), collector.list_results)
        self._budget = budget
        cells = {setup.cell.id: setup.cell for setup in setups}
        earlier = filter(None, map(options.folder.load_withdrawn, cells))
        reusable = {result.id for result in earlier if result.status.passing}
        while not self._project.cancellation.requested:
            pending = [setup.cell.id for setup in collector.list_pending()]
            if chosen := budget.choose_round(pending, reusable, self._progress.warn):
                self._build_and_test([cells[cell_id] for cell_id in chosen], locked)
                continue
            for cell_id in pending:
                collector.skip(cell_id, budget.judge_left_out())
            return

    def _build_and_test(self, cells: list[Cell], locked: dict[str, LockedCell]) -> None:
        """Test each cell as soon as its image is ready, while the others are still being built."""
        setups = {setup.cell.id: setup for setup in self._collector.list_pending()}
        if not cells:
            return
        jobs = self._options.jobs or self._runtimes.preferred.default_jobs(repeat_by_parts(cells))
        for cell_id, parts in choose_parts([setups[cell.id] for cell in cells], jobs, self._durations.cells).items():
            setups[cell_id] = self._collector.update(replace(setups[cell_id], parts=parts))
        # With one job, the order does not change the total time. A budget has its own order.
        if jobs > 1 and not self._budget:
            cells = order_for_testing(cells, self._durations.cells)
        metadata = self.describe_run()
        scheduler = Scheduler(self._project.cancellation, jobs=jobs, builders=count_builders())
        for cell in cells:
            scheduler.submit_build(partial(self._build, setups[cell.id], locked[cell.id], scheduler))
        scheduler.wait(lambda: self._collector.catch_up(metadata))

    def _build(self, setup: CellSetup, locked: LockedCell, scheduler: Scheduler) -> None:
        cell, collector = setup.cell, self._collector
        with collector.isolate(cell.id):
            self._project.cancellation.check()
            preflight = self._runtimes.check(locked.cell, locked)
            setup = collector.update(replace(setup, preflight=preflight))
            step = make_step_reporter(locked.cell, self._options.folder.log(cell.id), self._progress)
            image = self._plan.locker.install_or_substitute(locked, partial(preflight.runtime.prepare, step=step))
            pins = image.locked.identities if image.locked.is_substitute else setup.pins
            setup = collector.update(replace(setup, image=image, pins=pins))
            image.require_spec()
            # Check again, because the versions in an existing image are known only now.
            preflight = self._runtimes.check(image.locked.cell, image.locked)
            setup = collector.update(replace(setup, preflight=preflight))
            for warning in preflight.warnings:
                self._progress.warn(f"{cell.id}: {warning}")
            for part in setup.parts:
                scheduler.submit_task(Task(cell, part), partial(self._test, setup, preflight, image))
            if cell.settings.registry and not self._options.trial:
                scheduler.submit_push(partial(self._push, preflight.runtime, image))

    def _test(self, setup: CellSetup, preflight: Preflight, image: Image, task: Task, deadline: Deadline) -> None:
        project, reports, collector = self._project, self._options.folder, self._collector
        cell_id = task.cell.id
        try:
            project.cancellation.check()
            job = Job(
                image,
                setup.deviations,
                project.root,
                self._options.pytest_args,
                project.network(),
                preflight.eligible,
                placement=preflight.placement,
                last_failed=setup.last_failed,
                part=task.part,
                durations=self._get_test_durations(setup),
                seed=int(digest(self._sources.hash(cell_id), length=7), 16),
                resume=self._options.resume,
            )
            job = replace(job, fingerprint=_compute_fingerprint(job, preflight, self._sources.hash(cell_id)))
            # The first part to get here decides for all of them.
            if self._starts.get(cell_id, partial(self._start, setup, job)):
                with open_task_log(task, reports) as log:
                    inputs = TaskInputs(preflight, job, self._sources.archive(cell_id), log, setup.secrets)
                    outcome = execute(task, inputs, deadline, self._progress, collector.observe)
                collector.finish(outcome)
        except Exception as error:
            collector.fail_task(task, error)

    def _start(self, setup: CellSetup, job: Job) -> bool:
        """Return whether the cell has to run. If it does not, record its result."""
        cell_id, collector = setup.cell.id, self._collector
        fingerprint = job.fingerprint
        if setup.cell.settings.coverage:
            fingerprint = digest(fingerprint, "coverage", length=32)
        if len(setup.parts) < job.part.count:  # these decide which tests a shard has
            fingerprint = digest(fingerprint, repr(setup.parts), repr(job.durations), length=32)
        collector.update(replace(setup, fingerprint=fingerprint))
        if reused := self._options.folder.reuse(cell_id, fingerprint):
            collector.record(reused)
        elif self._budget and not self._budget.admit(cell_id):
            collector.skip(cell_id, self._budget.judge_left_out())
        else:
            return True
        return False

    def _get_test_durations(self, setup: CellSetup) -> TestDurations:
        """Parts on different shards must divide the tests alike, so they cannot use what one machine remembers."""
        count = setup.parts[0].count
        durations = self._durations if len(setup.parts) == count else self._options.durations
        return durations.get_tests(setup.cell.id) if count > 1 else TestDurations()

    def _push(self, runtime: Runtime, image: Image) -> None:
        """Push an image while the tests run. A failure is only a warning, as no verdict depends on the push."""
        cell = image.locked.cell
        try:
            log = cache_directory(BUILD_LOGS) / f"{cell.id}.txt"
            runtime.publish(image, make_step_reporter(cell, log, self._progress))
        except CancelledError:
            pass
        except Exception as error:
            self._progress.warn(f"{cell.id}: {error}")

    def _mask_pytest_args(self) -> tuple[str, ...]:
        if not self._options.pytest_args:
            return ()
        secrets: dict[str, str] = {}
        for cell in self._plan.cells:
            secrets |= collect_secrets(cell, self._project.network(), self._options.runtime)
        return tuple(map(Masker(secrets).name, self._options.pytest_args))


def _compute_fingerprint(job: Job, preflight: Preflight, code_hash: str) -> str:
    """Hash everything that the verdict depends on, apart from secrets. --resume reuses a pass with the same hash."""
    models = sorted({(gpu.name, gpu.driver) for gpu in preflight.eligible})
    inputs = (job.image.tag, job.locked.pins, job.cell.axes, job.cell.settings, job.pytest_args, job.deviations)
    gpus = preflight.gpus or preflight.placement.gpus
    runtime = preflight.runtime.name
    return digest(
        __version__, code_hash, repr(inputs), runtime, gpus, models, *job.cell.notes, *job.last_failed, length=32
    )
