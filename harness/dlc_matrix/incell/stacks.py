"""Where each pytest process was when it crashed or hung. It is written by faulthandler, which needs no GIL."""

import contextlib
import faulthandler
import glob
import os
import signal
import time
from typing import List, Tuple

from .protocol import (
    JobSpec,
    scratch_path,
)

# One that no library is likely to want.
_DUMP = signal.SIGRTMAX - 3
_TIMED_OUT = "dlc-matrix: timed out"


class OwnStack:
    """In a process that runs tests."""

    def __init__(self, job: JobSpec, worker: str) -> None:
        self._path = scratch_path(job, "stack-{}-{}".format(worker, os.getpid()))
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._limited = bool(job.test_timeout)
        self._mkdir, self._rmdir = os.mkdir, os.rmdir  # a test may have these mocked
        faulthandler.register(_DUMP, self._descriptor)

    def test_begins(self) -> None:
        faulthandler.enable(self._descriptor)  # each time, since pytest and the tests may point it elsewhere
        if self._limited:
            with contextlib.suppress(OSError):
                self._mkdir(self._path + ".busy")

    def test_ends(self) -> None:
        if self._limited:
            with contextlib.suppress(OSError):
                self._rmdir(self._path + ".busy")


def end_overdue_tests(job: JobSpec, session: int) -> None:
    for path in _files(job):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path + ".busy") > job.test_timeout:
                os.rmdir(path + ".busy")
                _dump([path], session)
                with open(path, "a", encoding="utf-8") as file:
                    file.write(_TIMED_OUT)
                # A forked child would keep an xdist worker's pipes open, and xdist would wait for it.
                for pid in _with_descendants(_pid_of(path)):
                    _signal(pid, session, signal.SIGKILL)


def of_the_living(job: JobSpec, session: int) -> str:
    paths = _files(job)
    _dump(paths, session)
    return "\n".join(map(_read, paths)).strip()


def of_the_dead(job: JobSpec, worker: str) -> Tuple[bool, str]:
    """Whether it was ended for its test's time limit, and its stack."""
    text = "".join(map(_read, _files(job, worker)))
    return text.endswith(_TIMED_OUT), text.replace(_TIMED_OUT, "").strip()


def of_a_child(job: JobSpec, worker: str) -> str:
    """A forked child writes to its parent's file, which is emptied for the next crash."""
    text = of_the_dead(job, worker)[1]
    for path in _files(job, worker):
        os.truncate(path, 0)
    return text


def forget(job: JobSpec) -> None:
    for path in _files(job):
        os.remove(path)


def _files(job: JobSpec, worker: str = "*") -> List[str]:
    return sorted(glob.glob(os.path.join(glob.escape(job.scratch), "stack-{}-*[0-9]".format(worker))))


def _dump(paths: List[str], session: int) -> None:
    for path in paths:
        _signal(_pid_of(path), session, _DUMP)
    time.sleep(0.3 * bool(paths))


def _pid_of(path: str) -> int:
    return int(path.rpartition("-")[2])


def _with_descendants(pid: int) -> List[int]:
    parents = {}
    for path in glob.glob("/proc/[0-9]*/stat"):
        with contextlib.suppress(OSError, IndexError):
            parents[int(path.split("/")[2])] = int(_read(path).rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member and child not in family]
    return family


def _signal(pid: int, session: int, number: int) -> None:
    with contextlib.suppress(OSError):
        if os.getsid(pid) == session:  # or the number is someone else's by now
            os.kill(pid, number)


def _read(path: str) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()[-16000:]
