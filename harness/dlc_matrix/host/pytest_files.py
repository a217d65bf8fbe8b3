"""Finds the files that plain pytest would collect or be configured by."""

import itertools
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from dlc_matrix.util.encoding import decode_text

# pytest's configuration files in its search order, each with a pattern that the file must contain.
_CONFIGURATIONS = {
    "pytest.toml": "",
    ".pytest.toml": "",
    "pytest.ini": "",
    ".pytest.ini": "",
    "pyproject.toml": r"^\s*\[\s*tool\.pytest\s*[].]",
    "tox.ini": r"^\[pytest\]",
    "setup.cfg": r"^\[tool:pytest\]",
}
_TEST_MODULES = ("test_*.py", "*_test.py")
# pytest's default norecursedirs, and Python's cache.
_NOT_SEARCHED = ("*.egg", ".*", "_darcs", "build", "CVS", "dist", "node_modules", "venv", "{arch}", "__pycache__")
# A directory of data can hold millions of files.
_MAX_ENTRIES_SEARCHED = 5000


def is_test_module(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _TEST_MODULES)


def is_pytest_file(name: str) -> bool:
    return name in _CONFIGURATIONS or name == "conftest.py" or is_test_module(name)


def is_searched(directory: Path) -> bool:
    """Return whether pytest would look for tests in this directory."""
    is_environment = any(os.access(directory / name, os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))
    return not (is_environment or any(fnmatchcase(directory.name, pattern) for pattern in _NOT_SEARCHED))


def find_test_files(directory: Path) -> Iterator[Path]:
    """Yield the test files in the first few thousand entries below a directory, the nearest first."""
    pending, remaining = [directory], _MAX_ENTRIES_SEARCHED
    for current in pending:
        try:
            with os.scandir(current) as listing:
                entries = sorted(itertools.islice(listing, remaining), key=lambda entry: entry.name)
        except OSError:
            continue
        remaining -= len(entries)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                if is_searched(Path(entry.path)):
                    pending.append(Path(entry.path))
            elif is_test_module(entry.name) or entry.name == "conftest.py":
                yield Path(entry.path)
        if not remaining:
            return


def find_configuration(start: Path) -> list[Path]:
    """Return the configuration file and each conftest.py that pytest loads for tests in `start`, at or above it."""
    directories = [start, *start.parents]
    candidates = (directory / name for directory in directories for name in _CONFIGURATIONS)
    found = next(filter(_configures_pytest, candidates), None)
    # Without a configuration, one of these sets pytest's rootdir, which is as far up as it loads conftest.py.
    markers = (directory / name for name in ("pyproject.toml", "setup.py") for directory in directories)
    top = found or next(filter(os.path.isfile, markers), None)
    conftests = [
        directory / "conftest.py" for directory in directories if directory.is_relative_to(top.parent if top else start)
    ]
    existing = [path for path in conftests if os.path.isfile(path)]  # noqa: PTH113
    return [found, *existing] if found else existing


def _configures_pytest(path: Path) -> bool:
    try:
        return bool(re.search(_CONFIGURATIONS[path.name], decode_text(path.read_bytes()), re.M))
    except OSError:
        return False
