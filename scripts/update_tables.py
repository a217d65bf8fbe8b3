"""Checks the catalogue's tables against the package index, and extends them. Run it as `tox -e tables`."""

import argparse
import csv
import difflib
import io
import re
from concurrent.futures import ThreadPoolExecutor
from email.parser import HeaderParser
from functools import cache
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, PyPISimple
from remotezip import RemoteZip
from update_cuda_images import dockerfiles_table
from update_dlc_tags import tags_table

from dlc_matrix.catalog.frameworks import AARCH64, CPU, X86_64, get_column_name
from dlc_matrix.catalog.tables import DATA_DIRECTORY, read_table, split_version, truncate_to_minor
from dlc_matrix.catalog.uris import parse_uri
from dlc_matrix.host.network import Network

Row = dict[str, str]

OLDEST = {"torch": Version("1.4"), "tensorflow": Version("2.1"), "transformers": Version("4.0")}
LEGACY_GLIBC = {"manylinux1": "2.5", "manylinux2010": "2.12", "manylinux2014": "2.17"}


@cache
def client() -> PyPISimple:
    return PyPISimple(Network.from_environment(Path()).default_index)


@cache
def releases(name: str) -> dict[Version, list[DistributionPackage]]:
    """Each final release's files, oldest release first."""
    found: dict[Version, list[DistributionPackage]] = {}
    for file in client().get_project_page(name, timeout=120).packages:
        try:
            version = Version(file.version or "")
        except InvalidVersion:
            continue
        if not version.is_prerelease and version >= OLDEST.get(name, version):
            found.setdefault(version, []).append(file)
    return dict(sorted(found.items()))


def linux_wheels(files: list[DistributionPackage], platform: str = X86_64) -> list[DistributionPackage]:
    return [file for file in files if re.search(rf"(manylinux\w*_{platform}|-any)\.whl$", file.filename)]


def requirements(wheel: DistributionPackage) -> list[Requirement]:
    """Read by range requests: a torch wheel is most of a gigabyte, and not every mirror serves metadata apart."""
    with RemoteZip(wheel.url, session=client().s, support_suffix_range=False, timeout=120) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        metadata = HeaderParser().parsestr(archive.read(name).decode())
    return [Requirement(text) for text in metadata.get_all("Requires-Dist", [])]


def day_of(files: list[DistributionPackage]) -> str:
    return min(file.upload_time for file in files if file.upload_time).date().isoformat()


def wheel_columns(files: list[DistributionPackage], platform: str) -> Row:
    """Return the Pythons that a release has wheels for on this platform, and the oldest glibc that they run on."""
    tags = [tag for wheel in linux_wheels(files, platform) for tag in parse_wheel_filename(wheel.filename)[3]]
    pythons = {f"3.{tag.interpreter[3:]}" for tag in tags if tag.interpreter.startswith("cp3")}
    policies = {tag.platform.removesuffix(f"_{platform}") for tag in tags}
    glibcs = {LEGACY_GLIBC.get(p) or p.removeprefix("manylinux_").replace("_", ".") for p in policies}
    return {
        get_column_name("python", platform): " ".join(sorted(pythons, key=split_version)),
        get_column_name("glibc", platform): min(glibcs, key=split_version, default=""),
    }


def wheels_table() -> list[Row]:
    table = []
    for name in ("torch", "tensorflow"):
        for version, files in releases(name).items():
            wheels = wheel_columns(files, X86_64) | wheel_columns(files, AARCH64)
            if wheels["python"]:
                table.append({"package": name, "version": str(version), **wheels, "day": day_of(files)})
    return table


def lower_bound(specifiers: SpecifierSet) -> str:
    return ",".join(sorted(str(one) for one in specifiers if one.operator in (">=", ">")))


def transformers_table() -> list[Row]:
    known = {row["version"]: row for row in read_table("transformers")}

    def row_for(version: Version, wheel: DistributionPackage) -> Row:
        needs = requirements(wheel)

        def bound(name: str, extra: str) -> str:
            fitting = [r for r in needs if r.name == name and r.marker and r.marker.evaluate({"extra": extra})]
            return (lower_bound(fitting[0].specifier) or "any") if fitting else "none"

        python = truncate_to_minor(lower_bound(SpecifierSet(wheel.requires_python or "")).lstrip(">="))
        frameworks = {"torch": bound("torch", "torch"), "tensorflow": bound("tensorflow", "tf")}
        return {"version": str(version), "python": python, **frameworks}

    wheels = {v: found[0] for v, files in releases("transformers").items() if (found := linux_wheels(files))}
    with ThreadPoolExecutor(4) as pool:
        # A release's metadata never changes, so only new ones are fetched.
        table = pool.map(lambda v: known.get(str(v)) or row_for(v, wheels[v]), wheels)
        return [{**row, "day": day_of([wheel])} for row, wheel in zip(table, wheels.values(), strict=True)]


def torch_table() -> list[Row]:
    """The CUDA of the wheel on the index, where its requirements tell. The other builds are not on that index."""
    table = {row["minor"]: dict(row) for row in read_table("torch")}
    for minor, wheel in newest_wheels("torch").items():
        for need in requirements(wheel):
            pinned = re.match(r"==(\d+\.\d+)", str(need.specifier))
            if pinned and need.name.startswith(("nvidia-cuda-runtime", "cuda-toolkit")):
                row = table.setdefault(minor, {"minor": minor, "source": "index", "unverified": ""})
                row["default_cuda"] = pinned[1]
                row["unverified"] = ";".join(p for p in row["unverified"].split(";") if "default_cuda" not in p)
    for_arm = {
        truncate_to_minor(str(v)): w[0] for v, files in releases("torch").items() if (w := linux_wheels(files, AARCH64))
    }
    for minor, row in table.items():
        row[get_column_name("default_cuda", AARCH64)] = built_for(for_arm[minor]) if minor in for_arm else CPU
    return list(table.values())


