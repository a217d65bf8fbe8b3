"""Finds what `project` and `requirements` could name in a repository."""

from pathlib import Path
from typing import NamedTuple

from packaging.utils import canonicalize_name

from dlc_matrix.projects.requirement_files import read_toml


class Source(NamedTuple):
    entry: str  # a value for `requirements`
    name: str  # "" for runtime dependencies, otherwise a name such as "test" or "docs"


def is_installable(root: Path) -> bool:
    pyproject = read_toml(root, root / "pyproject.toml") if (root / "pyproject.toml").is_file() else {}
    return (root / "setup.py").is_file() or bool(pyproject.keys() & {"project", "build-system"})


def find_sources(root: Path) -> list[Source]:
    """Return every value that `requirements` could take, the most authoritative first."""
    pyproject = read_toml(root, root / "pyproject.toml") if (root / "pyproject.toml").is_file() else {}
    found = [
        Source(f"pyproject.toml:{name}", canonicalize_name(name)) for name in pyproject.get("dependency-groups", {})
    ]
    for path in sorted(root.glob("requirements*.txt")):
        found.append(Source(path.name, path.stem.removeprefix("requirements").strip("-_")))
    return found
