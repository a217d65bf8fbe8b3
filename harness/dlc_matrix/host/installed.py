"""Finds a Python on this machine that can run the tests as it is."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode

_PROBE = Path(__file__).parents[1] / "incell/facts.py"


@dataclass(frozen=True)
class InstalledPython:
    executable: str
    python: str
    packages: dict[str, str]
    torch_cuda: str | None
    sites: list[str]


def find_installed_python(framework: str | None) -> InstalledPython:
    """Return the first Python on PATH that has pytest and the framework. Under tox or pipx, it is not our own."""
    needed = ["pytest", framework] if framework else ["pytest"]
    candidates = [
        shutil.which(name, path=directory) for directory in os.get_exec_path() for name in ("python", "python3")
    ]
    for executable in dict.fromkeys(filter(None, [*candidates, sys.executable])):
        if (found := _probe_python(executable)) and all(name in found.packages for name in needed):
            return found
    raise HostError(
        ReasonCode.NOT_INSTALLED,
        f"no Python on PATH has {' and '.join(needed)}; install what is missing, or use another --runtime",
    )


def forget_installed_pythons() -> None:
    """Make the next search inspect each Python again, because packages may have changed since the last run."""
    _probe_python.cache_clear()


@cache
def _probe_python(executable: str) -> InstalledPython | None:
    command = [executable, "-c", _PROBE.read_text(encoding="utf-8"), "installed"]
    try:
        stdout = subprocess.run(command, cwd="/", capture_output=True, check=True, timeout=120).stdout
        return InstalledPython(**json.loads(stdout.splitlines()[-1]))
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return None  # This is Python 2, or a version manager's shim with no Python installed.
