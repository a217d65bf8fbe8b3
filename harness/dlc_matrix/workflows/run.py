"""The `run` command: check the host, lock, build, test, explain, report."""

import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.analysis.explanation import Explanation
from dlc_matrix.errors import CellError, ExitCode, HostError
from dlc_matrix.host.locks import this_run
from dlc_matrix.host.secrets import Masker
from dlc_matrix.images.image import Image
from dlc_matrix.locking.lockfile import hash_lock_entries
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.reports.folder import ReportFolder
from dlc_matrix.results.model import seconds_of
from dlc_matrix.results.origin import Origin
from dlc_matrix.runtimes.base import Job, Preflight, Runtime
from dlc_matrix.scheduling.durations import load_local_durations, save_local_durations
from dlc_matrix.scheduling.order import order_for_testing
from dlc_matrix.scheduling.shards import Shard
from dlc_matrix.util.files import BUILD_LOGS, cache_directory
from dlc_matrix.workflows.build import count_builders, make_step_reporter
from dlc_matrix.workflows.collector import Ledger
from dlc_matrix.workflows.executor import UNFINISHED, Attempt, Surroundings, fingerprint_of
from dlc_matrix.workflows.explain import Baseline, Explainer, make_rules_loader
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.preflight import RuntimeSelector, collect_secrets
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.sources import Snapshots, describe_missing_files


@dataclass(frozen=True)
class RunOptions:
    folder: ReportFolder
    jobs: int | None
    pytest_args: tuple[str, ...]
    runtime: str | None
    resume: bool = False
    strict: bool = False
    baseline: Baseline | None = None
    shard: Shard | None = None
    # A step of a bisection, of which nothing is worth keeping or pushing.
    trial: bool = False


def run(project: Project, plan: Plan, options: RunOptions, progress: Progress) -> Explanation:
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
        attempts = [Attempt(cell, project.root, warnings=sources.warnings[cell.id]) for cell in cells]
        ledger = Ledger(attempts, folder, explainer, progress, project.cancellation)
        stages = _Stages(project, plan, options, progress, sources, ledger)

        folder.begin([one.result(UNFINISHED) for one in ledger.unsettled()], stages.origin(), resume=options.resume)
        stages.admit()
        stages.build_and_test(stages.lock())
        explanation = explainer.explain(ledger.close(), stages.origin(), cancelled=project.cancellation.requested)
        folder.write_run(explanation)

        if explanation.code is not ExitCode.CANCELLED and not options.trial:
            folder.forget_earlier(cell.id for cell in cells)
            save_local_durations(project.file, seconds_of(explanation.results))
    return explanation


