"""Room for a build."""

import contextlib
import shutil
from pathlib import Path

from dlc_matrix.errors import HostProblem

# Below what each kind of layer takes in a recent release, so that no build that would fit is refused.
_LEAST_GB = {"nvidia": 2.5, "framework": 1.0}
_ANY_LAYER_GB = 0.2


def require_room(folder: Path, kinds: list[str]) -> None:
    """For the layers that are still to be built. A remote engine's disk cannot be seen, and is not judged."""
    with contextlib.suppress(OSError):
        free, needed = shutil.disk_usage(folder).free / 1e9, sum(_LEAST_GB.get(kind, _ANY_LAYER_GB) for kind in kinds)
        if free < needed:
            raise HostProblem(
                "no-disk",
                f"the build needs at least {needed:.1f} GB, and {folder} has {free:.1f}; "
                "free some space, as with `dlc-matrix clean`",
            )
