"""The `command` and `shell` commands."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dlc_matrix.errors import CellError, HostError, UsageError
from dlc_matrix.host.snapshot import plan_snapshot
from dlc_matrix.images.image import Image
from dlc_matrix.images.publishing import describe_locked_image, is_determined_by_lock
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.context import RunContext
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.kubernetes.manifests import build_job_manifest, make_job_name
from dlc_matrix.runtimes.kubernetes.runtime import KubernetesRuntime
from dlc_matrix.runtimes.manual import build_run_command
from dlc_matrix.runtimes.streams import EVENTS
from dlc_matrix.util.text import digest, join_names
from dlc_matrix.workflows.build import build
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.omitted_files import OmittedFiles
from dlc_matrix.workflows.preflight import RuntimeSelector
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.sources import find_cell_contents


def build_docker_command(
    project: Project,
    plan: Plan,
    folder: ReportDirectory,
    pytest_args: Sequence[str],
    progress: Progress,
    *,
    shell: bool,
) -> list[str]:
    """Builds the image if it is missing, so that the line works as soon as it is printed."""
    if len(plan.cells) > 1:
        ids = [f"  {cell.id}" for cell in plan.cells[:20]]
        name = "shell" if shell else "command"
        raise UsageError("\n".join([f"{name} takes one cell, and {len(plan.cells)} match; name one of them", *ids]))
    [cell] = plan.cells
    host = RuntimeSelector(project, "docker")
    host.check(cell)
    results = prepare_results_directory(folder, cell.id)
    image = build(project, plan, host, progress)[cell.id]
    if isinstance(image, CellError):
        raise image
    admission = host.check(image.locked.cell, image.locked)
    deviations = (*image.deviations, *admission.deviations)
    for deviation in deviations:
        progress.warn(str(deviation))
    gpus = admission.eligible[: admission.gpus]
    job = Job(image, deviations, project.root, tuple(pytest_args), project.network(), gpus, gpus)
    progress.note(f"the {'shell' if shell else 'line'} leaves its results in {results}")
    contents = find_cell_contents(project, [cell], folder.path)[cell.id]
    tree = plan_snapshot(project.root, contents)
    for warning in OmittedFiles(project.root).warnings(cell, contents, tree.stranded):
        progress.warn(warning)
    if links := [*tree.followed, *tree.retargeted]:
        progress.warn(
            f"unlike `run`, this keeps links as they are, so {join_names(links)} will lead nowhere in the cell"
        )
    own = [os.path.relpath(results.resolve(), project.root)]  # the cell writes there before it copies the code
    return build_run_command(
        host.context.engine, job, replace(contents, ignored=(*contents.ignored, *own)), results, shell=shell
    )


def prepare_results_directory(folder: ReportDirectory, cell_id: str) -> Path:
    """The cell replaces the files in it, so it must be new, or one that a cell has written its events to."""
    folder.create()
    results = ReportDirectory(folder.path / "by-hand").create(cell_id)
    files = (path for path in results.rglob("*") if not path.is_dir())
    if not (results / EVENTS).exists() and (foreign := next(files, None)):
        raise UsageError(f"dlc-matrix did not write {foreign}; choose another folder with --out, or move that away")
    return results


def build_manifests(project: Project, plan: Plan, progress: Progress) -> dict[str, Object | CellError]:
    """Each cell's Job. Nothing is built, and the cluster is asked only for what takes its nodes."""
    cluster = KubernetesRuntime(RunContext(project.root, project.network, project.cancellation))

    def image_of(locked: LockedCell) -> Image:
        try:
            return cluster.pushed(locked)
        except HostError:
            if not is_determined_by_lock(locked):
                raise
            return describe_locked_image(locked)

    def manifest_of(found: LockedCell | CellError) -> Object | CellError:
        if isinstance(found, CellError):
            return found
        try:
            cluster.find_deviations(found.cell)
            image = image_of(found)
            placement, _ = cluster.place(image.locked.cell)
            job = Job(image, (), project.root, (), project.network(), placement=placement)
            return build_job_manifest(job, make_job_name(found.cell.id, digest(found.cell.id, length=8)), "printed")
        except CellError as problem:
            return problem

    return {cell_id: manifest_of(found) for cell_id, found in lock_missing(project, plan, plan.cells, progress).items()}
