"""Checks that there is enough disk space for a build."""

import math
import shutil
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode

# These are less than each kind of layer takes for recent releases, so that no build that would fit is refused.
_MINIMUM_GB = {"nvidia": 2.5, "framework": 1.0}
_DEFAULT_MINIMUM_GB = 0.2


def require_disk_space(directory: Path, layer_kinds: list[str], factor: float = 1) -> None:
    """Raise HostError unless layers of these kinds, each taking `factor` times its size, can fit in the directory."""
    needed = sum(_MINIMUM_GB.get(kind, _DEFAULT_MINIMUM_GB) for kind in layer_kinds) * factor
    free = _measure_free_gb(directory)
    if free < needed:
        raise HostError(
            ReasonCode.NO_DISK,
            f"the build needs at least {needed:.1f} GB, but {directory} has {free:.1f} GB free; "
            "free some space, for example with `dlc-matrix clean`",
        )


def _measure_free_gb(directory: Path) -> float:
    try:
        return shutil.disk_usage(directory).free / 1e9
    except OSError:  # The engine's directory may be in a virtual machine, or outside our container.
        return math.inf
