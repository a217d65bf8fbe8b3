"""Uses the `docker` command: to build, because the SDK supports neither BuildKit nor secrets, and in printed hints."""

import csv
import io
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from functools import cache

from dlc_matrix.engines.base import Log
from dlc_matrix.engines.errors import EngineError
from dlc_matrix.engines.model import BuildOutcome, BuildRequest, ContainerRequest
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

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


def build(request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
    command = [find_buildkit_client(), "build", "--progress", "plain", "--network", "host", "--tag", request.tag]
    for name, value in request.labels.items():
        command += ["--label", f"{name}={value}"]
    for name, value in request.arguments.items():
        command += ["--build-arg", f"{name}={value}"]
    command += ["--file", str(request.dockerfile)]
    for name, path in request.secrets.items():
        command += ["--secret", f"id={name},src={path}"]
    command.append(str(request.context))
    lines = []

    def record(line: str) -> None:
        lines.append(line)
        log(line)

    log(f"$ {shlex.join(command)}")
    result = run_process(command, cancellation, env=_build_environment(), on_line=record)
    output = "\n".join(lines)
    if result.code == 0:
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
    return {**inherited, "DOCKER_BUILDKIT": "1"}


def format_run_command(request: ContainerRequest, *, forwarded: Sequence[str], stdin: bool, tty: bool) -> list[str]:
    argv = ["docker", "run", "--rm", *_process_options(request)]
    if stdin:
        argv.append("-it" if tty else "-i")
    if request.gpus == "all":
        argv += ["--gpus", "all"]
    elif request.gpus:
        argv += ["--gpus", _format_csv([f"device={','.join(request.gpus)}"])]
    for name, value in request.labels.items():
        argv += ["--label", f"{name}={value}"]
    if request.memory:
        argv += ["--memory", _format_size(request.memory), "--memory-swap", _format_size(request.memory)]
    for mount in request.mounts:
        fields = [f"type={mount.kind}", f"src={mount.source}", f"dst={mount.target}"]
        if mount.read_only:
            fields.append("readonly")
        argv += ["--mount", _format_csv(fields)]
    for variable in [*(f"{name}={value}" for name, value in request.environment.items()), *forwarded]:
        argv += ["-e", variable]
    return [*argv, "--entrypoint", request.entrypoint, request.image, *request.arguments]


def _process_options(request: ContainerRequest) -> list[str]:
    options = []
    if request.init:
        options.append("--init")
    if request.user:
        options += ["--user", request.user]
    if request.working_directory:
        options += ["--workdir", request.working_directory]
    if not request.network:
        options += ["--network", "none"]
    if request.shm_size is not None:
        options += ["--shm-size", _format_size(request.shm_size)]
    return options


def _format_csv(fields: list[str]) -> str:
    """Docker parses the values of `--gpus` and `--mount` as one CSV record."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _format_size(size: int) -> str:
    for suffix, unit in (("g", 2**30), ("m", 2**20)):
        if size % unit == 0:
            return f"{size // unit}{suffix}"
    return str(size)
