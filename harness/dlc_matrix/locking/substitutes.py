"""Stores the pins that this machine uses while it cannot reach PyTorch's index.

They are kept in the cache instead of matrix.lock, because they would give other machines the wrong build of torch.
"""

import contextlib
from pathlib import Path

from dlc_matrix.errors import UsageError
from dlc_matrix.locking.lockfile import Lock, Resolution, hash_lock_entries, read_lock, render_lock
from dlc_matrix.locking.model import Conflict, ResolveRequest
from dlc_matrix.locking.request import detect_cuda
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest


def is_substitute(resolution: Resolution, request: ResolveRequest, cell: Cell) -> bool:
    """Return whether the resolution fell back to another build. The default index sometimes has the same build."""
    if not resolution.fallback or isinstance(resolution.result, Conflict):
        return False
    return detect_cuda(cell, resolution.result, request.target.platform) != cell.cuda


class SubstituteStore:
    """The substitutes for one lock file. Each is stored in a lock file of its own, so runs never overwrite others."""

    def __init__(self, lock_path: Path) -> None:
        self._lock_path = lock_path

    def load(self, request: ResolveRequest, replaced: Resolution | None) -> Resolution | None:
        """`replaced` is the shared lock's entry, if it has one. A substitute is valid only for those same pins."""
        try:
            found = read_lock(self._get_path(request, replaced)).resolutions.get(request)
        except (UsageError, OSError):
            return None  # It is resolved again, like anything else that is missing from a cache.
        return None if found is None or found.damage else found

    def save(self, request: ResolveRequest, replaced: Resolution | None, substitute: Resolution) -> None:
        with contextlib.suppress(OSError):
            write_atomically(self._get_path(request, replaced), render_lock(Lock(resolutions={request: substitute})))

    def _get_path(self, request: ResolveRequest, replaced: Resolution | None) -> Path:
        entry = hash_lock_entries(Lock(resolutions={request: replaced or Resolution((), ())}))
        return cache_directory("substitutes") / f"{digest(str(self._lock_path.resolve()), entry)}.lock"
