"""nvidia-smi on the engine's machine, for an engine that is elsewhere or a harness that is in a container."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine, find_image_id, temporary_container
from dlc_matrix.engines.errors import ContainerStartError, NoGpuSupportError
from dlc_matrix.engines.model import LABEL, ContainerRequest
from dlc_matrix.errors import HostError
from dlc_matrix.images.bases import pull_image
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.runtimes.container_labels import make_labels
from dlc_matrix.scheduling.gpus import NvidiaSmi
from dlc_matrix.util.concurrency import Cancellation

# Any image with glibc will do: NVIDIA's toolkit brings the program.
_SMALL_IMAGE = "debian:12-slim"


def find_remote_nvidia_smi(engine: Callable[[], ContainerEngine], cancellation: Cancellation) -> NvidiaSmi | None:
    """None where this machine's own will do, or there is no engine."""
    try:
        return partial(run_nvidia_smi, engine(), cancellation) if is_needed(engine()) else None
    except HostError:
        return None


def is_needed(engine: ContainerEngine) -> bool:
    if not engine.info.is_local:
        return True
    contained = Path("/.dockerenv").exists() or "KUBERNETES_SERVICE_HOST" in os.environ
    return contained and not shutil.which("nvidia-smi")


def run_nvidia_smi(
    engine: ContainerEngine, cancellation: Cancellation, words: list[str]
) -> "subprocess.CompletedProcess[str]":
    """Raises FileNotFoundError where the engine has no NVIDIA toolkit, as a machine without the program does."""
    name = f"{LABEL}-gpus-{uuid.uuid4().hex[:8]}"
    request = ContainerRequest(
        image=_choose_probe_image(engine, cancellation),
        entrypoint=words[0],
        arguments=tuple(words[1:]),
        environment={"NVIDIA_DRIVER_CAPABILITIES": "utility", "NVIDIA_DISABLE_REQUIRE": "1"},
        labels=make_labels("gpus", (), 60),
        gpus="all",
        keep_logs=True,
    )
    with temporary_container(engine, name, request):
        try:
            engine.start(name)
        except NoGpuSupportError:
            raise FileNotFoundError(words[0]) from None
        except ContainerStartError as error:
            message = f"the engine could not show its GPUs; check its driver and toolkit\n{error.detail}"
            raise HostError("gpu-unusable", message) from None
        code = engine.wait(name, timeout=60).code
        return subprocess.CompletedProcess(words, code, engine.read_logs(name), "")


def _choose_probe_image(engine: ContainerEngine, cancellation: Cancellation) -> str:
    if own := engine.list_images(REPOSITORY):
        return own[0].id
    if not find_image_id(engine, _SMALL_IMAGE):
        try:
            pull_image(engine, _SMALL_IMAGE, cancellation, lambda line: None)
        except HostError:
            if engine.info.lists_nvidia_support:
                raise
            raise FileNotFoundError("nvidia-smi") from None  # nothing to probe with, and no sign of a card
    return _SMALL_IMAGE
