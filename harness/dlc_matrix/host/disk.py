"""Room for a build."""

import math
import shutil
from pathlib import Path

from dlc_matrix.errors import HostError

# Below what each kind of layer takes in a recent release, so that no build that would fit is refused.
_LEAST_GB = {"nvidia": 2.5, "framework": 1.0}
_ANY_LAYER_GB = 0.2


def has_disk_space(folder: Path, kinds: list[str]) -> bool:
    return _free_gb(folder) >= _needed_gb(kinds)


def require_disk_space(folder: Path, kinds: list[str]) -> None:
    """For the layers that are still to be built."""
    if not has_disk_space(folder, kinds):
        raise HostError(
            "no-disk",
            f"the build needs at least {_needed_gb(kinds):.1f} GB, and {folder} has {_free_gb(folder):.1f}; "
            "free some space, as with `dlc-matrix clean`",
        )


def _needed_gb(kinds: list[str]) -> float:
    return sum(_LEAST_GB.get(kind, _ANY_LAYER_GB) for kind in kinds)


def _free_gb(folder: Path) -> float:
    try:
        return shutil.disk_usage(folder).free / 1e9
    except OSError:  # a remote engine's disk cannot be seen, and is not judged
        return math.inf
