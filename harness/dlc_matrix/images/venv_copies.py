"""Keeps a built virtual environment unmodified: cells run in copies of it, which are reset before each use."""

import contextlib
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import cache_lock, cache_lock_path, this_run, try_lock
from dlc_matrix.images.pythons import COMPLETE
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.files import write_atomically

_MANIFEST = ".manifest.json"
# Bytecode is kept, as Python validates it against the source and it saves seconds on each import of a framework.
_IGNORED = ("__pycache__", _MANIFEST, COMPLETE)
# Writing to a hard link also changes the original and uv's cache, so only large files and headers are linked.
_MAX_COPIED_BYTES = 2**20
_HEADERS = (".h", ".hpp", ".cuh")


class _FileState(NamedTuple):
    mode: int
    size: int = 0
    modified: int = 0
    target: str = ""  # of a symbolic link


def record_contents(venv: Path) -> None:
    """Record the state of a newly built environment, so that later changes can be detected."""
    contents = _scan(venv)
    inodes = {name: os.lstat(f"{venv}/{name}").st_ino for name in contents}
    write_atomically(venv / _MANIFEST, json.dumps({"format": 1, "contents": contents, "inodes": inodes}))


def is_unchanged(venv: Path) -> bool:
    return _read_manifest(venv)[0] == _scan(venv)


def was_edited_in_place(venv: Path) -> bool:
    """Return whether a file was overwritten rather than replaced, which also damages the copy in uv's cache."""
    recorded, inodes = _read_manifest(venv)
    now = _scan(venv)
    return any(
        now[name] != state and os.lstat(f"{venv}/{name}").st_ino == inodes[name]
        for name, state in recorded.items()
        if name in now
    )


@contextlib.contextmanager
def private_copy(venv: Path, is_taken: Callable[[Path], bool] = lambda copy: False) -> Iterator[tuple[Path, int]]:
    """Yield a copy that no other cell is using, and the file descriptor of the lock that reserves it.

    Copies are reused, because torch recompiles its extensions whenever the path of its headers changes.
    `is_taken` tells whether a process that cannot hold the lock is using a copy.
    """
    copy, lock = _reserve(venv, is_taken)
    try:
        this_run().uses(str(copy))
        with cache_lock(str(venv)):
            wanted = _scan(venv)
            if wanted != _read_manifest(venv)[0]:
                message = f"the environment in {venv} was changed after it was built; run again to rebuild it"
                raise HostError(ReasonCode.ENVIRONMENT_CHANGED, message)
            _reset(copy, venv, wanted)
        yield copy, lock
    finally:
        os.close(lock)


def _reserve(venv: Path, is_taken: Callable[[Path], bool]) -> tuple[Path, int]:
    number = 0
    while True:
        number += 1
        copy = venv.with_name(f"{venv.name}-{number}")
        if (lock := try_lock(cache_lock_path(str(copy)))) is not None:
            if not is_taken(copy):
                return copy, lock
            os.close(lock)


def _reset(copy: Path, venv: Path, wanted: dict[str, _FileState]) -> None:
    copy.mkdir(exist_ok=True)
    found = _scan(copy)
    for name, state in found.items():
        if wanted.get(name) != state:
            with contextlib.suppress(FileNotFoundError):  # Its parent directory was already removed.
                if stat.S_ISDIR(state.mode):
                    shutil.rmtree(copy / name)
                else:
                    (copy / name).unlink()
    for name, state in wanted.items():
        if found.get(name) != state:
            _copy_entry(f"{venv}/{name}", f"{copy}/{name}", state)


def _copy_entry(source: str, destination: str, state: _FileState) -> None:
    if stat.S_ISDIR(state.mode):
        Path(destination).mkdir()
        return
    if state.size > _MAX_COPIED_BYTES or (source.endswith(_HEADERS) and not state.target):
        with contextlib.suppress(OSError):  # Some file systems have no hard links.
            os.link(source, destination)
            return
    shutil.copy2(source, destination, follow_symlinks=False)


def _scan(directory: Path | str, prefix: str = "") -> dict[str, _FileState]:
    """Return the state of each entry by its relative path. A directory comes before its contents."""
    contents = {}
    for entry in list(os.scandir(directory)):
        if entry.name in _IGNORED:
            continue
        name = prefix + entry.name
        if entry.is_symlink():
            contents[name] = _FileState(stat.S_IFLNK, target=str(Path(entry).readlink()))
        elif entry.is_dir():
            contents[name] = _FileState(stat.S_IFDIR)
            contents |= _scan(entry.path, f"{name}/")
        else:
            status = entry.stat()
            contents[name] = _FileState(status.st_mode, status.st_size, status.st_mtime_ns)
    return contents


def _read_manifest(venv: Path) -> tuple[dict[str, _FileState], dict[str, int]]:
    """Return the recorded states and inodes. They are empty if an earlier release built the environment."""
    try:
        stored = json.loads((venv / _MANIFEST).read_bytes())
        return {name: _FileState(*state) for name, state in stored["contents"].items()}, stored["inodes"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}, {}
