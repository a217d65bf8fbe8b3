"""The `manifests` command."""

from dlc_matrix.errors import CellError, HostError
from dlc_matrix.images.image import Image
from dlc_matrix.images.pushed import is_plain, plain_image
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.runtimes.kubernetes.kubectl import Object
from dlc_matrix.runtimes.kubernetes.manifests import job_manifest, name_for
from dlc_matrix.runtimes.protocol import Job
from dlc_matrix.util.text import digest
from dlc_matrix.workflows.admission import Host
from dlc_matrix.workflows.lock import lock_missing
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Plan, Project


def manifests(project: Project, plan: Plan, progress: Progress) -> dict[str, Object | CellError]:
    """Each cell's Job. Nothing is built, and the cluster is asked only for what takes its nodes."""
    cluster = Host(project, "kubernetes").cluster

    def image_of(locked: LockedCell) -> Image:
        try:
            return cluster.pushed(locked)
        except HostError:
            if not is_plain(locked):
                raise
            return plain_image(locked)

    def manifest_of(found: LockedCell | CellError) -> Object | CellError:
        if isinstance(found, CellError):
            return found
        try:
            cluster.admit(found.cell)
            image = image_of(found)
            placement, _ = cluster.place(image.locked.cell)
            job = Job(image, (), project.root, (), project.network(), placement=placement)
            return job_manifest(job, name_for(found.cell.id, digest(found.cell.id, length=8)), "printed")
        except CellError as problem:
            return problem

    return {cell_id: manifest_of(found) for cell_id, found in lock_missing(project, plan, plan.cells, progress).items()}
