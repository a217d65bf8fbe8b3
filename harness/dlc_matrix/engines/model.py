"""The requests that a container engine takes and the values that it returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

# The prefix of every label and container name. Releases that share an engine recognise each other's by it.
LABEL = "dlc-matrix"


@dataclass(frozen=True)
class EngineInfo:
    name: str  # as shown to users, such as "Docker"
    command: str  # the engine's command-line program, for use in hints
    version: str
    architecture: str
    image_store: str  # as shown to users, such as "overlay2"
    # Where the engine stores images. The directory may be on another machine.
    storage_directory: Path
    # Whether each layer is also stored compressed.
    compresses_layers: bool
    # Whether the engine is reached through a socket, which may be mounted into the container that we run in.
    is_local: bool
    is_rootless: bool
    is_snap: bool
    is_wsl: bool  # Docker Desktop for Windows runs on WSL2 too
    # Where a build's files must be for the engine's client to read them, or None if they can be anywhere.
    build_directory: Path | None
    has_nvidia_runtime: bool
    # The GPUs that the engine offers through the Container Device Interface, by UUID, by index or as "all".
    cdi_gpus: frozenset[str]
    # Whether `ImageDetails.digests` is filled even for an image that was never pulled or pushed.
    has_local_digests: bool

    @property
    def disk_factor(self) -> float:
        """The disk space that a layer takes, as a multiple of the size of its files."""
        return 1.4 if self.compresses_layers else 1

    @property
    def lists_nvidia_support(self) -> bool:
        """Requests for GPUs can still work if this is false."""
        return self.has_nvidia_runtime or bool(self.cdi_gpus)


@dataclass(frozen=True)
class ImageDetails:
    id: str  # differs between engines and image stores, and on some between two builds of the same content
    content_id: str  # a hash of the layers and the settings, which is the same everywhere
    architecture: str
    digests: tuple[str, ...]  # as "repository@sha256:…"
    environment: Mapping[str, str]
    labels: Mapping[str, str]


@dataclass(frozen=True)
class ImageSummary:
    id: str
    tags: tuple[str, ...]
    labels: Mapping[str, str]
    created: int  # in seconds since the epoch


@dataclass(frozen=True)
class BuildRequest:
    """A Dockerfile build. Its steps use the host's network, where a mirror or proxy may listen on loopback."""

    dockerfile: Path
    context: Path
    tag: str
    arguments: Mapping[str, str]
    labels: Mapping[str, str]
    secrets: Mapping[str, Path]  # by id, for `RUN --mount=type=secret`


@dataclass(frozen=True)
class BuildOutcome:
    succeeded: bool
    output: str
    # Only what the Dockerfile's commands printed, without the builder's own progress lines.
    command_output: tuple[str, ...] = ()
    engine_lost: bool = False


@dataclass(frozen=True)
class Mount:
    kind: Literal["bind", "volume"]
    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class ContainerRequest:
    image: str
    entrypoint: str
    arguments: tuple[str, ...] = ()
    user: str | None = None
    working_directory: str | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    labels: Mapping[str, str] = field(default_factory=dict)
    gpus: tuple[str, ...] | Literal["all"] = ()  # by UUID
    mounts: tuple[Mount, ...] = ()
    shm_size: int | None = None  # in bytes
    memory: int | None = None  # in bytes, including swap
    init: bool = False  # whether to run an init process that forwards signals and reaps children
    network: bool = True
    keep_logs: bool = False  # whether `ContainerEngine.read_logs` can be used


@dataclass(frozen=True)
class ContainerExit:
    code: int
    out_of_memory: bool


@dataclass(frozen=True)
class ContainerSummary:
    name: str
    image_id: str
    labels: Mapping[str, str]
    volumes: frozenset[str]
    has_exited: bool
