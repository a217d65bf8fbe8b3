"""The `command` and `shell` commands."""

from collections.abc import Sequence

from dlc_matrix.errors import CellProblem, UsageError
from dlc_matrix.reports.folder import ReportFolder
from dlc_matrix.runtimes.by_hand import docker_run_words
from dlc_matrix.runtimes.protocol import Job
from dlc_matrix.workflows.admission import Host
from dlc_matrix.workflows.build import build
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
    results = folder.create("by-hand", cell.id)
    image = build(project, plan, host, progress)[cell.id]
    if isinstance(image, CellProblem):
        raise image
    admission = host.admit(image.locked.cell, image.locked)
    deviations = (*image.deviations, *admission.deviations)
    for deviation in deviations:
        progress.warn(str(deviation))
    gpus = admission.eligible[: admission.gpus]
    job = Job(image, deviations, project.root, tuple(pytest_args), project.network(), gpus, gpus)
    progress.note(f"the {'shell' if shell else 'line'} leaves its results in {results}")
    return docker_run_words(job, contents_for(project, [cell], folder.path)[cell.id], results, shell=shell)
