"""The `command` and `shell` commands."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from dlc_matrix.errors import CellError, UsageError
from dlc_matrix.host.snapshot import tree_of
from dlc_matrix.reports.folder import ReportFolder
from dlc_matrix.runtimes.archives import EVENTS
from dlc_matrix.runtimes.by_hand import docker_run_words
from dlc_matrix.runtimes.protocol import Job
from dlc_matrix.util.text import join_names
from dlc_matrix.workflows.admission import Host
from dlc_matrix.workflows.build import build
from dlc_matrix.workflows.left_behind import LeftBehind
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project
from dlc_matrix.workflows.sources import contents_for


def command(
    project: Project, plan: Plan, folder: ReportFolder, pytest_args: Sequence[str], progress: Progress, *, shell: bool
) -> list[str]:
    """Builds the image if it is missing, so that the line works as soon as it is printed."""
    if len(plan.cells) > 1:
        ids = [f"  {cell.id}" for cell in plan.cells[:20]]
        name = "shell" if shell else "command"
        raise UsageError("\n".join([f"{name} takes one cell, and {len(plan.cells)} match; name one of them", *ids]))
    [cell] = plan.cells
    host = Host(project, "docker")
    host.admit(cell)
    results = results_folder(folder, cell.id)
    image = build(project, plan, host, progress)[cell.id]
    if isinstance(image, CellError):
        raise image
    admission = host.admit(image.locked.cell, image.locked)
    deviations = (*image.deviations, *admission.deviations)
    for deviation in deviations:
        progress.warn(str(deviation))
    gpus = admission.eligible[: admission.gpus]
    job = Job(image, deviations, project.root, tuple(pytest_args), project.network(), gpus, gpus)
    progress.note(f"the {'shell' if shell else 'line'} leaves its results in {results}")
    contents = contents_for(project, [cell], folder.path)[cell.id]
    tree = tree_of(project.root, contents)
    for warning in LeftBehind(project.root).warnings(cell, contents, tree.stranded):
        progress.warn(warning)
    if links := [*tree.followed, *tree.retargeted]:
        progress.warn(
            f"unlike `run`, this keeps links as they are, so {join_names(links)} will lead nowhere in the cell"
        )
    own = [os.path.relpath(results.resolve(), project.root)]  # the cell writes there before it copies the code
    return docker_run_words(job, replace(contents, ignored=(*contents.ignored, *own)), results, shell=shell)


def results_folder(folder: ReportFolder, cell_id: str) -> Path:
    """The cell replaces the files in it, so it must be new, or one that a cell has written its events to."""
    folder.create()
    results = ReportFolder(folder.path / "by-hand").create(cell_id)
    files = (path for path in results.rglob("*") if not path.is_dir())
    if not (results / EVENTS).exists() and (foreign := next(files, None)):
        raise UsageError(f"dlc-matrix did not write {foreign}; choose another folder with --out, or move that away")
    return results
