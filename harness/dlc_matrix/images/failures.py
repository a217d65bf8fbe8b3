"""Whose fault it is that a layer did not build."""

import re
from collections.abc import Callable, Sequence

from dlc_matrix.errors import BuildError, CellError, HostError
from dlc_matrix.host.build_errors import summarize_build_failure
from dlc_matrix.host.network import REFUSED, UNREACHABLE, Network, without_logins
from dlc_matrix.host.secrets import build_masker
from dlc_matrix.images.layers import Layer

_SHOWN_LINES = 15


def output_masker(network: Network) -> Callable[[str], str]:
    """Return a function that hides logins and other secrets in a line of build output."""
    masker = build_masker(network)
    return lambda line: masker.text(without_logins(line))


class BuildOutput:
    """Logs each line and keeps them all, since uv names the package above its build's output, which can be long."""

    def __init__(self, log: Callable[[str], None], network: Network) -> None:
        self._log = log
        self._mask = output_masker(network)
        self._lines: list[str] = []

    def add(self, line: str) -> None:
        self._lines.append(self._mask(line))
        self._log(self._lines[-1])

    @property
    def text(self) -> str:
        return "\n".join(self._lines)


def failure_of(
    layer: Layer, output: str, *, command_output: Sequence[str] = (), engine_lost: bool = False, on_host: bool = False
) -> CellError:
    printed = list(command_output) or output.strip().splitlines()
    detail = "\n".join(printed[-_SHOWN_LINES:])
    if "no space left on device" in output.lower():
        return HostError("no-disk", f"the disk filled up while building {layer.title}; free some space\n{detail}")
    if engine_lost:
        return HostError("no-engine", f"the container engine stopped responding while building {layer.title}\n{detail}")
    # `setup` may fetch from anywhere, and an address that is wrong there is the matrix's fault.
    if layer.kind != "setup" and (UNREACHABLE.search(detail) or REFUSED.search(detail)):
        return HostError("no-index", f"could not download {layer.title}; check the network and login\n{detail}")
    return BuildError("build-failed", f"{_summary(layer, printed, on_host)}\n{detail}")


def _summary(layer: Layer, printed: list[str], on_host: bool) -> str:
    """A layer holds many packages, so its title is used only where the output names none."""
    text = "\n".join(printed)
    if summary := summarize_build_failure(text, on_host=on_host, package=layer.title.removesuffix(" from source")):
        return summary
    if named := re.search(r"Failed to (?:download `|install: \S+ \()([\w.-]+)==([^`)]+)", text):
        return f"{named[1]} {named[2]} did not install: {_cause(printed)}"
    return f"{layer.title} did not build: {_cause(printed)}"


def _cause(printed: list[str]) -> str:
    # uv's error is a heading, and the line after it has the cause.
    errors = [line for line in printed if re.match(r"\s*(error\b|E:|fatal\b|cause: )", line, re.I)]
    return (errors or printed or ["it printed nothing"])[-1].strip().removeprefix("cause: ")[:200]