class _Stages:
    """Each takes the cells that the ledger has not settled, and settles those that get no further."""

    def __init__(
        self, project: Project, plan: Plan, options: RunOptions, progress: Progress, sources: Snapshots, ledger: Ledger
    ) -> None:
        self._project = project
        self._plan = plan
        self._options = options
        self._progress = progress
        self._sources = sources
        self._ledger = ledger
        self._host = RuntimeSelector(project, options.runtime)
        pool = self._host.context.gpu_pool
        self._around = Surroundings(pool, progress, project.cancellation)

    def origin(self) -> Origin:
        project, options = self._project, self._options
        return Origin(
            str(project.file),
            options.runtime,
            self._shown_pytest_args(),
            options.strict,
            options.shard.name if options.shard else None,
            tuple(cell.id for cell in self._plan.cells),
            self._sources.hash(),
            project.hash,
            hash_lock_entries(project.lock),
            self._plan.replacements,
        )

    def _shown_pytest_args(self) -> tuple[str, ...]:
        if not self._options.pytest_args:
            return ()
        secrets: dict[str, str] = {}
        for cell in self._plan.cells:
            secrets |= collect_secrets(cell, self._project.network(), self._options.runtime)
        return tuple(map(Masker(secrets).name, self._options.pytest_args))

    def admit(self) -> None:
        for attempt in self._ledger.unsettled():
            with self._ledger.on_its_own(attempt):
                attempt.admission = self._host.check(attempt.cell)
                attempt.secrets = collect_secrets(attempt.cell, self._project.network(), attempt.admission.runtime.name)

    def lock(self) -> dict[str, LockedCell]:
        attempts, shard = self._ledger.unsettled(), self._options.shard
        # The other shards' cells too, or each shard would make a lock of its own.
        mine = {cell.id for cell in shard.cells} if shard and attempts else None
        others = [cell for cell in self._plan.cells if mine and cell.id not in mine]
        found = lock_missing(self._project, self._plan, [*(one.cell for one in attempts), *others], self._progress)
        locked = {}
        for attempt in attempts:
            if isinstance(answer := found[attempt.cell.id], CellError):
                self._ledger.stop(attempt, answer)
            else:
                locked[attempt.cell.id], attempt.pins = answer, answer.identities
        return locked

    def build_and_test(self, locked: dict[str, LockedCell]) -> None:
        """A cell is tested as soon as its image is there, while the others still build."""
        attempts = {attempt.cell.id: attempt for attempt in self._ledger.unsettled()}
        cells = [attempt.cell for attempt in attempts.values()]
        if not cells:
            return
        jobs = self._options.jobs or self._host.preferred.default_jobs(cells)
        if jobs > 1:  # one at a time, the order gains nothing
            cells = order_for_testing(cells, load_local_durations(self._project.file))
        building, testing, pushing = (ThreadPoolExecutor(count) for count in (count_builders(), jobs, 1))
        pushes: list[Future[None]] = []

        def build(attempt: Attempt) -> None:
            with self._ledger.on_its_own(attempt):
                admission, image = self._build(attempt, locked[attempt.cell.id])
                testing.submit(self._test, attempt, admission, image)
                if attempt.cell.settings.registry and not self._options.trial:
                    pushes.append(pushing.submit(self._share, admission.runtime, image))

        builds = [building.submit(build, attempts[cell.id]) for cell in cells]
        self._ledger.wait(self.origin())
        while not (self._project.cancellation.requested or all(work.done() for work in (*builds, *pushes))):
            time.sleep(0.02)
        for executor in (building, testing, pushing):
            executor.shutdown(wait=False, cancel_futures=True)

    def _build(self, attempt: Attempt, locked: LockedCell) -> tuple[Preflight, Image]:
        attempt.admission = self._host.check(locked.cell, locked)
        step = make_step_reporter(locked.cell, self._options.folder.log(locked.cell.id), self._progress)
        attempt.image = image = attempt.admission.runtime.prepare(locked, step)
        image.require_spec()
        attempt.admission = self._host.check(image.locked.cell, image.locked)
        return attempt.admission, image

    def _share(self, runtime: Runtime, image: Image) -> None:
        """Beside the tests, whose verdict does not depend on it."""
        cell_id = image.locked.cell.id
        try:
            runtime.publish(
                image,
                make_step_reporter(image.locked.cell, cache_directory(BUILD_LOGS) / f"{cell_id}.txt", self._progress),
            )
        except (HostError, OSError) as problem:
            self._progress.warn(f"{cell_id}: {problem}")

    def _test(self, attempt: Attempt, admission: Preflight, image: Image) -> None:
        project, options, cell = self._project, self._options, attempt.cell
        with self._ledger.on_its_own(attempt):
            job = Job(
                image, attempt.deviations, project.root, options.pytest_args, project.network(), admission.eligible
            )
            attempt.fingerprint = fingerprint_of(job, admission, self._sources.hash(cell.id))
            if not (result := options.folder.reuse(cell.id, attempt.fingerprint)):
                log = options.folder.log(cell.id)
                result = attempt.result(attempt.run(admission, job, self._sources.archive(cell.id), log, self._around))
            self._ledger.settle(attempt, result)
