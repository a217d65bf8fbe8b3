"""Finds the files that plain pytest would collect or be configured by."""

import itertools
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from dlc_matrix.util.encoding import decode_text

# In the order in which pytest looks for them, each with what it must contain to count.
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
# A folder of data can hold millions of files.
_MOST_SEARCHED = 5000


def is_test_module(name: str) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in _TEST_MODULES)


def is_pytest_file(name: str) -> bool:
    return name in _CONFIGURATIONS or name == "conftest.py" or is_test_module(name)


def is_searched(folder: Path) -> bool:
    """Tell whether pytest would look for tests in this folder."""
    is_environment = any(os.access(folder / name, os.F_OK) for name in ("pyvenv.cfg", "conda-meta"))
    return not (is_environment or any(fnmatchcase(folder.name, pattern) for pattern in _NOT_SEARCHED))


def find_test_files(folder: Path) -> Iterator[Path]:
    """Yield the test files in the first few thousand entries below a folder, the nearest first."""
    pending, room = [folder], _MOST_SEARCHED
    for current in pending:
        try:
            with os.scandir(current) as listing:
                entries = sorted(itertools.islice(listing, room), key=lambda entry: entry.name)
        except OSError:
            continue
        room -= len(entries)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                pending += filter(is_searched, [Path(entry.path)])
            elif is_test_module(entry.name) or entry.name == "conftest.py":
                yield Path(entry.path)
        if not room:
            return


def find_configuration(start: Path) -> list[Path]:
    """Return the configuration file and each conftest.py that pytest loads for tests in `start`, at or above it."""
    folders = [start, *start.parents]
    candidates = (folder / name for folder in folders for name in _CONFIGURATIONS)
    found = next(filter(_configures_pytest, candidates), None)
    # Without a configuration, one of these sets pytest's rootdir, which is as far up as it loads conftest.py.
    markers = (folder / name for name in ("pyproject.toml", "setup.py") for folder in folders)
    top = found or next(filter(os.path.isfile, markers), None)
    conftests = [folder / "conftest.py" for folder in folders if folder.is_relative_to(top.parent if top else start)]
    return [*([found] if found else []), *filter(os.path.isfile, conftests)]


def _configures_pytest(path: Path) -> bool:
    try:
        return bool(re.search(_CONFIGURATIONS[path.name], decode_text(path.read_bytes()), re.M))
    except OSError:
        return False
