"""The directories on the shared file system through which a job and dlc-matrix exchange everything.

A job needs nothing else, so it goes on if dlc-matrix is killed. The run that follows a job locks its directory.
"""

import contextlib
import fcntl
import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.apptainer.images import HOLDING_LINK, JOBS, get_own_directory
from dlc_matrix.runtimes.launching import remove_tree

# The files of a job. Only the directory CELL is visible in its container.
CELL = "cell"
SCRIPT = "job.sh"
SLURM_OUTPUT = "slurm.txt"
PRINTED = "printed"  # the cell's stdout
RELAYED = "relayed"  # the cell's stderr, which has its events
EXIT_CODE = "exit-code"
_OWNER, _KEY = "owner", "key"


def create_own_directory(images: Path) -> Path:
    directory = get_own_directory(images)
    try:
        directory.mkdir(mode=0o700, exist_ok=True)
        if directory.lstat().st_uid != os.getuid():
            raise PermissionError(0, "it belongs to another user")
        directory.chmod(0o700)  # jobs have secrets, and their output is not masked yet
        (directory / ".gitignore").write_text("*\n")
    except OSError as error:
        message = f"cannot use {directory} ({error.strerror}); set slurm.images to a shared directory of your own"
        raise HostError(ReasonCode.NO_DISK, message) from None
    return directory


def get_job_name(directory: Path) -> str:
    return f"dlc-matrix-{directory.name}"


class JobDirectory:
    """The directory of one job, which this process has locked."""

    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.job_name = get_job_name(path)
        self._lock: int | None = lock

    @classmethod
    def create(cls, own: Path, cell_id: str) -> "JobDirectory":
        path = own / JOBS / f"{cell_id}-{uuid.uuid4().hex[:8]}"
        path.mkdir(parents=True)
        # The file is locked before it gets its name. Otherwise `clean` could take the directory for abandoned.
        lock = _try_lock(path / f"{_OWNER}.new", os.O_CREAT)
        assert lock is not None
        (path / f"{_OWNER}.new").rename(path / _OWNER)
        return cls(path, lock)

    @classmethod
    def find_abandoned(cls, own: Path, key: str | None = None) -> Iterator["JobDirectory"]:
        """Yield the directories that no run follows, or only those of the jobs that were submitted with `key`."""
        for path in sorted((own / JOBS).glob("*")):
            lock = None
            with contextlib.suppress(OSError):  # another run may be removing it
                if key is None or (path / _KEY).read_text() == key:
                    never_locked = key is None and time.time() - path.stat().st_mtime > 3600
                    lock = _try_lock(path / _OWNER, os.O_CREAT if never_locked else 0)
            if lock is not None:
                yield cls(path, lock)

    def record(self, key: str) -> None:
        """Store the hash of all that the job's result depends on."""
        (self.path / _KEY).write_text(key)

    def hold(self, environment: Path) -> None:
        """Keep other cells and `clean` away from an image or a virtual environment while this directory exists."""
        (self.path / HOLDING_LINK).symlink_to(environment)

    def read(self, name: str, offset: int = 0, size: int = 2**22) -> bytes:
        """Read from a file that may not exist yet. On NFS, only a new `open` shows another host's writes."""
        try:
            with (self.path / name).open("rb") as file:
                file.seek(offset)
                return file.read(size)
        except FileNotFoundError:
            return b""

    def refresh(self) -> None:
        """NFS remembers for a minute that a file is missing, unless its directory is read again."""
        for directory in (self.path, self.path / CELL):
            with contextlib.suppress(OSError):
                os.scandir(directory).close()

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def remove(self) -> None:
        (self.path / _KEY).unlink(missing_ok=True)
        try:
            remove_tree(self.path / CELL)
        finally:
            self.unlock()  # NFS cannot remove a directory that has an open file
        remove_tree(self.path)


def _try_lock(path: Path, flags: int) -> int | None:
    descriptor = os.open(path, os.O_RDWR | flags, 0o600)  # NFS can lock a file only if it is open for writing
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    except OSError as error:
        os.close(descriptor)
        fix = "set slurm.images to a shared directory on which files can be locked"
        raise HostError(ReasonCode.NO_DISK, f"cannot lock {path} ({error.strerror}); {fix}") from None
    return descriptor
