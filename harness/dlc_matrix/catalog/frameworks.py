"""Which Pythons and CUDA versions each framework release is built for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.tables import minor_of, numbers, rows

FRAMEWORKS = ("torch", "tensorflow", "paddlepaddle")
DEFAULT_PYTHON = "3.12"
CPU = "cpu"

Row = dict[str, str]


@dataclass(frozen=True)
class Release:
    minor: str
    cudas: tuple[str, ...]  # empty where only the default is known
    default_cuda: str

    def lacks(self, cuda: str | None) -> bool:
        return bool(self.cudas) and cuda not in (None, CPU, *self.cudas)


@cache
def releases(framework: str) -> dict[str, Release]:
    table = () if framework == "paddlepaddle" else rows(framework)
    return {row["minor"]: Release(row["minor"], tuple(row["cuda"].split()), row["default_cuda"]) for row in table}


def release_of(framework: str | None, version: str | None) -> Release | None:
    return releases(framework).get(minor_of(version)) if framework and version else None


@cache
def published(package: str) -> tuple[Row, ...]:
    """The rows for a framework's or transformers' releases, oldest first."""
    if package == "transformers":
        return rows("transformers")
    return tuple(row for row in rows("wheels") if row["package"] == package)


@cache
def candidates(package: str, specifier: str) -> tuple[Row, ...]:
    """Every release that could meet the specifier, oldest first. Empty if one that the tables lack might."""
    known, fitting = published(package), SpecifierSet(specifier)
    if not known:
        return ()
    major, minor = numbers(known[-1]["version"])[:2]
    beyond = (f"{major}.{minor + 1}.0", f"{major + 1}.0.0", "9999")
    return () if any(map(fitting.contains, beyond)) else tuple(r for r in known if fitting.contains(r["version"]))


def nearest_version(wanted: str, choices: Iterable[str]) -> str:
    def rank(version: str) -> int:
        major, minor, patch = (*numbers(version), 0)[:3]
        return 100_000 * major + 100 * minor + patch

    return min(choices, key=lambda choice: abs(rank(choice) - rank(wanted)))


@cache
def default_python(framework: str, specifier: str) -> str:
    fitting = candidates(framework, specifier)
    return nearest_version(DEFAULT_PYTHON, fitting[-1]["python"].split()) if fitting else DEFAULT_PYTHON
