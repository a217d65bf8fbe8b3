"""Which combinations of framework, Python, CUDA and operating system have been published as wheels."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.tables import read_table, split_version, truncate_to_minor

FRAMEWORKS = ("torch", "tensorflow", "paddlepaddle")
DEFAULT_PYTHON = "3.12"
CPU = "cpu"
X86_64, AARCH64 = "x86_64", "aarch64"

Row = dict[str, str]


@dataclass(frozen=True)
class Release:
    """The CUDA builds of one minor release of a framework."""

    minor: str
    cudas: tuple[str, ...]  # This is empty if only the default build is known.
    default_cuda: str  # The CUDA version of the wheel on PyPI, or "cpu".
    cpu_only: bool = False
    cudnn: str | None = None  # The version of cuDNN that it was compiled for, if its wheels do not bring their own.

    def lacks(self, cuda: str | None) -> bool:
        """Return whether the release is known to have no build for this CUDA version."""
        return (self.cpu_only or bool(self.cudas)) and cuda not in (None, CPU, *self.cudas)


def get_column_name(name: str, platform: str) -> str:
    """Return the name of the table column that has this fact for this platform."""
    return f"{AARCH64}_{name}" if platform == AARCH64 else name


@cache
def load_releases(framework: str, platform: str = X86_64) -> dict[str, Release]:
    """Return the framework's releases by their minor version, oldest first."""

    def parse_row(row: Row) -> Release:
        cudas = row[get_column_name("cuda", platform)]
        if cudas == "none":
            return Release(row["minor"], (), CPU, cpu_only=True)
        default = row[get_column_name("default_cuda", platform)]
        return Release(row["minor"], tuple(cudas.split()), default, cudnn=row.get("cudnn"))

    return {} if framework == "paddlepaddle" else {row["minor"]: parse_row(row) for row in read_table(framework)}


def find_release(framework: str | None, version: str | None, platform: str = X86_64) -> Release | None:
    return load_releases(framework, platform).get(truncate_to_minor(version)) if framework and version else None


@cache
def list_published(package: str) -> tuple[Row, ...]:
    """Return a row for each release of a framework or of transformers, oldest first."""
    if package == "transformers":
        return read_table("transformers")
    return tuple(row for row in read_table("wheels") if row["package"] == package)


@cache
def list_candidates(package: str, specifier: str) -> tuple[Row, ...]:
    """Return the releases that match the specifier, oldest first.

    The result is empty if a release newer than the tables could also match, because nothing is known about that one.
    """
    known, allowed = list_published(package), SpecifierSet(specifier)
    if not known:
        return ()
    major, minor = split_version(known[-1]["version"])[:2]
    future_versions = (f"{major}.{minor + 1}.0", f"{major + 1}.0.0", "9999")
    if any(allowed.contains(version) for version in future_versions):
        return ()
    return tuple(row for row in known if allowed.contains(row["version"]))


def find_nearest_version(wanted: str, choices: Iterable[str]) -> str:
    def rank(version: str) -> int:
        major, minor, patch = (*split_version(version), 0)[:3]
        return 100_000 * major + 100 * minor + patch

    return min(choices, key=lambda choice: abs(rank(choice) - rank(wanted)))


@cache
def choose_default_python(framework: str, specifier: str, platform: str = X86_64) -> str:
    """Return the Python version nearest to the default for which the framework has a wheel.

    An Arm cell gets the same Python as an x86_64 cell if possible, so that the two can be compared.
    """
    python = DEFAULT_PYTHON
    for architecture in (X86_64, platform):
        wheels = [
            pythons
            for row in list_candidates(framework, specifier)
            if (pythons := row[get_column_name("python", architecture)])
        ]
        if wheels:
            python = find_nearest_version(python, wheels[-1].split())
    return python


def never_has_cuda(framework: str, platform: str) -> bool:
    """Return whether no known release has a CUDA build for this platform, as with TensorFlow on Arm."""
    known = load_releases(framework, platform).values()
    return bool(known) and all(release.cpu_only for release in known)


@cache
def defaults_to_cpu(framework: str, specifier: str, platform: str) -> bool:
    """Return whether PyPI's wheel is known to be a CPU build for every release that the specifier allows."""
    if never_has_cuda(framework, platform):
        return True
    found = [find_release(framework, row["version"], platform) for row in list_candidates(framework, specifier)]
    return bool(found) and all(release and release.default_cuda == CPU for release in found)


