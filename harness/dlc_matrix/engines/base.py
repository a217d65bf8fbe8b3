"""The interface that every container engine implements."""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from dlc_matrix.engines.errors import EngineError
from dlc_matrix.engines.model import (
    BuildOutcome,
    BuildRequest,
    ContainerExit,
    ContainerRequest,
    ContainerSummary,
    EngineInfo,
    ImageDetails,
    ImageSummary,
)
from dlc_matrix.util.concurrency import Cancellation

Log = Callable[[str], None]
# A piece of a container's stdout and a piece of its stderr. Either can be None.
OutputChunk = tuple[bytes | None, bytes | None]


class ContainerEngine(Protocol):
    """Builds images and runs containers. An engine is safe to share between threads.

    Failures are raised as the classes in `dlc_matrix.engines.errors`, never as those of an engine's client library.
    """

    @property
    def info(self) -> EngineInfo: ...

    # Building

    def check_builder(self) -> str:
        """Describe the image builder, or raise HostError if none is installed."""

    def build(self, request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
        """Build an image. A failed build is returned, not raised."""

    def import_image(self, archive: Path, tag: str, instructions: Sequence[str]) -> None:
        """Create an image from a tar archive of a file system. `instructions` are Dockerfile lines such as ENV."""

    def find_build_cache(self, step: re.Pattern[str]) -> list[str]:
        """Return the ids of the unused cache entries for the matching Dockerfile steps, and of their parents."""

    def remove_build_cache(self, ids: Sequence[str]) -> None: ...

    # Local images

    def inspect_image(self, reference: str) -> ImageDetails | None:
        """Return None if the engine does not have the image."""

    def list_images(self, repository: str) -> list[ImageSummary]: ...

    def list_untagged_images(self, label: str) -> list[ImageSummary]: ...

    def tag_image(self, reference: str, tag: str) -> None: ...

    def save_image(self, reference: str) -> Iterator[bytes]:
        """Stream the image as the tar archive that `docker save` writes."""

    def remove_image(self, reference: str, *, force: bool = False, keep_parents: bool = False) -> None: ...

    # Registries. These methods raise RegistryError if the registry, and not the engine, is the cause of a failure.

    def pull(self, reference: str, cancellation: Cancellation, log: Log) -> None: ...

    def push(self, tag: str, cancellation: Cancellation, log: Log) -> None: ...

    def check_remote_image(self, reference: str) -> None:
        """Raise RegistryError unless the image is in its registry. Nothing is downloaded."""

    # Containers

    def create(self, name: str, request: ContainerRequest) -> None:
        """Create a container. Raise EngineError if the engine ignores the GPUs or the memory limit."""

    def copy_in(self, name: str, directory: str, archive: bytes | BinaryIO) -> None:
        """Unpack a tar archive into a directory of the container."""

    def attach(self, name: str) -> contextlib.AbstractContextManager[Iterator[OutputChunk]]:
        """Stream the container's output until it exits. Attach before `start` to miss none of it.

        This may raise the errors of `start`.
        """

    def start(self, name: str) -> None:
        """Raise ContainerStartError, or a subclass, if the container cannot start."""

    def wait(self, name: str, timeout: int | None = None) -> ContainerExit: ...

    def kill(self, name: str) -> None:
        """Kill the container if possible. This never raises, because the container may have exited already."""

    def read_logs(self, name: str, *, stderr: bool = True, tail: int | None = None) -> str: ...

    def copy_out(self, name: str, path: str) -> Iterator[bytes] | None:
        """Stream a tar archive of a file or directory, or return None if the path does not exist."""

    def commit(self, name: str) -> str:
        """Save the container's file system as an untagged image with the container's labels, and return its id."""

    def list_containers(self, label: str | None = None) -> list[ContainerSummary]:
        """List the containers in any state, or only those that have `label`."""

    def remove_container(self, name: str) -> None:
        """Remove the container and its anonymous volumes, even if it is running."""

    def format_run_command(
        self, request: ContainerRequest, *, forwarded: Sequence[str] = (), stdin: bool = False, tty: bool = False
    ) -> list[str]:
        """Return a command line that runs and then removes the container.

        `forwarded` names the variables whose values come from the shell that runs the command.
        """

    # Volumes

    def list_volumes(self) -> list[str]: ...

    def remove_volume(self, name: str) -> None: ...


def find_image_id(engine: ContainerEngine, reference: str) -> str | None:
    """Return None if the engine does not have the image."""
    image = engine.inspect_image(reference)
    return image.id if image else None


@contextlib.contextmanager
def temporary_container(engine: ContainerEngine, name: str, request: ContainerRequest) -> Iterator[None]:
    """Create a container, and remove it however the block ends."""
    try:
        # This is inside the `try` because a request that timed out may still have created the container.
        engine.create(name, request)
        yield
    finally:
        with contextlib.suppress(EngineError, OSError):
            engine.remove_container(name)
