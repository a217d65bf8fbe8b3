"""The command-line options that `docker` and `podman` have in common."""

import shlex
import signal
from collections.abc import Mapping, Sequence

from dlc_matrix.engines import nvidia
from dlc_matrix.engines.base import Log
from dlc_matrix.engines.model import BuildRequest, ContainerRequest, EngineInfo
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import format_csv


def format_build_options(request: BuildRequest) -> list[str]:
    options = ["--network", "host", "--tag", request.tag]
    for name, value in request.labels.items():
        options += ["--label", f"{name}={value}"]
    for name, value in request.arguments.items():
        options += ["--build-arg", f"{name}={value}"]
    options += ["--file", str(request.dockerfile)]
    for name, path in request.secrets.items():
        options += ["--secret", f"id={name},src={path}"]
    return [*options, str(request.context)]


def run_build(
    command: Sequence[str],
    environment: Mapping[str, str],
    cancellation: Cancellation,
    log: Log,
    stop_signal: signal.Signals = signal.SIGTERM,
) -> tuple[bool, str]:
    """Return whether the command succeeded, and all of its output."""
    lines = []

    def record(line: str) -> None:
        lines.append(line)
        log(line)

    log(f"$ {shlex.join(command)}")
    result = run_process(command, cancellation, env=environment, on_line=record, stop_signal=stop_signal)
    return result.code == 0, "\n".join(lines)


def format_cdi_options(info: EngineInfo, request: ContainerRequest) -> list[str]:
    return [word for device in nvidia.choose_cdi_devices(info, request) for word in ("--device", device)]


def format_run_command(
    client: Sequence[str],
    options: Sequence[str],
    request: ContainerRequest,
    *,
    forwarded: Sequence[str],
    stdin: bool,
    tty: bool,
) -> list[str]:
    """`options` are those that depend on the engine, such as the request for GPUs."""
    argv = [*client, "run", "--rm", *_process_options(request)]
    if stdin:
        argv.append("-it" if tty else "-i")
    argv += options
    for name, value in request.labels.items():
        argv += ["--label", f"{name}={value}"]
    if request.memory:
        argv += ["--memory", _format_size(request.memory), "--memory-swap", _format_size(request.memory)]
    for mount in request.mounts:
        fields = [f"type={mount.kind}", f"src={mount.source}", f"dst={mount.target}"]
        if mount.read_only:
            fields.append("readonly")
        argv += ["--mount", format_csv(fields)]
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


def _format_size(size: int) -> str:
    for suffix, unit in (("g", 2**30), ("m", 2**20)):
        if size % unit == 0:
            return f"{size // unit}{suffix}"
    return str(size)