DEFAULT_OS = "ubuntu22.04"
# The glibc version of each supported operating system.
GLIBC = {
    "ubuntu16.04": "2.23",
    "ubuntu18.04": "2.27",
    "ubuntu20.04": "2.31",
    "ubuntu22.04": "2.35",
    "ubuntu24.04": "2.39",
    "debian12": "2.36",
    "amzn2023": "2.34",
}


@cache
def explain_missing_framework(
    framework: str, specifier: str, python: str, cuda: str | None, os: str | None, platform: str = X86_64
) -> str | None:
    """Explain why no release that matches the specifier has a wheel for this combination, and name the nearest that
    has.

    Return None if some release has one, or may have one.
    """
    if cuda not in (None, CPU) and never_has_cuda(framework, platform):
        return f'{framework} for {platform} has no build for CUDA; the nearest is cuda = "cpu"'
    reasons = [
        _check_framework_release(row, truncate_to_minor(python), cuda, os, platform)
        for row in list_candidates(framework, specifier)
    ]
    return reasons[-1] if reasons and all(reasons) else None


@cache
def explain_missing_transformers(
    specifier: str, python: str, framework: str | None, framework_specifier: str
) -> str | None:
    """Explain why no transformers release that matches the specifier supports this Python and framework, if so."""
    # transformers has only lower bounds on frameworks, so it is enough to check the newest framework release.
    frameworks = list_candidates(framework, framework_specifier) if framework else ()
    newest = frameworks[-1]["version"] if frameworks else None

    def check(row: Row) -> str | None:
        return _check_transformers_release(row, python, framework, newest)

    requested = list_candidates("transformers", specifier)
    if not requested or not all(map(check, requested)):
        return None
    possible = [row["version"] for row in list_published("transformers") if not check(row)]
    nearest = find_nearest_version(requested[0]["version"], possible) if possible else None
    return f"{check(requested[0])}" + (f"; the nearest is transformers {nearest}" if nearest else "")


def _check_framework_release(row: Row, python: str, cuda: str | None, os: str | None, platform: str) -> str | None:
    package, pythons, needed_glibc = (
        row["package"],
        row[get_column_name("python", platform)].split(),
        row[get_column_name("glibc", platform)],
    )
    name = f"{package} {row['version']}"
    if not pythons:
        built = {
            truncate_to_minor(other["version"]): other["version"]
            for other in list_published(package)
            if other[get_column_name("python", platform)]
        }
        nearest = built[find_nearest_version(truncate_to_minor(row["version"]), built)]
        return f"{name} has no wheel for {platform}; the nearest is {package} {nearest}"
    if platform != X86_64:
        name += f" for {platform}"
    if python not in pythons:
        return (
            f"{name} has no wheel for Python {python} (it has {pythons[0]} to {pythons[-1]}); "
            f"the nearest is Python {find_nearest_version(python, pythons)}"
        )
    release = find_release(package, row["version"], platform)
    if cuda and release and release.lacks(cuda):
        if release.cpu_only:
            return f'{name} has no build for CUDA; the nearest is cuda = "cpu"'
        return (
            f"{name} has no build for CUDA {cuda} (it has {', '.join(release.cudas)}); "
            f"the nearest is CUDA {find_nearest_version(cuda, release.cudas)}"
        )
    if os and split_version(GLIBC[os]) < split_version(needed_glibc):
        nearest = next(system for system, glibc in GLIBC.items() if split_version(glibc) >= split_version(needed_glibc))
        return f"{name} needs glibc {needed_glibc}, and {os} has {GLIBC[os]}; the nearest is {nearest}"
    return None


def _check_transformers_release(row: Row, python: str, framework: str | None, version: str | None) -> str | None:
    name = f"transformers {row['version']}"
    if split_version(python) < split_version(row["python"]):
        return f"{name} needs Python {row['python']} or later, not {truncate_to_minor(python)}"
    bound = row.get(framework or "", "any")
    if bound == "none":
        return f"{name} has no support for {framework}"
    if version and bound != "any" and not SpecifierSet(bound).contains(version):
        return f"{name} needs {framework}{bound}, not {version}"
    return None
