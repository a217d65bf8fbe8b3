"""Builds one layer from its Dockerfile, and explains the failure if it does not build."""

import re
import shlex
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine, Log
from dlc_matrix.engines.model import LABEL, BuildRequest
from dlc_matrix.errors import BuildError, CellError, HostError
from dlc_matrix.host.build_errors import summarize_build_failure
from dlc_matrix.host.network import (
    CERTIFICATE_VARIABLES,
    NO_TELEMETRY,
    REFUSED,
    UNREACHABLE,
    Network,
    mask_logins,
    read_apt_options,
)
from dlc_matrix.host.secrets import make_build_masker
from dlc_matrix.images.layers import CHECKOUT, Layer, dockerfile_path
from dlc_matrix.incell.cuda_builds import HAS_NVCC
from dlc_matrix.locking.conda import unpack_python
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.processes import run_process

_SECRETS_DIRECTORY = "/run/secrets"
_SHOWN_LINES = 15


def build_layer(
    engine: ContainerEngine,
    layer: Layer,
    parent: str,
    tag: str,
    network: Network,
    cancellation: Cancellation,
    log: Log,
) -> None:
    engine.check_builder()  # Fail before the build context is downloaded.
    if directory := engine.info.build_directory:
        directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-", dir=directory) as scratch:
        # Some builders identify a context by its directory name, so the name must be unique.
        context = Path(scratch, Path(scratch).name)
        context.mkdir()
        # The Dockerfile is copied, because the engine's client may be unable to read where this package is installed.
        dockerfile = context / "Dockerfile"
        text = dockerfile_path(layer.dockerfile).read_text(encoding="utf-8")
        dockerfile.write_text("\n".join([text, *layer.appended, ""]), encoding="utf-8")
        write_context(layer, context, network, cancellation, log)
        request = BuildRequest(
            dockerfile=dockerfile,
            context=context,
            tag=tag,
            arguments={"BASE": parent, **layer.arguments},
            labels={f"{LABEL}.layer": layer.kind},
            secrets=write_secrets(layer, network, Path(scratch)),
        )
        mask = make_line_masker(network)
        outcome = engine.build(request, cancellation, lambda line: log(mask(line)))
    if not outcome.succeeded:
        output = "\n".join(map(mask, outcome.output.split("\n")))
        command_output = [mask(line) for line in outcome.command_output]
        raise make_build_error(layer, output, command_output=command_output, engine_lost=outcome.engine_lost)


def write_secrets(layer: Layer, network: Network, directory: Path) -> dict[str, Path]:
    """Write the network settings as build secrets, which are stored in neither the layers nor the history.

    Return their paths by id. `directory` must outlast the build.
    """
    variables = index_variables(layer, network)
    secrets = {}
    apt = read_apt_options()
    if network.certificates:
        secrets["certificates"] = network.certificates.read_bytes()
        variables |= dict.fromkeys(CERTIFICATE_VARIABLES, f"{_SECRETS_DIRECTORY}/certificates")
        apt.append(f'Acquire::https::CAInfo "{_SECRETS_DIRECTORY}/certificates";')
    if network.netrc:
        secrets["netrc"] = network.netrc.read_bytes()
        variables["NETRC"] = f"{_SECRETS_DIRECTORY}/netrc"
    # By default, apt downloads as a user who is not allowed to read the secrets.
    secrets["apt"] = "".join(f"{line}\n" for line in [*apt, 'APT::Sandbox::User "root";']).encode()
    variables |= {"APT_CONFIG": f"{_SECRETS_DIRECTORY}/apt", "PIP_NO_CACHE_DIR": "1", **NO_TELEMETRY}
    script = _format_exports(variables)
    if layer.cuda_variables:
        script += f"if {HAS_NVCC}; then\n{_format_exports(layer.cuda_variables)}fi\n"
    secrets["network"] = script.encode()
    for name, content in secrets.items():
        (directory / name).write_bytes(content)
    return {name: directory / name for name in secrets}


def _format_exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def write_context(layer: Layer, directory: Path, network: Network, cancellation: Cancellation, log: Log) -> None:
    """Write the files that the layer is built from into `directory`."""
    for name, content in layer.files.items():
        (directory / name).write_text(content, encoding="utf-8")
    if layer.python:
        unpack_python(layer.python, directory / "conda", network, cancellation)
    if layer.clone:
        _clone(layer.clone, directory / CHECKOUT, network, cancellation, log)


