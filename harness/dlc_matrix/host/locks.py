"""File locks by which the runs on one machine coordinate. A lock is released however its process ends.

Different releases may run side by side, so the names of the lock files must not change.
"""

import atexit
import contextlib
import fcntl
import os
import socket
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import digest

if TYPE_CHECKING:
    from filelock import BaseFileLock

_THIS_RUN: Once["Run"] = Once()


def lock_directory() -> Path:
    """Return the directory for locks that all users share. It does not depend on TMPDIR."""
    directory = Path(os.environ.get("DLC_MATRIX_LEASES") or "/tmp/dlc-matrix-leases")
    with contextlib.suppress(FileExistsError):
        directory.mkdir(parents=True)
        directory.chmod(0o1777)
    return directory


def try_lock(path: Path) -> int | None:
    """Return a descriptor that holds the lock until it is closed, or None if another holds the lock.

    Unlike `filelock`, this needs only read access, so it works on a file that another user created. The descriptor can
    also be passed to a child process.
    """
    with contextlib.suppress(FileExistsError, PermissionError):
        created = os.open(path, os.O_CREAT | os.O_EXCL, 0o644)
        os.fchmod(created, 0o644)
        os.close(created)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def cache_lock_path(name: str) -> Path:
    return cache_directory("locks") / digest(name)


def cache_lock(name: str) -> "BaseFileLock":
    """Return the lock that processes sharing the cache hold while they create the image or directory `name`."""
    from filelock import FileLock  # Slow to import, and not needed if nothing has to be created.

    return FileLock(cache_lock_path(name))


def machine_id() -> str:
    """Return an id that is equal for two processes only if they can see each other's locks."""
    status, boot = lock_directory().stat(), Path("/proc/sys/kernel/random/boot_id")
    return digest(socket.gethostname(), status.st_dev, status.st_ino, boot.read_text() if boot.exists() else "")


def temporary_prefix() -> str:
    """Return the prefix of the temporary directories of runs that share our locks. It is the same after a reboot."""
    return f"dlc-matrix-{digest(socket.gethostname(), str(lock_directory()), length=8)}-"


class Run:
    """Shows other processes that this process is alive, and which images and directories it is using."""

    def __init__(self) -> None:
        self.id = uuid.uuid4().hex[:12]
        self._path = lock_directory() / f"run-{self.id}"
        # Lock the file before giving it its final name. Otherwise another process could delete it as stale.
        temporary = self._path.with_name(f"new-{self.id}")
        self.lock = os.open(temporary, os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_APPEND)
        os.fchmod(self.lock, 0o644)
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        temporary.rename(self._path)
        atexit.register(self._path.unlink, missing_ok=True)

    @property
    def prefix(self) -> str:
        """The prefix for temporary directories, by which `clean` can tell whether their owner is still running."""
        return f"{temporary_prefix()}{self.id}-"

    def uses(self, *names: str) -> None:
        """Protect these images or directories from `clean` for as long as this process runs."""
        os.write(self.lock, "".join(f"{name}\n" for name in names).encode())


def this_run() -> Run:
    """Return this process's record, creating it on first use."""
    return _THIS_RUN.get(lock_directory(), Run)


def find_live_runs() -> dict[str, set[str]]:
    """Return the images and directories that each running process uses, by its id. Stale records are deleted."""
    found = {}
    for path in lock_directory().glob("run-*"):
        with contextlib.suppress(FileNotFoundError), path.open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found[path.name.removeprefix("run-")] = set(file.read().splitlines())
            else:
                with contextlib.suppress(PermissionError):
                    path.unlink()
    return found
