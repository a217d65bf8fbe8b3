"""Which Pythons and CUDA versions each framework release is built for."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.tables import minor_of, numbers, rows

FRAMEWORKS = ("torch", "tensorflow", "paddlepaddle")
DEFAULT_PYTHON = "3.12"
CPU = "cpu"
X86_64, AARCH64 = "x86_64", "aarch64"

Row = dict[str, str]


@dataclass(frozen=True)
class Release:
    minor: str
    cudas: tuple[str, ...]  # empty where only the default is known
    default_cuda: str  # that of the wheel on PyPI, or "cpu"
    cpu_only: bool = False

    def lacks(self, cuda: str | None) -> bool:
        return (self.cpu_only or bool(self.cudas)) and cuda not in (None, CPU, *self.cudas)


def column(name: str, platform: str) -> str:
    """Return the name of the table column that has this fact for this platform."""
    return f"{AARCH64}_{name}" if platform == AARCH64 else name


@cache
def releases(framework: str, platform: str = X86_64) -> dict[str, Release]:
    def release(row: Row) -> Release:
        cudas = row[column("cuda", platform)]
        if cudas == "none":
            return Release(row["minor"], (), CPU, cpu_only=True)
        return Release(row["minor"], tuple(cudas.split()), row[column("default_cuda", platform)])

    return {} if framework == "paddlepaddle" else {row["minor"]: release(row) for row in rows(framework)}


def release_of(framework: str | None, version: str | None, platform: str = X86_64) -> Release | None:
    return releases(framework, platform).get(minor_of(version)) if framework and version else None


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
def default_python(framework: str, specifier: str, platform: str = X86_64) -> str:
    """Arm takes the same Python as x86_64 where it has a wheel for it, so that the two cells can be compared."""
    python = DEFAULT_PYTHON
    for one in (X86_64, platform):
        wheels = [found for row in candidates(framework, specifier) if (found := row[column("python", one)])]
        if wheels:
            python = nearest_version(python, wheels[-1].split())
    return python


def never_has_cuda(framework: str, platform: str) -> bool:
    """Return whether no known release has a CUDA build for this platform, as with TensorFlow on Arm."""
    known = releases(framework, platform).values()
    return bool(known) and all(release.cpu_only for release in known)


@cache
def defaults_to_cpu(framework: str, specifier: str, platform: str) -> bool:
    """Return whether PyPI's wheel is known to be a CPU build for every release that the specifier allows."""
    if never_has_cuda(framework, platform):
        return True
    found = [release_of(framework, row["version"], platform) for row in candidates(framework, specifier)]
    return bool(found) and all(release and release.default_cuda == CPU for release in found)
