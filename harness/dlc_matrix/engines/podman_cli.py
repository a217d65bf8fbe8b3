"""Uses the `podman` command: to serve the API, to build, and to reach registries with Podman's own logins."""

import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.engines.base import Log
from dlc_matrix.engines.command_line import format_build_options, run_build
from dlc_matrix.engines.errors import EngineError, EngineUnavailableError, RegistryError, RequestRefusedError
from dlc_matrix.engines.model import LABEL, BuildOutcome, BuildRequest
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

# Runs the service until it exits or standard input closes, which happens however this process ends.
_SERVE = """
trap 'rm -rf "$1"; trap - TERM; kill 0' EXIT
trap exit TERM
{ "$0" system service --time=0 "unix://$1/api.sock"; kill $$; } &
read -r _
"""
_START_SECONDS = 60
# The lines that Podman itself prints during a build. The first and last kinds quote the Dockerfile.
_PROGRESS = re.compile(r'STEP \d+/\d+: |COMMIT\b|--> |time="[^"]+" level=|Error: building at STEP ')
_STEP_NOT_STARTED = re.compile(
    r"^(?:error running container: from \S+ creating container for .*?\]"
    r"|Error: building at STEP .*: resolving mountpoints for container \S+): (.*)",
    re.M,
)
_ENGINE_LOST = re.compile("Cannot connect to Podman|unable to connect to Podman socket")
# `manifest inspect` fetches the manifest of an image for a single architecture, but may then decline to print it.
_FOUND_SINGLE_IMAGE = re.compile("Treating single images as manifest lists|is of type .* not a list")

_services: dict[str, tuple["subprocess.Popen[bytes]", str]] = {}
_services_lock = threading.Lock()


def start_service() -> str:
    """Return the address of an API service that lasts as long as this process. Podman has no daemon to connect to."""
    program = shutil.which("podman")
    if not program:
        raise EngineUnavailableError("there is no podman command on PATH; install Podman, or use another --runtime")
    with _services_lock:
        if program not in _services or _services[program][0].poll() is not None:
            _services[program] = _spawn_service(program)
        return _services[program][1]


def _spawn_service(program: str) -> tuple["subprocess.Popen[bytes]", str]:
    # TMPDIR is not used, because the path of a socket is limited to about 100 bytes.
    directory = tempfile.mkdtemp(prefix="dlc-matrix-podman-", dir="/tmp")
    path = Path(directory, "api.sock")
    with tempfile.TemporaryFile() as log:
        # In its own session the service survives Ctrl-C, after which it is still needed to remove containers.
        # It runs outside the project, because conmon writes a file named oom into its working directory.
        command = ["/bin/sh", "-c", _SERVE, program, directory]
        process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=log, stderr=log, cwd=directory, start_new_session=True
        )
        deadline = time.monotonic() + _START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with socket.socket(socket.AF_UNIX) as probe:
                if probe.connect_ex(str(path)) == 0:
                    return process, f"unix://{path}"
            time.sleep(0.02)
        process.communicate()
        log.seek(0)
        fix = "check that `podman info` works, and for a Podman machine set CONTAINER_HOST to its unix:// socket"
        detail = log.read().decode(errors="replace").strip()
        raise EngineUnavailableError(f"cannot start Podman's API service; {fix}\n{detail}".strip())


class PodmanClient:
    def __init__(self, address: str | None) -> None:
        """`address` is the service to use, or None to work on this machine's storage directly."""
        self.argv = ["podman", "--url", address] if address else ["podman"]

    def require_installed(self) -> None:
        if not shutil.which("podman"):
            message = "the engine is Podman, but there is no podman command on PATH; install Podman's client"
            raise EngineError(ReasonCode.NO_BUILDER, message)

    def build(self, request: BuildRequest, cancellation: Cancellation, log: Log) -> BuildOutcome:
        self.require_installed()
        # Without --layers=false, each instruction would leave an untagged image. Proxies are passed as secrets.
        options = ["--layers=false", "--pull-never", "--format=docker", "--http-proxy=false"]
        # SELinux would keep the steps from reading the build context.
        options.append("--security-opt=label=disable")
        command = [*self.argv, "build", *options, *format_build_options(request)]
        # On SIGTERM, Podman exits and leaves the step running. On SIGHUP, it stops the step and cleans up.
        succeeded, output = run_build(command, os.environ, cancellation, log, signal.SIGHUP)
        if succeeded:
            return BuildOutcome(succeeded=True, output=output)
        if failure := _STEP_NOT_STARTED.search(output):  # This is the host's fault, and not the layer's.
            raise RequestRefusedError("Podman", f"a build step could not start: {failure[1]}")
        printed = tuple(line for line in output.splitlines() if line.strip() and not _PROGRESS.match(line))
        return BuildOutcome(False, output, printed, engine_lost=bool(_ENGINE_LOST.search(output)))

    def list_working_containers(self) -> list[str]:
        """Return the containers of builds on our images. One remains if its build was killed."""
        command = [*self.argv, "ps", "--all", "--external", "--format={{.Names}}"]
        names = run_process(command, Cancellation()).output.splitlines()
        return [name for name in names if re.fullmatch(rf"{LABEL}-working-container(-\d+)?", name)]

    def remove_working_containers(self, names: Sequence[str]) -> None:
        result = run_process([*self.argv, "rm", "--force", *names], Cancellation())
        if result.code:
            raise RequestRefusedError("Podman", result.output.strip())

    def pull(self, reference: str, cancellation: Cancellation, log: Log) -> None:
        self._call_registry(["pull", "--", qualify(reference)], cancellation, log)

    def push(self, tag: str, cancellation: Cancellation, log: Log) -> None:
        self._call_registry(["push", "--", tag, f"docker://{qualify(tag)}"], cancellation, log)

    def check_remote_image(self, reference: str) -> None:
        try:
            self._call_registry(["manifest", "inspect", "--", qualify(reference)], Cancellation(), None)
        except RegistryError as error:
            if not _FOUND_SINGLE_IMAGE.search(error.detail):
                raise

    def _call_registry(self, arguments: Sequence[str], cancellation: Cancellation, log: Log | None) -> None:
        self.require_installed()
        result = run_process([*self.argv, *arguments], cancellation, on_line=log)
        if result.code:
            detail = result.output.rpartition("Error: ")[2].strip()
            if _ENGINE_LOST.search(result.output):
                raise EngineUnavailableError(f"the Podman engine stopped responding; check its service\n{detail}")
            denied = re.search("unauthorized|authentication required|denied", detail, re.I)
            raise RegistryError(detail, 401 if denied else None)


def qualify(reference: str) -> str:
    """Name Docker Hub where Docker would assume it. Podman would refuse a short name, or search other registries."""
    first, slash, _ = reference.partition("/")
    if slash and ("." in first or ":" in first or first == "localhost"):
        return reference
    return f"docker.io/{reference}" if slash else f"docker.io/library/{reference}"
