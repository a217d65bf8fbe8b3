"""Works out how a Docker engine is set up, from the output of `docker info`."""

import contextlib
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dlc_matrix.engines import nvidia
from dlc_matrix.engines.model import EngineInfo
from dlc_matrix.host.architecture import normalize_architecture

CONTAINERD_CONFIG = Path("/etc/containerd/config.toml")
_CONTAINERD_ROOT = Path("/var/lib/containerd")
_CONTAINERD_SOCKETS = ("/run/containerd/containerd.sock", "/var/run/containerd/containerd.sock")


def describe_docker(system: Mapping[str, Any], *, is_local: bool) -> EngineInfo:
    uses_containerd = "io.containerd" in str(system.get("DriverStatus"))
    is_rootless = "name=rootless" in (system.get("SecurityOptions") or ())
    # The snap reports its own base system, which identifies it even if its data root was moved.
    is_snap = system["DockerRootDir"].startswith("/var/snap/") or "Ubuntu Core" in system.get("OperatingSystem", "")
    storage = Path(system["DockerRootDir"])
    if uses_containerd and is_local and not (is_rootless or is_snap):
        storage = _find_containerd_root(system) or storage
    return EngineInfo(
        name="Docker",
        command="docker",
        version=system["ServerVersion"],
        architecture=normalize_architecture(system["Architecture"]),
        image_store="the containerd image store" if uses_containerd else system.get("Driver", ""),
        storage_directory=storage,
        compresses_layers=uses_containerd,
        is_local=is_local,
        is_rootless=is_rootless,
        is_snap=is_snap,
        is_wsl="microsoft" in system.get("KernelVersion", "").lower(),
        # The snap has a private /tmp, and cannot read hidden directories such as ~/.cache.
        build_directory=Path.home() / "snap/docker/common" if is_snap and is_local else None,
        has_nvidia_runtime="nvidia" in (system.get("Runtimes") or {}),
        cdi_gpus=_list_cdi_gpus(system, is_local=is_local and not is_snap),
        has_local_digests=uses_containerd,
    )


def _find_containerd_root(system: Mapping[str, Any]) -> Path | None:
    """Return None if Docker runs a containerd of its own, which stores images under Docker's data root."""
    # Before version 27, the engine does not say which containerd it uses. It prefers the system's if that is running.
    if address := (system.get("Containerd") or {}).get("Address"):
        if address not in _CONTAINERD_SOCKETS:
            return None
    elif not Path(_CONTAINERD_SOCKETS[0]).parent.exists():
        return None
    with contextlib.suppress(OSError, ValueError):
        return Path(tomllib.loads(CONTAINERD_CONFIG.read_text(encoding="utf-8")).get("root") or _CONTAINERD_ROOT)
    return _CONTAINERD_ROOT


def _list_cdi_gpus(system: Mapping[str, Any], *, is_local: bool) -> frozenset[str]:
    if "DiscoveredDevices" in system:
        return nvidia.select_gpus(device["ID"] for device in system["DiscoveredDevices"] or ())
    # From version 25 to 28.1, the engine names only the directories, and only if CDI is turned on.
    if is_local and _is_before(system["ServerVersion"], 28, 2):
        return nvidia.read_cdi_gpus(map(Path, system.get("CDISpecDirs") or ()))
    return frozenset()


def _is_before(version: str, *release: int) -> bool:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdigit()) < release
