"""What a driver and a card must be to run a CUDA build. Only what is certain counts: the cell runs a kernel too."""

import re

from dlc_matrix.catalog.tables import read_table, split_version, truncate_to_minor

_JETSONS = ("5.3", "6.2", "7.2", "8.7")


def find_compute_capability(card: str) -> str | None:
    """By the card's name, for a driver too old to say. Whole words count: an A10 is no A100."""
    known = [row for row in read_table("gpus") if re.search(rf"\b{row['gpu']}\b", card, re.I)]
    return max(known, key=lambda row: len(row["gpu"]))["capability"] if known else None


def find_oldest_driver(cuda: str) -> str | None:
    """From CUDA 11, any driver of a major version runs the compiled kernels of all its minor versions."""
    same_major = [row for row in read_table("drivers") if split_version(row["cuda"])[0] == split_version(cuda)[0]]
    older = [row for row in same_major if split_version(row["cuda"]) <= split_version(truncate_to_minor(cuda))]
    return older[-1]["oldest_driver"] if older else None


def explain_unsupported_gpu(torch: str, cuda: str, card: str, capability: str) -> str | None:
    """Why the public wheel cannot run on this card, with the nearest that can."""
    builds = [row for row in read_table("torch_architectures") if row["verified"] == "yes"]
    build = next((row for row in builds if (row["minor"], row["cuda"]) == (truncate_to_minor(torch), cuda)), None)
    if build is None or build["ptx"] == "unclear" or capability in _JETSONS or _runs_on(build, capability):
        return None
    sms = build["sm"].split()
    fitting = [row for row in builds if _runs_on(row, capability)]
    # Nearest in the order of releases.
    nearest = min(fitting, key=lambda row: abs(builds.index(row) - builds.index(build)), default=None)
    fix = f"use another card, or torch {nearest['minor']} for CUDA {nearest['cuda']}" if nearest else "use another card"
    return (
        f"the torch {torch} wheel for CUDA {cuda} has no code for the {card} "
        f"(compute capability {capability}; it has sm_{sms[0]} to sm_{sms[-1]}); {fix}"
    )


def _runs_on(build: dict[str, str], capability: str) -> bool:
    """Compiled code runs on later minor versions of its own major; PTX on anything later."""
    major, minor = split_version(capability)
    compiled = any(int(sm) // 10 == major and int(sm) % 10 <= minor for sm in build["sm"].split())
    return compiled or (build["ptx"].isdigit() and int(build["ptx"]) <= 10 * major + minor)
