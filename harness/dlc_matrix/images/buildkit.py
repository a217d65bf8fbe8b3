"""Builds one layer from its Dockerfile."""

import shlex
import tempfile
from collections.abc import Callable
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.model import LABEL, BuildRequest
from dlc_matrix.host.network import CERTIFICATE_VARIABLES, NO_TELEMETRY, Network, apt_options
from dlc_matrix.images.context import index_variables, write_context
from dlc_matrix.images.failures import failure_of, output_masker
from dlc_matrix.images.layers import Layer, dockerfile_path
from dlc_matrix.util.concurrency import Cancellation

_SECRETS = "/run/secrets"


def build_layer(
    engine: ContainerEngine,
    layer: Layer,
    parent: str,
    tag: str,
    network: Network,
    cancellation: Cancellation,
    log: Callable[[str], None],
) -> None:
    engine.check_builder()  # before the context is downloaded
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        # Some builders know a context by its folder's name, and would mix up two that share one.
        context = Path(scratch, Path(scratch).name)
        context.mkdir()
        dockerfile = dockerfile_path(layer.dockerfile)
        if layer.appended:
            text = "\n".join([dockerfile.read_text(encoding="utf-8"), *layer.appended, ""])
            (dockerfile := context / "Dockerfile").write_text(text, encoding="utf-8")
        write_context(layer, context, network, cancellation, log)
        request = BuildRequest(
            dockerfile=dockerfile,
            context=context,
            tag=tag,
            arguments={"BASE": parent, **layer.arguments},
            labels={f"{LABEL}.layer": layer.kind},
            secrets=write_secrets(layer, network, Path(scratch)),
        )
        mask = output_masker(network)
        outcome = engine.build(request, cancellation, lambda line: log(mask(line)))
    if not outcome.succeeded:
        output = "\n".join(map(mask, outcome.output.split("\n")))
        command_output = [mask(line) for line in outcome.command_output]
        raise failure_of(layer, output, command_output=command_output, engine_lost=outcome.engine_lost)


def write_secrets(layer: Layer, network: Network, directory: Path) -> dict[str, Path]:
    """Write the build's secrets to `directory`, which must outlast the build, and return their paths by id."""
    secrets = _secrets(layer, network)
    for name, content in secrets.items():
        (directory / name).write_bytes(content)
    return {name: directory / name for name in secrets}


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
