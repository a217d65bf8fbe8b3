"""Why a combination of versions was never published, with the nearest one that was.

Versions come as specifiers. A combination is impossible only if it is so for every release that they allow.
"""

from functools import cache

from packaging.specifiers import SpecifierSet

from dlc_matrix.catalog.bases import GLIBC
from dlc_matrix.catalog.frameworks import (
    CPU,
    X86_64,
    Row,
    candidates,
    column,
    nearest_version,
    never_has_cuda,
    published,
    release_of,
)
from dlc_matrix.catalog.tables import minor_of, numbers


@cache
def why_no_framework(
    framework: str, specifier: str, python: str, cuda: str | None, os: str | None, platform: str = X86_64
) -> str | None:
    if cuda not in (None, CPU) and never_has_cuda(framework, platform):
        return f'{framework} for {platform} has no build for CUDA; the nearest is cuda = "cpu"'
    reasons = [_framework_fault(row, minor_of(python), cuda, os, platform) for row in candidates(framework, specifier)]
    return reasons[-1] if reasons and all(reasons) else None


@cache
def why_no_transformers(specifier: str, python: str, framework: str | None, framework_specifier: str) -> str | None:
    # The bounds are all lower ones, so the newest framework has the best chance.
    frameworks = candidates(framework, framework_specifier) if framework else ()
    newest = frameworks[-1]["version"] if frameworks else None

    def fault(row: Row) -> str | None:
        return _transformers_fault(row, python, framework, newest)

    wanted = candidates("transformers", specifier)
    if not wanted or not all(map(fault, wanted)):
        return None
    possible = [row["version"] for row in published("transformers") if not fault(row)]
    nearest = nearest_version(wanted[0]["version"], possible) if possible else None
    return f"{fault(wanted[0])}" + (f"; the nearest is transformers {nearest}" if nearest else "")


def _framework_fault(row: Row, python: str, cuda: str | None, os: str | None, platform: str) -> str | None:
    package, pythons, needed = row["package"], row[column("python", platform)].split(), row[column("glibc", platform)]
    name = f"{package} {row['version']}"
    if not pythons:
        built = {minor_of(r["version"]): r["version"] for r in published(package) if r[column("python", platform)]}
        nearest = built[nearest_version(minor_of(row["version"]), built)]
        return f"{name} has no wheel for {platform}; the nearest is {package} {nearest}"
    if platform != X86_64:
        name += f" for {platform}"
    if python not in pythons:
        return (
            f"{name} has no wheel for Python {python} (it has {pythons[0]} to {pythons[-1]}); "
            f"the nearest is Python {nearest_version(python, pythons)}"
        )
    release = release_of(package, row["version"], platform)
    if cuda and release and release.lacks(cuda):
        if release.cpu_only:
            return f'{name} has no build for CUDA; the nearest is cuda = "cpu"'
        return (
            f"{name} has no build for CUDA {cuda} (it has {', '.join(release.cudas)}); "
            f"the nearest is CUDA {nearest_version(cuda, release.cudas)}"
        )
    if os and numbers(GLIBC[os]) < numbers(needed):
        nearest = next(system for system, glibc in GLIBC.items() if numbers(glibc) >= numbers(needed))
        return f"{name} needs glibc {needed}, and {os} has {GLIBC[os]}; the nearest is {nearest}"
    return None


def _transformers_fault(row: Row, python: str, framework: str | None, version: str | None) -> str | None:
    name = f"transformers {row['version']}"
    if numbers(python) < numbers(row["python"]):
        return f"{name} needs Python {row['python']} or later, not {minor_of(python)}"
    bound = row.get(framework or "", "any")
    if bound == "none":
        return f"{name} has no support for {framework}"
    if version and bound != "any" and not SpecifierSet(bound).contains(version):
        return f"{name} needs {framework}{bound}, not {version}"
    return None
