"""Sets the variables through which the cell's processes find the NVIDIA driver and their GPUs."""

import os
import subprocess
import sys
from typing import Dict, Mapping

from .plugins import PACKAGE, source_path
from .protocol import JobSpec

VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
# GKE mounts the driver in /usr/local/nvidia and WSL2 in /usr/lib/wsl. Neither adds it to every search path.
DRIVER_DIRECTORIES = {
    "PATH": ("/usr/local/nvidia/bin", "/usr/lib/wsl/lib"),
    "LD_LIBRARY_PATH": ("/usr/local/nvidia/lib64",),
}
_DRIVER_SECONDS = 60


def add_driver_paths(environment: Mapping[str, str]) -> Dict[str, str]:
    """Return a copy of the environment with the driver's directories at the end of its search paths."""
    extended = dict(environment)
    for name, directories in DRIVER_DIRECTORIES.items():
        current = environment.get(name, os.defpath if name == "PATH" else "")
        missing = [path for path in directories if os.path.isdir(path) and path not in current.split(os.pathsep)]
        if missing:
            extended[name] = os.pathsep.join(filter(None, [current, *missing]))
    return extended


def set_up_gpus(job: JobSpec) -> None:
    if job.gpus:
        os.environ.update(add_driver_paths(os.environ))
        if job.gpu_indexes and os.environ.get(VISIBLE_DEVICES) == ",".join(job.gpus):
            _replace_uuids_with_indexes(job)


def _replace_uuids_with_indexes(job: JobSpec) -> None:
    """Launchers such as DeepSpeed's read CUDA_VISIBLE_DEVICES as integers.

    CUDA does not always number the GPUs as nvidia-smi does, for example after one is lost. A wrong index would take
    another cell's GPU, so the indexes are used only if the driver confirms that they select the same GPUs.
    """
    variables = {VISIBLE_DEVICES: ",".join(job.gpu_indexes), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}
    try:
        selected = subprocess.run(
            [sys.executable, "-S", "-m", PACKAGE + ".gpu_check", "--list"],
            cwd="/",
            env=dict(os.environ, PYTHONPATH=source_path(), **variables),
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            timeout=_DRIVER_SECONDS,
        ).stdout
    except subprocess.TimeoutExpired:
        selected = b""
    if selected.decode(errors="replace").split() == list(job.gpus):
        os.environ.update(variables)
    else:
        print("dlc-matrix: CUDA_VISIBLE_DEVICES has UUIDs, as the driver did not confirm the GPUs' indexes", flush=True)


def get_device_name(job: JobSpec, position: int) -> str:
    """Return the value of CUDA_VISIBLE_DEVICES that selects only the GPU at this position in the cell."""
    visible = os.environ.get(VISIBLE_DEVICES, "").split(",")
    # Without the variable, the cell is in a container that has only its own GPUs.
    return visible[position].strip() if len(visible) == len(job.gpus) and all(visible) else str(position)
