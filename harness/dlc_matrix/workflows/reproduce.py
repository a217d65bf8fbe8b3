"""Describes cells so that a user can run them manually, as a container's command line or as a cluster's jobs."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dlc_matrix.errors import CellError, UsageError
from dlc_matrix.host.snapshot import plan_snapshot
from dlc_matrix.incell.protocol import EVENTS_FILE
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.cluster import ClusterRuntime
from dlc_matrix.runtimes.registry import choose_runtime
from dlc_matrix.util.text import join_names
from dlc_matrix.workflows.build import build
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.omitted_files import OmittedFiles
from dlc_matrix.workflows.preflight import RuntimeSelector
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.sources import find_cell_contents


def build_container_command(
    project: Project,
    plan: Plan,
    reports: ReportDirectory,
    pytest_args: Sequence[str],
    progress: Progress,
    *,
    shell: bool,
    runtime: str | None = None,
) -> list[str]:
    """Return the command that runs the cell. A missing image is built first, so that the command works at once."""
    if len(plan.cells) > 1:
        ids = [f"  {cell.id}" for cell in plan.cells[:20]]
        name = "shell" if shell else "command"
        raise UsageError("\n".join([f"{name} takes one cell, and {len(plan.cells)} match; name one of them", *ids]))
    [cell] = plan.cells
    # Naming the runtime turns off its fallback, which has no container.
    runtimes = RuntimeSelector(project, choose_runtime(runtime))
    if cell.settings.memory and not runtimes.preferred.limits_memory:
        progress.warn(f"the {runtimes.preferred.name} runtime cannot limit memory, so the cell's memory is ignored")
        cell = replace(cell, settings=replace(cell.settings, memory=None))
        plan = replace(plan, cells=(cell,))
    runtimes.check(cell)
    results = prepare_results_directory(reports, cell.id)
    image = build(project, plan, runtimes, progress)[cell.id]
    if isinstance(image, CellError):
        raise image
    preflight = runtimes.check(image.locked.cell, image.locked)
    deviations = (*image.deviations, *preflight.deviations)
    for deviation in deviations:
        progress.warn(str(deviation))
    gpus = preflight.eligible[: preflight.gpus]
    job = Job(image, deviations, project.root, tuple(pytest_args), project.network(), gpus, gpus)
    progress.note(f"the {'shell' if shell else 'line'} leaves its results in {results}")
    contents = find_cell_contents(project, [cell], reports.path)[cell.id]
    tree = plan_snapshot(project.root, contents)
    for warning in OmittedFiles(project.root).warnings(cell, contents, tree.stranded):
        progress.warn(warning)
    if links := [*tree.followed, *tree.retargeted]:
        progress.warn(
            f"unlike `run`, this keeps links as they are, so {join_names(links)} will lead nowhere in the cell"
        )
    own = [os.path.relpath(results.resolve(), project.root)]  # the cell writes there before it copies the code
    contents = replace(contents, ignored=(*contents.ignored, *own))
    return runtimes.preferred.build_manual_command(job, contents, results, shell=shell)


def prepare_results_directory(reports: ReportDirectory, cell_id: str) -> Path:
    """Create the directory for a manual run. The cell overwrites it, so it must be empty or an earlier cell's."""
    reports.create()
    results = ReportDirectory(reports.path / "by-hand").create(cell_id)
    files = (path for path in results.rglob("*") if not path.is_dir())
    if not (results / EVENTS_FILE).exists() and (external := next(files, None)):
        raise UsageError(f"dlc-matrix did not write {external}; choose another directory with --out, or move that away")
    return results


def build_manifests(
    project: Project, plan: Plan, runtime: str, progress: Progress
) -> tuple[str, dict[str, str | CellError]]:
    """Return the text of all that a run would submit, and each cell's part of it or its error."""
    cluster = RuntimeSelector(project, runtime).preferred
    assert isinstance(cluster, ClusterRuntime)
    outcomes: dict[str, str | CellError] = {}
    for cell_id, locked in lock_missing(project, plan, plan.cells, progress).items():
        try:
            outcomes[cell_id] = locked if isinstance(locked, CellError) else cluster.build_manifest(locked)
        except CellError as error:
            outcomes[cell_id] = error
    return cluster.join_manifests([outcome for outcome in outcomes.values() if isinstance(outcome, str)]), outcomes