def index_variables(layer: Layer, network: Network) -> dict[str, str]:
    """Return the environment variables that point uv and pip at the indexes that the layer needs."""
    if layer.ignores_extra_torch_indexes:
        network = network.without_extra_torch_indexes()
    extra = " ".join([*map(network.index_url, layer.indexes), *network.indexes.extra])
    # UV_INDEX is set even if it is empty, to replace the value in the host's environment.
    return {**network.installer_variables(), "UV_INDEX": extra}


def _clone(source: GitSource, directory: Path, network: Network, cancellation: Cancellation, log: Log) -> None:
    """Clone on the host, which has the user's SSH keys. The history is included because versions may come from tags."""

    def git(*arguments: str, lazy_fetch: bool = True) -> None:
        environment = {**network.host_environment(), "GIT_TERMINAL_PROMPT": "0"}
        if not lazy_fetch:
            environment["GIT_NO_LAZY_FETCH"] = "1"
        command = ["git", *arguments]
        result = run_process(command, cancellation, env=environment, on_line=lambda line: log(mask_logins(line)))
        if result.code == 0:
            return
        output = mask_logins(result.output)
        if UNREACHABLE.search(output):
            raise HostError(ReasonCode.NO_INDEX, f"cannot reach {source.repository}; check the network\n{output}")
        raise BuildError(
            ReasonCode.BUILD_FAILED,
            f"git could not fetch {source}; if the commit no longer exists, run `dlc-matrix lock --upgrade`\n{output}",
        )

    commit, path = str(source.revision), str(directory)
    # A partial clone downloads only the files of the commit that is checked out. Local repositories ignore the filter.
    partial = [] if source.repository.startswith("file:") else ["--filter=tree:0"]
    # If the source is shallow, a partial clone tries to fetch the missing parent commit on demand, and each such fetch
    # starts another without end. Only the checkout needs to fetch on demand.
    git("clone", "--quiet", *partial, "--no-checkout", "--", source.repository, path, lazy_fetch=False)
    # The commit may be on no branch, as with a pull request.
    git("-C", path, "fetch", "--quiet", "origin", commit, lazy_fetch=False)
    git("-C", path, "checkout", "--quiet", "--detach", commit)
    git("-C", path, "submodule", "--quiet", "update", "--init", "--recursive")


def make_line_masker(network: Network) -> Callable[[str], str]:
    """Return a function that hides logins and other secrets in a line of build output."""
    masker = make_build_masker(network)
    return lambda line: masker.text(mask_logins(line))


def make_build_error(
    layer: Layer, output: str, *, command_output: Sequence[str] = (), engine_lost: bool = False, on_host: bool = False
) -> CellError:
    """Return HostError if this machine caused the failure, and BuildError if the layer did."""
    lines = list(command_output) or output.strip().splitlines()
    detail = "\n".join(lines[-_SHOWN_LINES:])
    if "no space left on device" in output.lower():
        return HostError(
            ReasonCode.NO_DISK, f"the disk filled up while building {layer.title}; free some space\n{detail}"
        )
    if engine_lost:
        return HostError(
            ReasonCode.NO_ENGINE, f"the container engine stopped responding while building {layer.title}\n{detail}"
        )
    # `setup` commands can download from anywhere, so a network error there may be a mistake in the matrix.
    if layer.kind != "setup" and (UNREACHABLE.search(detail) or REFUSED.search(detail)):
        return HostError(
            ReasonCode.NO_INDEX, f"could not download {layer.title}; check the network and login\n{detail}"
        )
    return BuildError(ReasonCode.BUILD_FAILED, f"{_summarize_failure(layer, lines, on_host)}\n{detail}")


def _summarize_failure(layer: Layer, lines: list[str], on_host: bool) -> str:
    """Describe the failure in one line. The layer's title is used only if the output names no package."""
    text = "\n".join(lines)
    if mismatch := re.search(r"Hash mismatch for `([\w.-]+)==([^`]+)`", text):
        return (
            f"the index's file for {mismatch[1]} {mismatch[2]} does not have the hash in the lock; "
            "use the indexes that the lock was made with, or run `dlc-matrix lock --upgrade` if you trust this file"
        )
    if summary := summarize_build_failure(text, on_host=on_host, package=layer.title.removesuffix(" from source")):
        return summary
    if named := re.search(r"Failed to (?:download `|install: \S+ \()([\w.-]+)==([^`)]+)", text):
        return f"{named[1]} {named[2]} did not install: {_find_cause(lines)}"
    return f"{layer.title} did not build: {_find_cause(lines)}"


def _find_cause(lines: list[str]) -> str:
    # uv prints a general error first and the cause after it, so the last match is the most specific.
    errors = [line for line in lines if re.match(r"\s*(error\b|E:|fatal\b|cause: )", line, re.I)]
    return (errors or lines or ["it printed nothing"])[-1].strip().removeprefix("cause: ")[:200]
