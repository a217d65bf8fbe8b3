"""Which drivers and GPUs can run a CUDA build.

These checks reject only what certainly cannot work. The cell also runs a kernel, which catches the remaining cases.
"""

import re

from dlc_matrix.catalog.base_images import find_dockerfile_facts
from dlc_matrix.catalog.frameworks import Row, get_column_name
from dlc_matrix.catalog.tables import read_table, split_version, truncate_to_minor

_JETSON_CAPABILITIES = ("5.3", "6.2", "7.2", "8.7")
# The oldest architecture that each major version of CUDA can compile for.
_OLDEST_ARCHITECTURE = {11: 35, 12: 50, 13: 75}


def find_compute_capability(gpu_name: str) -> str | None:
    """Look up a GPU by its name, for drivers too old to report this. Only whole words match, so "A10" is not "A100"."""
    known = [row for row in read_table("gpus") if re.search(rf"\b{row['gpu']}\b", gpu_name, re.I)]
    return max(known, key=lambda row: len(row["gpu"]))["capability"] if known else None


def is_geforce(gpu_name: str) -> bool:
    """NVIDIA's images treat the TITAN brand like GeForce."""
    return bool(re.search(r"\b(geforce|titan)\b", gpu_name, re.I))


def find_oldest_driver(cuda: str) -> str | None:
    """Return the oldest driver version that runs this CUDA version.

    Since CUDA 11, a driver runs the compiled kernels of every minor version of the major version that it supports.
    """
    same_major = [row for row in read_table("drivers") if split_version(row["cuda"])[0] == split_version(cuda)[0]]
    older = [row for row in same_major if split_version(row["cuda"]) <= split_version(truncate_to_minor(cuda))]
    return older[-1]["oldest_driver"] if older else None


def list_older_branches(cuda: str, os: str, platform: str, gpu_name: str) -> list[str] | None:
    """Return the driver branches that the nvidia/cuda image accepts for this GPU, although they predate its CUDA.

    "450+" means that branch or any later one. The result is None if the image's requirement is unknown.
    """
    facts = find_dockerfile_facts(cuda, os)
    column = "geforce_branches" if is_geforce(gpu_name) else get_column_name("branches", platform)
    return facts[column].split() if facts else None


def is_on_branch(driver: str, branches: list[str]) -> bool:
    branch = split_version(driver)[0]
    return any(branch >= int(name[:-1]) if name.endswith("+") else branch == int(name) for name in branches)


def explain_unmet_image_requirement(cuda: str, os: str, platform: str, gpu_name: str, driver: str) -> str | None:
    """Apply the NVIDIA_REQUIRE_CUDA of an nvidia/cuda image, and say which drivers it accepts if not this one.

    The image accepts any driver that supports its own CUDA version, and some older branches on some brands of GPU.
    """
    own = next((row["own_driver"] for row in read_table("drivers") if row["cuda"] == truncate_to_minor(cuda)), None)
    branches = list_older_branches(cuda, os, platform, gpu_name)
    if own is None or branches is None or is_on_branch(driver, [*branches, f"{split_version(own)[0]}+"]):
        return None
    others = f" (or branch {', '.join(branches)})" if branches else ""
    return f"needs NVIDIA driver {split_version(own)[0]} or later{others} on the {gpu_name}, and this host has {driver}"


def explain_unsupported_gpu(
    version: str, cuda: str, gpu_name: str, capability: str, framework: str = "torch"
) -> str | None:
    """Explain why the framework's public wheel cannot run on this GPU, and name the nearest build that can."""
    builds = _list_builds(framework)
    build = _find_build(framework, version, cuda)
    if capability in _JETSON_CAPABILITIES:
        return None
    if build is None:
        oldest = _OLDEST_ARCHITECTURE.get(split_version(cuda)[0], 0)
        if _to_architecture(capability) >= oldest:
            return None
        return (
            f"CUDA {cuda} has no support for the {gpu_name} (compute capability {capability}; "
            f"its oldest is sm_{oldest}); use another GPU, or an older CUDA"
        )
    if _has_machine_code(build, capability) or _may_have_ptx(build, capability):
        return None
    architectures = build["sm"].split()
    supported = [row for row in builds if _has_machine_code(row, capability)]
    # The table is in order of release, so the nearest row is the nearest release.
    nearest = min(supported, key=lambda row: abs(builds.index(row) - builds.index(build)), default=None)
    alternative = f", or {framework} {nearest['minor']} for CUDA {nearest['cuda']}" if nearest else ""
    return (
        f"the {framework} {version} wheel for CUDA {cuda} has no code for the {gpu_name} (compute capability "
        f"{capability}; it has sm_{architectures[0]} to sm_{architectures[-1]}); use another GPU{alternative}"
    )


def needs_ptx_compilation(version: str, cuda: str, capability: str, framework: str) -> bool:
    """Return whether the wheel is known to have only PTX for this GPU, which the driver compiles on first use."""
    build = _find_build(framework, version, cuda)
    if build is None or _has_machine_code(build, capability):
        return False
    return build["ptx"].isdigit() and _may_have_ptx(build, capability)


def list_torch_capabilities(version: str, cuda: str, toolkit: str) -> list[str]:
    """Return the compute capabilities that this torch wheel has code for, and that the toolkit's nvcc knows.

    For a wheel that is not in the table, the newest one of the same or an older CUDA is used.
    """
    builds = _list_builds("torch")

    def list_up_to(limit: str) -> list[Row]:
        return [row for row in builds if split_version(row["cuda"]) <= split_version(truncate_to_minor(limit))]

    build = _find_build("torch", version, cuda) or max(
        list_up_to(cuda), key=lambda row: (split_version(row["cuda"]), split_version(row["minor"])), default=None
    )
    oldest = _OLDEST_ARCHITECTURE.get(split_version(toolkit)[0], 0)
    newest = max((int(sm) for row in list_up_to(toolkit) for sm in row["sm"].split()), default=0)
    return [f"{sm[:-1]}.{sm[-1]}" for sm in (build["sm"].split() if build else ()) if oldest <= int(sm) <= newest]


def _list_builds(framework: str) -> list[Row]:
    if framework == "tensorflow":
        return [row for row in read_table("tensorflow") if row["sm"]]
    return [row for row in read_table("torch_architectures") if row["verified"] == "yes" and framework == "torch"]


def _find_build(framework: str, version: str, cuda: str) -> Row | None:
    wanted = (truncate_to_minor(version), cuda)
    return next((row for row in _list_builds(framework) if (row["minor"], row["cuda"]) == wanted), None)


def _to_architecture(capability: str) -> int:
    major, minor = split_version(capability)
    return 10 * major + minor


def _has_machine_code(build: Row, capability: str) -> bool:
    """Machine code runs on the same or a later minor version of the same major capability."""
    architecture = _to_architecture(capability)
    return any(int(sm) // 10 == architecture // 10 and int(sm) <= architecture for sm in build["sm"].split())


def _may_have_ptx(build: Row, capability: str) -> bool:
    """PTX runs on any later GPU. If the sources disagree on whether a build has any, it is for the newest `sm`."""
    ptx = build["sm"].split()[-1] if build["ptx"] == "unclear" else build["ptx"]
    return bool(ptx) and int(ptx) <= _to_architecture(capability)
