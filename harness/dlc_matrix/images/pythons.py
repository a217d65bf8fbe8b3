"""conda-forge's Pythons on the host, and other folders that are made once for the machine."""

import dataclasses
import platform
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from filelock import BaseFileLock, FileLock

from dlc_matrix.host.locks import this_run
from dlc_matrix.host.network import Network
from dlc_matrix.locking.conda import unpack_python
from dlc_matrix.locking.model import Target
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory
from dlc_matrix.util.text import digest

COMPLETE = ".complete"


def install_host_python(
    target: Target,
    network: Network,
    cancellation: Cancellation,
    shown: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Path:
    """The target's release of Python, to run on this machine. `shown` is open while it is fetched."""
    folder = cache_directory("pythons") / target.python

    def fetch() -> None:
        with shown():
            unpack_python(dataclasses.replace(target, glibc=host_glibc()), folder, network, cancellation, str(folder))

    make_once(folder, fetch, cancellation)
    return folder / "bin/python"


def make_once(
    folder: Path, make: Callable[[], None], cancellation: Cancellation, intact: Callable[[Path], bool] = bool
) -> None:
    """Makes it again if it is no longer `intact`."""
    this_run().uses(str(folder))
    with directory_lock(folder):
        cancellation.check()
        if not ((folder / COMPLETE).exists() and intact(folder)):
            shutil.rmtree(folder, ignore_errors=True)
            make()
            (folder / COMPLETE).touch()


def directory_lock(folder: Path) -> BaseFileLock:
    return FileLock(cache_directory("locks") / digest(str(folder)))


def host_glibc() -> str:
    return platform.libc_ver()[1]
