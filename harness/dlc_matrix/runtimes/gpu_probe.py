"""nvidia-smi on the engine's machine, for an engine that is elsewhere or a harness that is in a container."""

import os
import shutil
import subprocess
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path

from docker.errors import APIError
from docker.types import DeviceRequest, LogConfig

from dlc_matrix.errors import HostError
from dlc_matrix.host.engine import LABEL, Engine, engine_faults
from dlc_matrix.images.bases import pull
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.runtimes.neighbours import labels_for
from dlc_matrix.scheduling.gpus import NvidiaSmi
from dlc_matrix.util.concurrency import Cancellation

# Any image with glibc will do: NVIDIA's toolkit brings the program.
_SMALL_IMAGE = "debian:12-slim"


def remote_nvidia_smi(engine: Callable[[], Engine], cancellation: Cancellation) -> NvidiaSmi | None:
    """None where this machine's own will do, or there is no engine."""
    try:
        return partial(nvidia_smi, engine(), cancellation) if is_needed(engine()) else None
    except HostError:
        return None


def is_needed(engine: Engine) -> bool:
    if not engine.is_local:
        return True
    contained = Path("/.dockerenv").exists() or "KUBERNETES_SERVICE_HOST" in os.environ
    return contained and not shutil.which("nvidia-smi")


def nvidia_smi(engine: Engine, cancellation: Cancellation, words: list[str]) -> "subprocess.CompletedProcess[str]":
    """Raises FileNotFoundError where the engine has no NVIDIA toolkit, as a machine without the program does."""
    api, name = engine.api, f"{LABEL}-gpus-{uuid.uuid4().hex[:8]}"
    with engine_faults(), engine.removing(name):
        every_card = [DeviceRequest(count=-1, capabilities=[["gpu"]])]
        api.create_container(
            _any_image(engine, cancellation),
            entrypoint=words,
            name=name,
            environment={"NVIDIA_DRIVER_CAPABILITIES": "utility", "NVIDIA_DISABLE_REQUIRE": "1"},
            labels=labels_for("gpus", (), 60),
            host_config=api.create_host_config(device_requests=every_card, log_config=LogConfig(type="json-file")),
        )
        try:
            api.start(name)
        except APIError as error:
            if "could not select device driver" in str(error.explanation):
                raise FileNotFoundError(words[0]) from None
            message = f"the engine could not show its GPUs; check its driver and toolkit\n{error.explanation}"
            raise HostError("gpu-unusable", message) from None
        code = api.wait(name, timeout=60)["StatusCode"]
        return subprocess.CompletedProcess(words, code, api.logs(name).decode(errors="replace"), "")


def _any_image(engine: Engine, cancellation: Cancellation) -> str:
    if own := engine.api.images(REPOSITORY, quiet=True):
        return str(own[0])
    if not engine.image_id(_SMALL_IMAGE):
        try:
            pull(engine, _SMALL_IMAGE, cancellation, lambda line: None)
        except HostError:
            if engine.knows_nvidia:
                raise
            raise FileNotFoundError("nvidia-smi") from None  # nothing to probe with, and no sign of a card
    return _SMALL_IMAGE
