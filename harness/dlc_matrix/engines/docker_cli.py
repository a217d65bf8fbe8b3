"""Uses the `docker` command: to build, because the SDK supports neither BuildKit nor secrets, and in printed hints."""

import os
import re
import shutil
import subprocess
from functools import cache

from dlc_matrix.engines import nvidia
from dlc_matrix.engines.base import Log
from dlc_matrix.engines.command_line import format_build_options, format_cdi_options, run_build
from dlc_matrix.engines.errors import EngineError
from dlc_matrix.engines.model import BuildOutcome, BuildRequest, ContainerRequest, EngineInfo
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.text import format_csv

# BuildKit puts the step number and the elapsed seconds before each line that a command prints.
_COMMAND_OUTPUT = re.compile(r"^#\d+ \d+\.\d+ (.*\S)", re.M)
_ENGINE_LOST = re.compile("Cannot connect to the Docker daemon|error during connect|code = Unavailable")


@cache
def find_buildkit_client() -> str:
    """Return the first `docker` on PATH that can use BuildKit. From version 23, that requires the buildx plugin."""
    clients = [found for directory in os.get_exec_path() if (found := shutil.which("docker", path=directory))]
    for client in dict.fromkeys(clients):
        usage = subprocess.run([client, "build", "--help"], env=_build_environment(), capture_output=True, check=False)
        if b"--secret" in usage.stdout:
            return client
    cause = f"{clients[0]} cannot use BuildKit" if clients else "there is no docker command on PATH"
    raise EngineError(
        ReasonCode.NO_BUILDER,
        f"{cause}; install Docker's client and its buildx plugin (docker-buildx-plugin or docker-buildx)",
    )


def build(info: EngineInfo, request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
    command = [find_buildkit_client(), "build", "--progress", "plain"]
    if info.compresses_layers:
        # At the default level, compressing torch takes several times as long as installing it.
        command += ["--output", "type=image,compression=gzip,compression-level=1"]
    command += format_build_options(request)
    succeeded, output = run_build(command, _build_environment(), cancellation, log)
    if succeeded:
        return BuildOutcome(succeeded=True, output=output)
    return BuildOutcome(
        succeeded=False,
        output=output,
        command_output=tuple(_COMMAND_OUTPUT.findall(output)),
        engine_lost=bool(_ENGINE_LOST.search(output)),
    )


def _build_environment() -> dict[str, str]:
    # A builder other than the engine's own would not see the parent images.
    inherited = {name: value for name, value in os.environ.items() if name != "BUILDX_BUILDER"}
    # On the containerd image store, an attestation would give the same content a new id at every build.
    return {**inherited, "DOCKER_BUILDKIT": "1", "BUILDX_NO_DEFAULT_ATTESTATIONS": "1"}


def format_gpu_options(info: EngineInfo, request: ContainerRequest) -> list[str]:
    if not request.gpus:
        return []
    if devices := format_cdi_options(info, request):
        return devices
    gpus = "all" if request.gpus == "all" else format_csv([f"device={','.join(request.gpus)}"])
    runtime = nvidia.choose_runtime(info, request)
    return [*(["--runtime", runtime] if runtime else []), "--gpus", gpus]
