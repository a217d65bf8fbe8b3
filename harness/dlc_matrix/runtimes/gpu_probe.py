"""Runs nvidia-smi in a container, for when the engine is remote or dlc-matrix itself is in a container."""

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
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.container_labels import make_labels
from dlc_matrix.scheduling.gpus import NvidiaSmi
from dlc_matrix.util.concurrency import Cancellation

# Any image with glibc works, because the NVIDIA Container Toolkit mounts nvidia-smi into it.
_SMALL_IMAGE = "debian:12-slim"


def find_remote_nvidia_smi(engine: Callable[[], ContainerEngine], cancellation: Cancellation) -> NvidiaSmi | None:
    """Return a function that runs nvidia-smi on the engine, or None if the local program should be used."""
    try:
        return partial(run_nvidia_smi, engine(), cancellation) if _is_probe_needed(engine()) else None
    except HostError:
        return None


def _is_probe_needed(engine: ContainerEngine) -> bool:
    if not engine.info.is_local:
        return True
    in_container = Path("/.dockerenv").exists() or "KUBERNETES_SERVICE_HOST" in os.environ
    return in_container and not shutil.which("nvidia-smi")


def run_nvidia_smi(
    engine: ContainerEngine, cancellation: Cancellation, argv: list[str]
) -> "subprocess.CompletedProcess[str]":
    """Raise FileNotFoundError if the engine has no GPU support, as running a missing local program would."""
    name = f"{LABEL}-gpus-{uuid.uuid4().hex[:8]}"
    request = ContainerRequest(
        image=_choose_probe_image(engine, cancellation),
        entrypoint=argv[0],
        arguments=tuple(argv[1:]),
        environment={"NVIDIA_DRIVER_CAPABILITIES": "utility", "NVIDIA_DISABLE_REQUIRE": "1"},
        labels=make_labels("gpus", (), 60),
        gpus="all",
        keep_logs=True,
    )
    with temporary_container(engine, name, request):
        try:
            engine.start(name)
        except NoGpuSupportError:
            raise FileNotFoundError(argv[0]) from None
        except ContainerStartError as error:
            message = (
                f"the engine could not list its GPUs; check the driver and the NVIDIA Container Toolkit\n{error.detail}"
            )
            raise HostError(ReasonCode.GPU_UNUSABLE, message) from None
        code = engine.wait(name, timeout=60).code
        return subprocess.CompletedProcess(argv, code, engine.read_logs(name), "")


def _choose_probe_image(engine: ContainerEngine, cancellation: Cancellation) -> str:
    if own_images := engine.list_images(REPOSITORY):
        return own_images[0].id
    if not find_image_id(engine, _SMALL_IMAGE):
        try:
            pull_image(engine, _SMALL_IMAGE, cancellation, lambda line: None)
        except HostError:
            if engine.info.lists_nvidia_support:
                raise
            # There is no image to probe with, but also no sign of a GPU.
            raise FileNotFoundError("nvidia-smi") from None
    return _SMALL_IMAGE
