"""Installs conda-forge's Pythons on the host, in cache directories that are created once for all runs."""

import dataclasses
import platform
import shutil
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from dlc_matrix.host.locks import cache_lock, this_run
from dlc_matrix.host.network import Network
from dlc_matrix.locking.conda import unpack_python
from dlc_matrix.locking.model import Target
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory

# This file marks a directory whose creation finished.
COMPLETE = ".complete"


def install_host_python(
    target: Target,
    network: Network,
    cancellation: Cancellation,
    show_progress: Callable[[], AbstractContextManager[object]] = nullcontext,
    cache: Path | None = None,
) -> Path:
    """Return the path of the target's Python version for this machine. `show_progress` is open during a download."""
    directory = cache_directory("pythons", cache) / target.python

    def fetch() -> None:
        with show_progress():
            unpack_python(
                dataclasses.replace(target, glibc=host_glibc()), directory, network, cancellation, str(directory)
            )

    create_directory_once(directory, fetch, cancellation)
    return directory / "bin/python"


def create_directory_once(
    directory: Path,
    create: Callable[[], None],
    cancellation: Cancellation,
    is_intact: Callable[[Path], bool] = lambda path: True,
) -> None:
    """Call `create` unless the directory is complete and `is_intact` accepts it."""
    this_run().uses(str(directory))
    with cache_lock(str(directory)):
        cancellation.check()
        if not ((directory / COMPLETE).exists() and is_intact(directory)):
            shutil.rmtree(directory, ignore_errors=True)
            create()
            (directory / COMPLETE).touch()


def host_glibc() -> str:
    """Return this machine's glibc version, or an empty string if it has no glibc."""
    return platform.libc_ver()[1]
