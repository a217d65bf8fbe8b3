"""Which drivers and GPUs can run a CUDA build.

These checks reject only what certainly cannot work. The cell also runs a kernel, which catches the remaining cases.
"""

import re

from dlc_matrix.catalog.tables import read_table, split_version, truncate_to_minor

_JETSON_CAPABILITIES = ("5.3", "6.2", "7.2", "8.7")


def find_compute_capability(gpu_name: str) -> str | None:
    """Look up a GPU by its name, for drivers too old to report this. Only whole words match, so "A10" is not "A100"."""
    known = [row for row in read_table("gpus") if re.search(rf"\b{row['gpu']}\b", gpu_name, re.I)]
    return max(known, key=lambda row: len(row["gpu"]))["capability"] if known else None


def find_oldest_driver(cuda: str) -> str | None:
    """Return the oldest driver version that runs this CUDA version.

    Since CUDA 11, a driver runs the compiled kernels of every minor version of the major version that it supports.
    """
    same_major = [row for row in read_table("drivers") if split_version(row["cuda"])[0] == split_version(cuda)[0]]
    older = [row for row in same_major if split_version(row["cuda"]) <= split_version(truncate_to_minor(cuda))]
    return older[-1]["oldest_driver"] if older else None


def explain_unsupported_gpu(torch: str, cuda: str, gpu_name: str, capability: str) -> str | None:
    """Explain why the public torch wheel cannot run on this GPU, and name the nearest build that can."""
    builds = [row for row in read_table("torch_architectures") if row["verified"] == "yes"]
    build = next((row for row in builds if (row["minor"], row["cuda"]) == (truncate_to_minor(torch), cuda)), None)
    if build is None or build["ptx"] == "unclear" or capability in _JETSON_CAPABILITIES or _runs_on(build, capability):
        return None
    architectures = build["sm"].split()
    supported = [row for row in builds if _runs_on(row, capability)]
    # The table is in order of release, so the nearest row is the nearest release.
    nearest = min(supported, key=lambda row: abs(builds.index(row) - builds.index(build)), default=None)
    fix = f"use another GPU, or torch {nearest['minor']} for CUDA {nearest['cuda']}" if nearest else "use another GPU"
    return (
        f"the torch {torch} wheel for CUDA {cuda} has no code for the {gpu_name} "
        f"(compute capability {capability}; it has sm_{architectures[0]} to sm_{architectures[-1]}); {fix}"
    )


def _runs_on(build: dict[str, str], capability: str) -> bool:
    """Compiled code runs on later minor versions of the same major capability, and PTX runs on any later GPU."""
    major, minor = split_version(capability)
    compiled = any(int(sm) // 10 == major and int(sm) % 10 <= minor for sm in build["sm"].split())
    return compiled or (build["ptx"].isdigit() and int(build["ptx"]) <= 10 * major + minor)
