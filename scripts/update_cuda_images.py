"""Reads each nvidia/cuda image's driver requirement and cuDNN version from a clone of NVIDIA's Dockerfiles."""

import re
import subprocess
from pathlib import Path

from dlc_matrix.catalog.frameworks import GLIBC
from dlc_matrix.catalog.tables import read_table, split_version

_BASE_DOCKERFILE = re.compile(r"dist/(?:end-of-life/)?([\d.]+)/(\w+)/base/Dockerfile")


def git(clone: Path, *arguments: str) -> str:
    return subprocess.check_output(["git", "-C", str(clone), *arguments], encoding="utf-8")


def list_branches(requirement: str, brand: str) -> str:
    """Return the driver branches that the requirement accepts for this brand. "450+" means 450 or any later one."""
    branches = re.findall(rf"brand={brand},driver>=(\d+),driver<\d+", requirement)
    return " ".join([*branches, *(f"{oldest}+" for oldest in re.findall(r" driver>=(\d+)", requirement))])


def read_requirements(dockerfile: str) -> dict[str, str]:
    """Return NVIDIA_REQUIRE_CUDA for each architecture. An old Dockerfile has a single stage, which is for amd64."""
    requirements, architecture = {}, "amd64"
    for line in dockerfile.splitlines():
        if stage := re.match(r"FROM \S+ as base-(\w+)", line, re.I):
            architecture = stage[1]
        elif found := re.match(r'ENV NVIDIA_REQUIRE_CUDA[ =]"(.+)"', line):
            requirements[architecture] = found[1]
    return requirements


def dockerfiles_table(clone: Path) -> list[dict[str, str]]:
    published = {row["cuda"] for row in read_table("cuda_images")}
    systems = {name.replace(".", ""): name for name in GLIBC}
    paths = git(clone, "ls-tree", "-r", "--name-only", "HEAD", "dist").splitlines()
    grouped: dict[tuple[tuple[str, str], ...], list[str]] = {}
    for found in filter(None, map(_BASE_DOCKERFILE.fullmatch, paths)):
        if found[1] not in published or found[2] not in systems:
            continue
        requirements = read_requirements(git(clone, "show", f"HEAD:{found[0]}"))
        prefix = found[0].replace("base/Dockerfile", "runtime/cudnn")
        cudnn = next((git(clone, "show", f"HEAD:{path}") for path in paths if path.startswith(prefix)), "")
        version = re.search(r"NV_CUDNN_VERSION[ =](\d+\.\d+)", cudnn)
        row = {
            "cuda": found[1],
            "cudnn": version[1] if version else "",
            "branches": list_branches(requirements["amd64"], "tesla"),
            "geforce_branches": list_branches(requirements["amd64"], "geforce"),
            "aarch64_branches": list_branches(requirements.get("arm64", ""), "tesla"),
        }
        grouped.setdefault(tuple(row.items()), []).append(systems[found[2]])
    table = [{"cuda": "", "os": " ".join(sorted(set(names))), **dict(row)} for row, names in grouped.items()]
    return sorted(table, key=lambda row: (split_version(row["cuda"]), row["os"]))
