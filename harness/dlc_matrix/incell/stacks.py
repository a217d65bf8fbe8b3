"""Records where each pytest process was when it crashed or hung. It uses faulthandler, which does not need the GIL."""

import contextlib
import faulthandler
import glob
import os
import signal
import time
from typing import List, Tuple

from .protocol import JobSpec, scratch_path

# A signal that no library is likely to use.
_DUMP_SIGNAL = signal.SIGRTMAX - 3
_TIMED_OUT = "dlc-matrix: timed out"


class StackFile:
    """The file to which a process that runs tests dumps its stack. A ".busy" directory marks when its test began."""

    def __init__(self, job: JobSpec, worker: str) -> None:
        self._path = scratch_path(job, "stack-{}-{}".format(worker, os.getpid()))
        self._descriptor = os.open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT)
        self._has_timeout = bool(job.test_timeout)
        self._mkdir, self._rmdir = os.mkdir, os.rmdir  # a test may have these mocked
        faulthandler.register(_DUMP_SIGNAL, self._descriptor)

    def begin_test(self) -> None:
        faulthandler.enable(self._descriptor)  # each time, since pytest and the tests may point it elsewhere
        if self._has_timeout:
            with contextlib.suppress(OSError):
                self._mkdir(self._path + ".busy")

    def end_test(self) -> None:
        if self._has_timeout:
            with contextlib.suppress(OSError):
                self._rmdir(self._path + ".busy")


def kill_overdue_tests(job: JobSpec, session: int) -> None:
    for path in _find_files(job):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path + ".busy") > job.test_timeout:
                os.rmdir(path + ".busy")
                _dump([path], session)
                with open(path, "a", encoding="utf-8") as file:
                    file.write(_TIMED_OUT)
                # A forked child would keep an xdist worker's pipes open, and xdist would wait for it.
                for pid in _with_descendants(_get_pid(path)):
                    _send_signal(pid, session, signal.SIGKILL)


def dump_running(job: JobSpec, session: int) -> str:
    """Return the current stack of each process that runs tests."""
    paths = _find_files(job)
    _dump(paths, session)
    return "\n".join(map(_read, paths)).strip()


def read_after_death(job: JobSpec, worker: str) -> Tuple[bool, str]:
    """Return whether the dead process was killed because its test timed out, and its stack."""
    text = "".join(map(_read, _find_files(job, worker)))
    return text.endswith(_TIMED_OUT), text.replace(_TIMED_OUT, "").strip()


def read_after_child_death(job: JobSpec, worker: str) -> str:
    """Return the stack of a forked child. It writes to its parent's file, which is then emptied for the next crash."""
    text = read_after_death(job, worker)[1]
    for path in _find_files(job, worker):
        os.truncate(path, 0)
    return text


def delete_files(job: JobSpec) -> None:
    for path in _find_files(job):
        os.remove(path)


def _find_files(job: JobSpec, worker: str = "*") -> List[str]:
    return sorted(glob.glob(os.path.join(glob.escape(job.scratch), "stack-{}-*[0-9]".format(worker))))


def _dump(paths: List[str], session: int) -> None:
    for path in paths:
        _send_signal(_get_pid(path), session, _DUMP_SIGNAL)
    time.sleep(0.3 if paths else 0)


def _get_pid(path: str) -> int:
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


def _send_signal(pid: int, session: int, number: int) -> None:
    with contextlib.suppress(OSError):
        if os.getsid(pid) == session:  # otherwise the pid has been reused
            os.kill(pid, number)


def _read(path: str) -> str:
    with open(path, encoding="utf-8", errors="replace") as file:
        return file.read()[-16000:]
