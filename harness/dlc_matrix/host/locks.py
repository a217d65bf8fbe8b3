"""How the runs on one machine know of each other: by file locks, which end with their process however it dies."""

import atexit
import contextlib
import fcntl
import os
import socket
import uuid
from pathlib import Path

from dlc_matrix.util.concurrency import Once
from dlc_matrix.util.text import digest

_THIS_RUN: Once["Run"] = Once()


def lock_directory() -> Path:
    """The same for every user, whatever their TMPDIR."""
    folder = Path(os.environ.get("DLC_MATRIX_LEASES") or "/tmp/dlc-matrix-leases")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(parents=True)
        folder.chmod(0o1777)
    return folder


def try_lock(path: Path) -> int | None:
    """A descriptor that holds the lock until it is closed. Reading is enough, so another user's file will do."""
    with contextlib.suppress(FileExistsError, PermissionError):
        fresh = os.open(path, os.O_CREAT | os.O_EXCL, 0o644)
        os.fchmod(fresh, 0o644)
        os.close(fresh)
    descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        return None
    return descriptor


def machine_id() -> str:
    """Equal for two runs only if they see each other's locks."""
    status, boot = lock_directory().stat(), Path("/proc/sys/kernel/random/boot_id")
    return digest(socket.gethostname(), status.st_dev, status.st_ino, boot.read_text() if boot.exists() else "")


def temporary_prefix() -> str:
    """Of the temporary folders of those runs that `live_runs` can judge. It outlasts a reboot, as they may."""
    return f"dlc-matrix-{digest(socket.gethostname(), str(lock_directory()), length=8)}-"


class Run:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex[:12]
        self._path = lock_directory() / f"run-{self.id}"
        # Locked before it has its name, or another run could take it for a dead one's.
        draft = self._path.with_name(f"new-{self.id}")
        self.lock = os.open(draft, os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_APPEND)
        os.fchmod(self.lock, 0o644)
        fcntl.flock(self.lock, fcntl.LOCK_EX)
        draft.rename(self._path)
        atexit.register(self._path.unlink, missing_ok=True)

    @property
    def prefix(self) -> str:
        """For temporary folders, so that `clean` can tell whose they are."""
        return f"{temporary_prefix()}{self.id}-"

    def uses(self, *names: str) -> None:
        """`clean` leaves these alone while the run lives."""
        os.write(self.lock, "".join(f"{name}\n" for name in names).encode())


def this_run() -> Run:
    return _THIS_RUN.get(lock_directory(), Run)


def find_live_runs() -> dict[str, set[str]]:
    """What each uses, by its id."""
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
