"""Builds one layer with the docker command: the SDK has no BuildKit, and so no secrets."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.engine import LABEL, NO_TELEMETRY
from dlc_matrix.host.network import CERTIFICATE_VARIABLES, Network, apt_options
from dlc_matrix.images.context import index_variables, write_context
from dlc_matrix.images.failures import BuildOutput, failure_of
from dlc_matrix.images.layers import Layer, dockerfile_path
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.processes import run_process

_SECRETS = "/run/secrets"


def build_layer(
    layer: Layer,
    parent: str,
    tag: str,
    network: Network,
    cancellation: Cancellation,
    log: Callable[[str], None],
) -> None:
    command = [buildkit_client(), "build", "--progress", "plain"]
    # The host's network, because a mirror or proxy may listen on its loopback or behind its VPN.
    command += ["--network", "host", "--tag", tag, "--label", f"{LABEL}.layer={layer.kind}"]
    for name, value in {"BASE": parent, **layer.arguments}.items():
        command += ["--build-arg", f"{name}={value}"]
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        # Some builders know a context by its folder's name, and would mix up two that share one.
        context = Path(scratch, Path(scratch).name)
        context.mkdir()
        dockerfile = dockerfile_path(layer.dockerfile)
        if layer.appended:
            text = "\n".join([dockerfile.read_text(encoding="utf-8"), *layer.appended, ""])
            (dockerfile := context / "Dockerfile").write_text(text, encoding="utf-8")
        command += ["--file", str(dockerfile)]
        write_context(layer, context, network, cancellation, log)
        command += secret_options(layer, network, Path(scratch))
        log(f"$ {shlex.join([*command, str(context)])}")
        output = BuildOutput(log, network)
        finished = run_process([*command, str(context)], cancellation, env=_environment(), on_line=output.add)
    if finished.code:
        raise failure_of(layer, output.text)


def secret_options(layer: Layer, network: Network, folder: Path) -> list[str]:
    """For `docker build`. The secrets are written to `folder`, which must outlast it."""
    options = []
    for name, secret in _secrets(layer, network).items():
        (folder / name).write_bytes(secret)
        options += ["--secret", f"id={name},src={folder / name}"]
    return options


@cache
def buildkit_client() -> str:
    """The first docker on PATH that can use BuildKit. From version 23, one without the buildx plugin cannot."""
    clients = [found for folder in os.get_exec_path() if (found := shutil.which("docker", path=folder))]
    for client in dict.fromkeys(clients):
        usage = subprocess.run([client, "build", "--help"], env=_environment(), capture_output=True, check=False)
        if b"--secret" in usage.stdout:
            return client
    cause = f"{clients[0]} cannot use BuildKit" if clients else "there is no docker command on PATH"
    raise HostError(
        "no-builder",
        f"{cause}; install Docker's client and its buildx plugin (docker-buildx-plugin or docker-buildx)",
    )


def _environment() -> dict[str, str]:
    # Only the engine's own builder sees the layers below.
    return {**{k: v for k, v in os.environ.items() if k != "BUILDX_BUILDER"}, "DOCKER_BUILDKIT": "1"}


def _secrets(layer: Layer, network: Network) -> dict[str, bytes]:
    """Mounted while a step runs, so they are in no layer and no history."""
    variables = index_variables(layer, network)
    secrets = {}
    apt = apt_options()
    if network.certificates:
        secrets["certificates"] = network.certificates.read_bytes()
        variables |= dict.fromkeys(CERTIFICATE_VARIABLES, f"{_SECRETS}/certificates")
        apt.append(f'Acquire::https::CAInfo "{_SECRETS}/certificates";')
    if network.netrc:
        secrets["netrc"] = network.netrc.read_bytes()
        variables["NETRC"] = f"{_SECRETS}/netrc"
    # apt would otherwise download as a user who may not read the secrets.
    secrets["apt"] = "".join(f"{line}\n" for line in [*apt, 'APT::Sandbox::User "root";']).encode()
    variables |= {"APT_CONFIG": f"{_SECRETS}/apt", "PIP_NO_CACHE_DIR": "1", **NO_TELEMETRY}
    secrets["network"] = "".join(f"export {k}={shlex.quote(v)}\n" for k, v in variables.items()).encode()
    return secrets
