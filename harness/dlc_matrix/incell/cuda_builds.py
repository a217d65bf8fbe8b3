"""Makes a build that holds no GPU compile its CUDA code anyway.

Many projects compile CUDA code only if torch sees a GPU or FORCE_CUDA is set. torch's build helpers also need a GPU,
unless TORCH_CUDA_ARCH_LIST names the architectures.
"""

import os
import shutil
from typing import Mapping, Optional

ARCHITECTURES, FORCE_CUDA = "TORCH_CUDA_ARCH_LIST", "FORCE_CUDA"
# The test of `has_nvcc`, for a shell.
HAS_NVCC = 'command -v nvcc >/dev/null || [ -x "${CUDA_HOME:-${CUDA_PATH:-/usr/local/cuda}}/bin/nvcc" ]'


def has_nvcc(environment: Mapping[str, str]) -> bool:
    """Look where torch's build helpers do."""
    home = environment.get("CUDA_HOME") or environment.get("CUDA_PATH") or "/usr/local/cuda"
    directories = [environment.get("PATH", os.defpath), os.path.join(home, "bin")]
    return shutil.which("nvcc", path=os.pathsep.join(directories)) is not None


def find_cuda_source(root: str) -> Optional[str]:
    """Return the path of one CUDA source file under `root`, relative to it."""
    for directory, subdirectories, files in os.walk(root):
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for name in sorted(files):
            if name.endswith(".cu"):
                return os.path.relpath(os.path.join(directory, name), root)
    return None
