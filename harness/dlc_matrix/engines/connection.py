"""Chooses a container engine, and connects to it by name."""

import os
import pkgutil
import shutil
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine

# The functions are named and not imported, because the Docker SDK is slow to import and `plan` does not need it.
ENGINES = {
    "docker": "dlc_matrix.engines.sockets:connect_to_docker",
    "podman": "dlc_matrix.engines.sockets:connect_to_podman",
}
DOCKER_SOCKET = Path("/var/run/docker.sock")


def connect_engine(name: str | None = None) -> ContainerEngine:
    """Connect to the named engine, or the default one. Raise EngineUnavailableError if it does not respond."""
    engine: ContainerEngine = pkgutil.resolve_name(ENGINES[name or choose_default_engine()])()
    return engine


def choose_default_engine() -> str:
    """Return "podman" if only Podman is installed, and otherwise "docker"."""
    return (list_installed_engines() or ["docker"])[0]


def list_installed_engines() -> list[str]:
    """Return the engines of which this machine shows any sign. They need not be running."""
    signs = {
        "docker": os.environ.get("DOCKER_HOST") or _has_docker_command() or _has_docker_socket(),
        "podman": os.environ.get("CONTAINER_HOST") or shutil.which("podman"),
    }
    return [name for name, sign in signs.items() if sign]


def _has_docker_socket() -> bool:
    """The podman-docker package links this path to the socket of root's Podman, which other users cannot open."""
    return "podman" not in os.path.realpath(DOCKER_SOCKET) and DOCKER_SOCKET.exists()


def _has_docker_command() -> bool:
    """The podman-docker package installs a `docker` that is a short script, or a link, which only runs Podman."""
    found = shutil.which("docker")
    if not found:
        return False
    path = Path(found).resolve()
    is_script = path.stat().st_size < 4096 and os.access(path, os.R_OK)
    return not (path.name == "podman" or (is_script and b"podman" in path.read_bytes()))
