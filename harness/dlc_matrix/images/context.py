"""The files that a layer is built from."""

from collections.abc import Callable
from pathlib import Path

from dlc_matrix.errors import BuildError, HostError
from dlc_matrix.host.network import UNREACHABLE, Network, without_logins
from dlc_matrix.images.layers import CHECKOUT, Layer
from dlc_matrix.locking.conda import unpack_python
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.git_source import GitSource
from dlc_matrix.util.processes import run_process


def write_context(
    layer: Layer, folder: Path, network: Network, cancellation: Cancellation, log: Callable[[str], None]
) -> None:
    for name, content in layer.files.items():
        (folder / name).write_text(content, encoding="utf-8")
    if layer.python:
        unpack_python(layer.python, folder / "conda", network, cancellation)
    if layer.clone:
        _clone(layer.clone, folder / CHECKOUT, network, cancellation, log)


def index_variables(layer: Layer, network: Network) -> dict[str, str]:
    variables = network.installer_variables()
    if layer.indexes:
        variables["UV_INDEX"] = " ".join([*map(network.address_of, layer.indexes), *network.indexes.extra])
    return variables


def _clone(
    source: GitSource, folder: Path, network: Network, cancellation: Cancellation, log: Callable[[str], None]
) -> None:
    """On the host, which has the user's keys. With commits and tags, which a version may be made from."""
    commit, inside = str(source.revision), ["git", "-C", str(folder)]
    for command in (
        ["git", "clone", "--quiet", "--filter=tree:0", "--no-checkout", "--", source.repository, str(folder)],
        [*inside, "fetch", "--quiet", "origin", commit],  # it may be on no branch, as in a pull request
        [*inside, "checkout", "--quiet", "--detach", commit],
        [*inside, "submodule", "--quiet", "update", "--init", "--recursive"],
    ):
        environment = {**network.host_environment(), "GIT_TERMINAL_PROMPT": "0"}
        finished = run_process(command, cancellation, env=environment, on_line=lambda line: log(without_logins(line)))
        if finished.code:
            said = without_logins(finished.output)
            if UNREACHABLE.search(said):
                raise HostError("no-index", f"{source.repository} does not answer; check the network\n{said}")
            raise BuildError("build-failed", f"git could not fetch {source}; if it is gone, run lock --upgrade\n{said}")
