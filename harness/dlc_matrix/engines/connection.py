"""Connects to a container engine by name."""

from collections.abc import Callable

from dlc_matrix.engines.base import ContainerEngine


def _connect_to_docker() -> ContainerEngine:
    # The Docker SDK is slow to import, and commands such as `plan` do not need it.
    from dlc_matrix.engines.docker import DockerEngine

    return DockerEngine.connect()


ENGINES: dict[str, Callable[[], ContainerEngine]] = {"docker": _connect_to_docker}


def connect_engine(name: str = "docker") -> ContainerEngine:
    """Raise EngineUnavailableError if the engine does not respond."""
    return ENGINES[name]()
