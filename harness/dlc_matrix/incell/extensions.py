"""torch's cache of compiled extensions. torch waits for ever on the lock file that a killed compile leaves."""

import fcntl
import glob
import itertools
import os

from .protocol import (
    JobSpec,
)

VARIABLE = "TORCH_EXTENSIONS_DIR"


def take_a_folder(job: JobSpec) -> None:
    """One that no other cell is using, so that any lock file in it is stale. It is held until this process ends."""
    if not job.manages_extensions:
        return
    for number in itertools.count():
        folder = os.path.join(os.environ[VARIABLE], str(number))
        os.makedirs(folder, exist_ok=True)
        # A cluster's cache is often on NFS, which locks only a file that is open for writing.
        descriptor = os.open(os.path.join(folder, "taken"), os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
        else:
            os.environ[VARIABLE] = folder
            break_locks(job)
            return


def break_locks(job: JobSpec) -> None:
    if job.manages_extensions:
        for path in glob.glob(os.path.join(glob.escape(os.environ[VARIABLE]), "*", "lock")):
            os.remove(path)