def built_for(wheel: DistributionPackage) -> str:
    """Return the CUDA version that a torch wheel reports as torch.version.cuda, or "cpu"."""
    found = re.search(r"^cuda\b.* = '(\d+\.\d+)'", read_member(wheel, "torch/version.py").decode(), re.MULTILINE)
    return found[1] if found else CPU


def read_member(wheel: DistributionPackage, suffix: str) -> bytes:
    """Download one file of a wheel with range requests."""
    with RemoteZip(wheel.url, session=client().s, support_suffix_range=False, timeout=300) as archive:
        return archive.read(next(name for name in archive.namelist() if name.endswith(suffix)))


def newest_wheels(name: str) -> dict[str, DistributionPackage]:
    """Return an x86_64 wheel of the newest patch of each minor release."""
    return {truncate_to_minor(str(v)): w[0] for v, files in releases(name).items() if (w := linux_wheels(files))}


def architecture_columns(flags: str) -> Row:
    """Convert compiler flags. Both frameworks compile machine code too for the architecture whose PTX they include."""
    found = sorted({int(number) for number in re.findall(r"(?:sm|compute)_(\d+)", flags)})
    return {"sm": " ".join(map(str, found)), "ptx": max(re.findall(r"compute_(\d+)", flags), key=int, default="")}


def torch_architectures_table() -> list[Row]:
    """Read the string that torch._C._cuda_getArchFlags() returns, for the builds that are on the default index."""

    def read_row(minor: str, wheel: DistributionPackage) -> Row | None:
        library = read_member(wheel, "torch/lib/libtorch_python.so")
        found = re.findall(rb"sm_\d+[af]?(?: (?:sm|compute)_\d+[af]?)+", library)
        if not found:
            return None  # torch has reported its flags since 1.6.
        columns = architecture_columns(max(found, key=len).decode())
        return {"minor": minor, "cuda": built_for(wheel), **columns, "verified": "yes", "source": "wheel"}

    table = {(row["minor"], row["cuda"]): row for row in read_table("torch_architectures")}
    wheels = newest_wheels("torch")
    with ThreadPoolExecutor(3) as pool:
        table |= {(row["minor"], row["cuda"]): row for row in pool.map(read_row, wheels, wheels.values()) if row}
    return [table[key] for key in sorted(table, key=lambda key: tuple(map(split_version, key)))]


def tensorflow_table() -> list[Row]:
    """Read the GPU architectures from each wheel's build_info.py, and cuDNN's version from its `and-cuda` extra."""
    table = {row["minor"]: dict(row) for row in read_table("tensorflow")}
    for minor, wheel in newest_wheels("tensorflow").items():
        row = table.setdefault(minor, {"minor": minor, "aarch64_cuda": "none", "source": "wheel"})
        row |= architecture_columns(read_member(wheel, "python/platform/build_info.py").decode())
        for need in requirements(wheel):
            if oldest := re.search(r"[=>]=(\d+\.\d+)", str(need.specifier)):
                if need.name.startswith("nvidia-cudnn-cu"):
                    row["cudnn"] = oldest[1]
                elif need.name.startswith("nvidia-cuda-runtime"):
                    row.setdefault("default_cuda", oldest[1])
    return list(table.values())


def first_day(requirement: Requirement) -> str:
    """The first day on which the requirement could be met."""
    fitting = [files for version, files in releases(requirement.name).items() if version in requirement.specifier]
    return min(map(day_of, fitting), default="")


def dlc_table() -> list[Row]:
    table = []
    for row in read_table("dlc_images"):
        uri = parse_uri(f"{row['repository']}:{row['tag']}")
        pins = [f"{uri.package}=={uri.framework_version}", f"transformers=={uri.transformers}", *row["pins"].split(";")]
        table.append({**row, "as_of": max(row["added"], *(first_day(Requirement(pin)) for pin in pins if pin))})
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="write nothing, and exit 1 if a table would change")
    parser.add_argument("--dlc-clone", type=Path, metavar="DIR", help="update only dlc_tags.csv, from AWS's repository")
    parser.add_argument("--cuda-clone", type=Path, metavar="DIR", help="update only cuda_dockerfiles.csv")
    arguments = parser.parse_args()
    check = arguments.check
    stale = False
    makers = {"wheels": wheels_table, "transformers": transformers_table, "torch": torch_table, "dlc_images": dlc_table}
    makers |= {"torch_architectures": torch_architectures_table, "tensorflow": tensorflow_table}
    if arguments.cuda_clone:
        makers = {"cuda_dockerfiles": lambda: dockerfiles_table(arguments.cuda_clone)}
    if arguments.dlc_clone:
        makers = {"dlc_tags": lambda: tags_table(arguments.dlc_clone)}
    for name, make in makers.items():
        table, text, path = make(), io.StringIO(), DATA_DIRECTORY / f"{name}.csv"
        writer = csv.DictWriter(text, table[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(table)
        changes = list(
            difflib.unified_diff(path.read_text().splitlines(), text.getvalue().splitlines(), n=0, lineterm="")
        )
        print(f"{path.name}: {len(table)} rows{', changed' if changes else ''}", *changes[2:], sep="\n")
        stale |= bool(changes)
        if changes and not check:
            path.write_text(text.getvalue())
    return int(check and stale)


if __name__ == "__main__":
    raise SystemExit(main())
