"""The checks of `doctor` for Slurm, and what `clean` removes from a cluster."""

import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import find_live_runs
from dlc_matrix.runtimes.apptainer.images import JOBS, get_own_directory, list_directories
from dlc_matrix.runtimes.base import Answer, Removable
from dlc_matrix.runtimes.launching import remove_tree
from dlc_matrix.runtimes.slurm import commands, script
from dlc_matrix.runtimes.slurm.directories import JobDirectory, create_own_directory
from dlc_matrix.runtimes.slurm.environments import CACHES
from dlc_matrix.runtimes.slurm.placement import Node
from dlc_matrix.runtimes.slurm.queue import QueuedJob, cancel_by_name, list_jobs
from dlc_matrix.util.text import first_line, join_names, pluralize

# As `stat --file-system` names them.
_LOCAL_FILE_SYSTEMS = ("ext2/ext3", "xfs", "btrfs", "tmpfs", "overlayfs", "zfs")


def check_cluster(nodes: Sequence[Node]) -> Answer:
    version = commands.run("sinfo", "--version").split()[-1]
    gpus = {node.name: node.gpus.total() for node in nodes}
    return "ok", f"Slurm {version}, with {pluralize(len(gpus), 'node')} and {pluralize(sum(gpus.values()), 'GPU')}"


def check_requests(requests: Sequence[Sequence[str]]) -> Answer:
    """Ask whether Slurm would accept each kind of job. Nothing is submitted."""
    distinct = dict.fromkeys(map(tuple, requests))
    for options in distinct:
        commands.run("sbatch", "--test-only", *options, "--wrap=true", variables=script.select_variables(options))
    return "ok", f"Slurm accepts the matrix's {pluralize(len(distinct), 'kind')} of job"


def check_directories(directories: Sequence[Path], nodes: Sequence[Node]) -> Answer:
    alone = {node.name for node in nodes} <= {socket.gethostname().partition(".")[0], "localhost"}
    for directory in directories:
        command = ["stat", "--file-system", "--format=%T", str(create_own_directory(directory))]
        kind = subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
        if kind in _LOCAL_FILE_SYSTEMS and not alone:
            fix = "unless this machine exports it, set slurm.images to a directory that the nodes share"
            return "warning", f"{directory} is on this machine's own disk; {fix}"
    return "ok", join_names(map(str, directories))


def find_removable(*, leftovers_only: bool, warn: Callable[[str], None]) -> Iterator[Removable]:
    for own in filter(Path.is_dir, map(get_own_directory, list_directories())):
        try:
            yield from _find_abandoned_jobs(own)
        except HostError as error:
            warn(f"the jobs in {own / JOBS} are not cleaned: {first_line(error.message)}")
        if not (leftovers_only or any((own / JOBS).glob("*")) or find_live_runs()):
            caches = filter(Path.exists, (own / name for name in ("venvs", "pythons", CACHES)))
            yield from (Removable("folder", str(path), partial(remove_tree, path)) for path in caches)


def _find_abandoned_jobs(own: Path) -> Iterator[Removable]:
    jobs: dict[str, QueuedJob] | None = None
    for directory in JobDirectory.find_abandoned(own):
        try:
            jobs = list_jobs() if jobs is None else jobs
            if (job := jobs.get(directory.job_name)) and not job.has_ended:
                yield Removable("job", f"{job.id} ({directory.job_name})", partial(cancel_by_name, directory.job_name))
            yield Removable("folder", str(directory.path), directory.remove)
        finally:
            directory.unlock()
