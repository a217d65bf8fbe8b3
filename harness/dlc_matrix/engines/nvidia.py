"""Finds out whether an engine can give NVIDIA's GPUs to containers, and says how to set that up.

An engine does it through the Container Device Interface (CDI), or through NVIDIA's runtime hook, which serves `--gpus`.
"""

import contextlib
import dataclasses
import shutil
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path

from dlc_matrix.engines.errors import EngineError
from dlc_matrix.engines.model import ContainerRequest, EngineInfo
from dlc_matrix.reasons import ReasonCode

CDI_DIRECTORIES = (Path("/etc/cdi"), Path("/var/run/cdi"))
TOOLKIT_CONFIG = Path("/etc/nvidia-container-runtime/config.toml")
_KIND = "nvidia.com/gpu"
_HOOK = "nvidia-container-runtime-hook"
_GENERATE = "run `sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml`"
_NO_CGROUPS = "`sudo nvidia-ctk config --set nvidia-container-cli.no-cgroups --in-place`"


def select_gpus(devices: Iterable[str]) -> frozenset[str]:
    """Return the short names, such as a UUID or "all", of the GPUs among qualified CDI device names."""
    return frozenset(name for kind, _, name in (device.partition("=") for device in devices) if kind == _KIND)


def read_cdi_gpus(directories: Iterable[Path]) -> frozenset[str]:
    """Return the GPUs in the CDI specifications of this machine. Like the engines, this skips invalid files."""
    import yaml

    devices: list[str] = []
    for path in (path for directory in directories for path in directory.glob("*")):
        if path.suffix in (".yaml", ".json"):
            with contextlib.suppress(OSError, yaml.YAMLError, LookupError, TypeError):
                specification = yaml.safe_load(path.read_bytes())
                devices += [f"{specification['kind']}={device['name']}" for device in specification["devices"]]
    return select_gpus(devices)


def adapt_to_wsl(info: EngineInfo, request: ContainerRequest) -> ContainerRequest:
    """WSL2 has one device for all GPUs, so a container gets all of them and only CUDA can hide the others."""
    if not (info.is_wsl and request.gpus) or request.gpus == "all":
        return request
    variables = {"NVIDIA_VISIBLE_DEVICES": "all", "CUDA_VISIBLE_DEVICES": ",".join(request.gpus)}
    return dataclasses.replace(request, gpus="all", environment={**request.environment, **variables})


def choose_cdi_devices(info: EngineInfo, request: ContainerRequest) -> list[str]:
    """Return the CDI devices to ask for, or none if the request must go through `--gpus` or needs no GPU."""
    names = ("all",) if request.gpus == "all" else request.gpus
    if info.command == "podman" or info.cdi_gpus.issuperset(names):
        return [f"{_KIND}={name}" for name in names]
    return []


def choose_runtime(info: EngineInfo, request: ContainerRequest) -> str | None:
    """Return the runtime that `--gpus` needs. Only the snap needs one other than the default."""
    uses_hook = request.gpus and not choose_cdi_devices(info, request)
    return "nvidia" if uses_hook and info.is_snap and info.has_nvidia_runtime else None


def describe_fix(info: EngineInfo) -> str:
    """Return the steps that let this engine use GPUs."""
    if info.is_snap:
        return (
            "install NVIDIA's driver, run `sudo snap set docker nvidia-support.cdi.device-name-strategy=uuid` "
            "and `sudo snap restart docker`"
        )
    if info.cdi_gpus:
        return f"{_GENERATE}, which is needed again after each change of the driver or the GPUs"
    if info.command == "podman":
        return f"install the NVIDIA Container Toolkit, and {_GENERATE}"
    configure = "nvidia-ctk runtime configure --runtime=docker"
    if info.is_rootless:
        return (
            f"install the NVIDIA Container Toolkit, run `{configure} --config=$HOME/.config/docker/daemon.json`, "
            f"{_NO_CGROUPS} and `systemctl --user restart docker`"
        )
    return f"install the NVIDIA Container Toolkit, run `sudo {configure}`, and restart Docker"


def check_gpu_support(info: EngineInfo, uuids: Sequence[str]) -> str:
    """Describe how the engine provides these GPUs, or raise EngineError if there is no sign that it can."""
    unlisted = [uuid for uuid in (["all"] if info.is_wsl else uuids) if uuid not in info.cdi_gpus]
    if info.cdi_gpus and not unlisted:
        return "GPUs are requested as CDI devices"
    if info.is_snap:
        # The snap's runtime also looks GPUs up in the CDI specification, which by default has no UUIDs.
        if info.has_nvidia_runtime and not info.cdi_gpus:
            return "GPUs are requested from the snap's nvidia runtime, whose CDI devices must be named by UUID"
    elif info.command == "docker" and (info.has_nvidia_runtime or (info.is_local and shutil.which(_HOOK))):
        if info.is_rootless and info.is_local and _hook_uses_cgroups():
            message = f"NVIDIA's hook cannot change cgroups under rootless Docker; run {_NO_CGROUPS}"
            raise EngineError(ReasonCode.GPU_UNUSABLE, message)
        return "GPUs are requested through NVIDIA's runtime hook"
    if info.cdi_gpus:
        cause = f"the CDI specification has no device named {unlisted[0]}"
    else:
        cause = f"there is no sign that {info.name} can use the NVIDIA Container Toolkit"
    raise EngineError(ReasonCode.GPU_UNUSABLE, f"{cause}; {describe_fix(info)}")


def _hook_uses_cgroups() -> bool:
    """Return False if the toolkit's settings cannot be read, because then nothing is known."""
    try:
        settings = tomllib.loads(TOOLKIT_CONFIG.read_text(encoding="utf-8"))
    except (OSError, ValueError):
        return False
    return not settings.get("nvidia-container-cli", {}).get("no-cgroups")
