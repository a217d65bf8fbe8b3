"""Runs a matrix in stages: check the host, lock, build, test, explain and report."""

import tempfile
from dataclasses import dataclass, replace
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
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.results.model import RunMetadata, collect_durations
from dlc_matrix.runtimes.base import Job, Preflight, Runtime
from dlc_matrix.scheduling.durations import load_local_durations, save_local_durations
from dlc_matrix.scheduling.order import order_for_testing
from dlc_matrix.scheduling.scheduler import Scheduler
from dlc_matrix.scheduling.shards import Shard
from dlc_matrix.scheduling.tasks import Deadline, Task
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import BUILD_LOGS, cache_directory
from dlc_matrix.util.text import digest
from dlc_matrix.workflows.build import count_builders, make_step_reporter
from dlc_matrix.workflows.collector import ResultCollector
from dlc_matrix.workflows.executor import TaskInputs, execute
from dlc_matrix.workflows.explain import Baseline, Explainer, make_rules_loader
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.outcomes import UNFINISHED, CellSetup, combine
from dlc_matrix.workflows.planning import PlanRequest, choose_shard, plan_to_build
from dlc_matrix.workflows.preflight import RuntimeSelector, collect_secrets
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.sources import Snapshots, describe_missing_files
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


def run_matrix(request: RunRequest, progress: Progress, cancellation: Cancellation) -> RunResult:
    """Read the matrix, plan its cells and run them."""
    reports, cells = ReportDirectory(request.out), request.cells
    with replacing_last_run(reports, request.baseline) as baseline:
        project = Project(request.file, cancellation)
        plan = plan_to_build(project, cells, progress)
        shard = choose_shard(project, plan, cells)
        options = RunOptions(
            reports, request.jobs, request.pytest_args, cells.runtime, request.resume, cells.strict, baseline, shard
        )
        return run_plan(project, plan, options, progress)


def run_plan(project: Project, plan: Plan, options: RunOptions, progress: Progress) -> RunResult:
    folder, cells = options.folder, options.shard.cells if options.shard else plan.cells
    rules = make_rules_loader(project.file)
    for warning in describe_missing_files(project.root, cells):
        progress.warn(warning)
    folder.check_ownership(cell.id for cell in cells)
    with folder.held(), tempfile.TemporaryDirectory(prefix=this_run().prefix) as scratch:
        own_files = (project.file.name, project.lock_path.name)
        sources = Snapshots(project, cells, folder.path, Path(scratch), own_files)
        for warning in dict.fromkeys(warning for found in sources.warnings.values() for warning in found):
            progress.warn(warning)
        explainer = Explainer(folder, rules, options.baseline)
        setups = [CellSetup(cell, project.root, sources.warnings[cell.id]) for cell in cells]
        collector = ResultCollector(setups, folder, explainer, progress)
        stages = _Stages(project, plan, options, progress, sources, collector)

        folder.begin([combine(setup, (), UNFINISHED) for setup in setups], stages.describe_run(), resume=options.resume)
        stages.check()
        stages.build_and_test(stages.lock())
        results = collector.close()
        result = explainer.explain(results, stages.describe_run(), cancelled=project.cancellation.requested)
        folder.write_run(result)

        if result.code is not ExitCode.CANCELLED and not options.trial:
            folder.forget_earlier(cell.id for cell in cells)
            save_local_durations(project.file, collect_durations(result.results))
    return result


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
    ) -> None:
        self._project = project
        self._plan = plan
        self._options = options
        self._progress = progress
        self._sources = sources
        self._collector = collector
        self._runtimes = RuntimeSelector(project, options.runtime)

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

    def build_and_test(self, locked: dict[str, LockedCell]) -> None:
        """Test each cell as soon as its image is ready, while the others are still being built."""
        setups = {setup.cell.id: setup for setup in self._collector.list_pending()}
        cells = [setup.cell for setup in setups.values()]
        if not cells:
            return
        jobs = self._options.jobs or self._runtimes.preferred.default_jobs(cells)
        if jobs > 1:  # with one job, the order does not change the total time
            cells = order_for_testing(cells, load_local_durations(self._project.file))
        metadata = self.describe_run()
        scheduler = Scheduler(self._project.cancellation, jobs=jobs, builders=count_builders())
        for cell in cells:
            scheduler.submit_build(partial(self._build, setups[cell.id], locked[cell.id], scheduler))
        scheduler.wait(lambda: self._collector.write_interim_reports(metadata))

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
            scheduler.submit_task(Task(cell), partial(self._test, setup, preflight, image))
            if cell.settings.registry and not self._options.trial:
                scheduler.submit_push(partial(self._push, preflight.runtime, image))

    def _test(self, setup: CellSetup, preflight: Preflight, image: Image, task: Task, deadline: Deadline) -> None:
        project, reports, collector = self._project, self._options.folder, self._collector
        cell_id = task.cell.id
        with collector.isolate(cell_id):
            project.cancellation.check()
            job = Job(
                image,
                setup.deviations,
                project.root,
                self._options.pytest_args,
                project.network(),
                preflight.eligible,
                placement=preflight.placement,
            )
            fingerprint = _compute_fingerprint(job, preflight, self._sources.hash(cell_id))
            collector.update(replace(setup, fingerprint=fingerprint))
            if reused := reports.reuse(cell_id, fingerprint):
                collector.record(reused)
            else:
                inputs = TaskInputs(preflight, job, self._sources.archive(cell_id), reports.log(cell_id), setup.secrets)
                collector.finish(execute(task, inputs, deadline, self._progress, collector.observe))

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
    return digest(__version__, code_hash, repr(inputs), runtime, gpus, models, *job.cell.notes, length=32)
