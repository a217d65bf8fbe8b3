"""Keeps a built virtual environment as it was built: cells run in copies, which are reset before each use."""

import contextlib
import itertools
import json
import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dlc_matrix.errors import HostError
from dlc_matrix.host.locks import this_run, try_lock
from dlc_matrix.images.pythons import COMPLETE, directory_lock
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest

_MANIFEST = ".manifest.json"
# Python checks bytecode against its source, so it can stay, and saves seconds on each import of a framework.
_IGNORED = ("__pycache__", _MANIFEST, COMPLETE)
# Writing into a hard link changes the original and uv's cache too, so only what is costly to copy is linked.
_LARGEST_COPY = 2**20
_HEADERS = (".h", ".hpp", ".cuh")


class _State(NamedTuple):
    mode: int
    size: int = 0
    modified: int = 0
    target: str = ""  # of a symbolic link


def record_contents(venv: Path) -> None:
    contents = _contents(venv)
    inodes = {name: os.lstat(f"{venv}/{name}").st_ino for name in contents}
    write_atomically(venv / _MANIFEST, json.dumps({"format": 1, "contents": contents, "inodes": inodes}))


def is_unchanged(venv: Path) -> bool:
    return _manifest(venv)[0] == _contents(venv)


def was_edited_in_place(venv: Path) -> bool:
    """Whether a file was written to rather than replaced. uv's cache shares that file, so it is damaged too."""
    (recorded, inodes), now = _manifest(venv), _contents(venv)
    return any(
        now[name] != state and os.lstat(f"{venv}/{name}").st_ino == inodes[name]
        for name, state in recorded.items()
        if name in now
    )


@contextlib.contextmanager
def private_copy(venv: Path) -> Iterator[tuple[Path, int]]:
    """A copy that no other cell is using, and the descriptor of the lock that reserves it.

    Copies are kept, because torch compiles its extensions again whenever the path of its headers changes.
    """
    copy, lock = _reserve(venv)
    try:
        this_run().uses(str(copy))
        with directory_lock(venv):
            wanted = _contents(venv)
            if wanted != _manifest(venv)[0]:
                message = f"the environment in {venv} was changed after it was built; run again to rebuild it"
                raise HostError("environment-changed", message)
            _reset(copy, venv, wanted)
        yield copy, lock
    finally:
        os.close(lock)


def _reserve(venv: Path) -> tuple[Path, int]:
    copies = (venv.with_name(f"{venv.name}-{number}") for number in itertools.count(1))
    locks = ((copy, try_lock(cache_directory("locks") / digest(str(copy)))) for copy in copies)
    return next((copy, lock) for copy, lock in locks if lock is not None)


def _reset(copy: Path, venv: Path, wanted: dict[str, _State]) -> None:
    copy.mkdir(exist_ok=True)
    found = _contents(copy)
    for name, state in found.items():
        if wanted.get(name) != state:
            with contextlib.suppress(FileNotFoundError):  # it went with its folder
                (shutil.rmtree if stat.S_ISDIR(state.mode) else os.unlink)(f"{copy}/{name}")
    for name, state in wanted.items():
        if found.get(name) != state:
            _copy(f"{venv}/{name}", f"{copy}/{name}", state)


def _copy(source: str, destination: str, state: _State) -> None:
    if stat.S_ISDIR(state.mode):
        Path(destination).mkdir()
        return
    if state.size > _LARGEST_COPY or (source.endswith(_HEADERS) and not state.target):
        with contextlib.suppress(OSError):  # some file systems have no hard links
            os.link(source, destination)
            return
    shutil.copy2(source, destination, follow_symlinks=False)


def _contents(folder: Path | str, prefix: str = "") -> dict[str, _State]:
    """By relative path, with each folder before what it holds."""
    contents = {}
    for entry in list(os.scandir(folder)):
        if entry.name in _IGNORED:
            continue
        name = prefix + entry.name
        if entry.is_symlink():
            contents[name] = _State(stat.S_IFLNK, target=str(Path(entry).readlink()))
        elif entry.is_dir():
            contents[name] = _State(stat.S_IFDIR)
            contents |= _contents(entry.path, f"{name}/")
        else:
            status = entry.stat()
            contents[name] = _State(status.st_mode, status.st_size, status.st_mtime_ns)
    return contents


def _manifest(venv: Path) -> tuple[dict[str, _State], dict[str, int]]:
    """Empty for an environment that an earlier release built, which cells may have changed."""
    try:
        stored = json.loads((venv / _MANIFEST).read_bytes())
        return {name: _State(*state) for name, state in stored["contents"].items()}, stored["inodes"]
    except (OSError, ValueError, KeyError, TypeError):
        return {}, {}
