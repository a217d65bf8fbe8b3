"""Writes the table of packages that are built for one release of a framework. `tox -e tables` runs it."""

import argparse
import csv
import io
import re
from concurrent.futures import ThreadPoolExecutor

import requests
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from remotezip import RemoteZip
from update_tables import linux_wheels, releases, requirements

from dlc_matrix.catalog.tables import DATA_DIRECTORY

COMPANIONS = {
    "torch": ("torchvision", "torchaudio", "torchcodec", "xformers"),
    "tensorflow": ("tf-keras", "tensorflow-text"),
}
# These releases declare no bound. Their READMEs give it.
UNDECLARED = {
    ("torchaudio", "2.11.0"): ">=2.11",
    ("tf-keras", "2.14.1"): "==2.14.*",
    ("tf-keras", "2.15.0"): "==2.15.*",
}


def series(version: Version) -> str:
    return f"{version.major}.{version.minor}"


def declared_bound(package: str, version: Version, other: str) -> str:
    needs = requirements(linux_wheels(releases(package)[version])[0])
    bounds = [str(need.specifier) for need in needs if need.name == other and "extra" not in str(need.marker)]
    return re.sub(r"\+\w+", "", bounds[0]) if bounds else ""


def with_wheels(package: str) -> list[Version]:
    return [version for version, files in releases(package).items() if linux_wheels(files)]


def torchcodec_bounds() -> dict[Version, str]:
    """torchcodec declares no bound in any release. The README of its newest one has a table of them all."""
    versions = with_wheels("torchcodec")
    wheel = linux_wheels(releases("torchcodec")[versions[-1]])[0]
    with RemoteZip(wheel.url, session=requests.Session(), support_suffix_range=False, timeout=120) as archive:
        readme = archive.read(next(name for name in archive.namelist() if name.endswith("/METADATA"))).decode()
    table = dict(re.findall(r"^\| `([\d.]+)` *\| `([>=\d.]+)`", readme, re.M))
    newest = max(table, key=Version)
    bounds = {}
    for version in versions:
        torch = table[newest] if version > Version(newest) else table.get(str(version)) or table.get(series(version))
        bounds[version] = "" if not torch else torch if torch.startswith(">=") else f"=={torch}.*"
    return bounds


def framework_bounds(companion: str, framework: str) -> dict[Version, str]:
    if companion == "torchcodec":
        return torchcodec_bounds()
    versions = with_wheels(companion)
    with ThreadPoolExecutor(8) as pool:
        declared = pool.map(lambda version: declared_bound(companion, version, framework), versions)
    bounds = {v: UNDECLARED.get((companion, str(v)), bound) for v, bound in zip(versions, declared, strict=True)}
    # Before their first exact pin, releases had a lower bound that later frameworks broke.
    first = min(version for version, bound in bounds.items() if "==" in bound or "<" in bound)
    return {version: bound for version, bound in bounds.items() if version >= first}


def companion_rows(companion: str, framework: str) -> list[tuple[str, str]]:
    """For each series of the framework, return the span of the companion's releases that were built for it."""
    bounds = framework_bounds(companion, framework)
    newest, table = max(bounds), []
    frameworks = with_wheels(framework)
    for minor in dict.fromkeys(map(series, frameworks)):
        patches = [version for version in frameworks if series(version) == minor]
        fitting = [v for v, bound in bounds.items() if bound and any(SpecifierSet(bound).filter(patches))]
        if not fitting:
            continue
        if fitting[-1] != newest:
            following = min(version for version in bounds if version > fitting[-1])
            table.append((f"=={minor}.*", f">={fitting[0]},<{following}"))
        elif fitting[0] != newest and not SpecifierSet(bounds[fitting[0]]).contains("999"):
            table.append((f"=={minor}.*", f">={fitting[0]}"))
        else:
            # A later release may support this framework too, and its own metadata then decides.
            table.append((f">={minor}", f">={fitting[0]}"))
            break
    return table


def triton_rows() -> list[tuple[str, str]]:
    """torch pins triton only in its CUDA builds for x86_64."""
    newest = {series(version): version for version in with_wheels("torch") if version >= Version("2")}
    pins = {minor: re.search(r"\d+\.\d+", declared_bound("torch", v, "triton")) for minor, v in newest.items()}
    return [(f"=={minor}.*", f"=={pin[0]}.*") for minor, pin in pins.items() if pin]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if the table would change")
    text, path = io.StringIO(), DATA_DIRECTORY / "companions.csv"
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["framework", "when", "companion", "allowed"])
    for framework, companions in COMPANIONS.items():
        for companion in companions:
            writer.writerows(
                [framework, when, companion, allowed] for when, allowed in companion_rows(companion, framework)
            )
    writer.writerows(["torch", when, "triton", allowed] for when, allowed in triton_rows())
    changed = path.read_text() != text.getvalue()
    print(f"{path.name}: {'changed' if changed else 'unchanged'}")
    if parser.parse_known_args()[0].check:
        return int(changed)
    path.write_text(text.getvalue())
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
