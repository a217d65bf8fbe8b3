"""Connects to the API of Docker or Podman, and finds out which of the two answers."""

import os
from typing import Any

from docker.errors import DockerException

import docker
from dlc_matrix.engines.docker import DockerEngine
from dlc_matrix.engines.errors import EngineUnavailableError
from dlc_matrix.engines.podman import PodmanEngine
from dlc_matrix.engines.podman_cli import PodmanClient, start_service

_OPTIONS: dict[str, Any] = {"timeout": 300, "max_pool_size": 64}


def connect_to_docker() -> DockerEngine:
    """Connect to where the `docker` command would. That may be Podman's socket."""
    try:
        api = docker.from_env(**_OPTIONS).api
        system, components = api.info(), api.version().get("Components") or ()
    except (DockerException, OSError) as error:
        if "Permission denied" in str(error):
            fix = "add your user to the docker group"
        else:
            fix = "start Docker, set DOCKER_HOST, or use --runtime venv"
        raise EngineUnavailableError(f"cannot connect to the Docker engine; {fix}\n{error}") from None
    if system["OSType"] != "linux":
        raise EngineUnavailableError("the engine runs Windows containers; switch it to Linux containers")
    if any(component["Name"] == "Podman Engine" for component in components):
        path = getattr(api.get_adapter(api.base_url), "socket_path", None)
        return PodmanEngine(api, system, PodmanClient(f"unix://{path}" if path else os.environ.get("DOCKER_HOST")))
    return DockerEngine(api, system)


def connect_to_podman() -> PodmanEngine:
    """Connect to the service in CONTAINER_HOST, or else to one that is started for this process."""
    configured = os.environ.get("CONTAINER_HOST")
    if configured and not configured.startswith(("unix://", "tcp://")):
        raise EngineUnavailableError("CONTAINER_HOST must be a unix:// or tcp:// address; forward the socket with ssh")
    try:
        api = docker.APIClient(configured or start_service(), **_OPTIONS)
        return PodmanEngine(api, api.info(), PodmanClient(configured))
    except (DockerException, OSError) as error:
        fix = "start the service in CONTAINER_HOST, or unset that" if configured else "check that `podman info` works"
        raise EngineUnavailableError(f"cannot connect to the Podman engine; {fix}\n{error}") from None
