"""Whose fault it is that a layer did not build."""

import re

from dlc_matrix.errors import BuildProblem, CellProblem, HostProblem
from dlc_matrix.host.network import REFUSED, UNREACHABLE
from dlc_matrix.images.layers import Layer

_SHOWN_LINES = 15


def failure_of(layer: Layer, output: str) -> CellProblem:
    # What the step itself printed: BuildKit's own lines repeat the Dockerfile.
    printed = re.findall(r"^#\d+ \d+\.\d+ (.*\S)", output, re.M) or output.strip().splitlines()
    detail = "\n".join(printed[-_SHOWN_LINES:])
    if "no space left on device" in output.lower():
        return HostProblem("no-disk", f"the disk filled up while building {layer.title}; free some space\n{detail}")
    if re.search("Cannot connect to the Docker daemon|error during connect|code = Unavailable", output):
        return HostProblem("no-engine", f"the Docker engine went away while building {layer.title}\n{detail}")
    # `setup` may fetch from anywhere, and an address that is wrong there is the matrix's fault.
    if layer.kind != "setup" and (UNREACHABLE.search(detail) or REFUSED.search(detail)):
        return HostProblem("no-index", f"could not download {layer.title}; check the network and login\n{detail}")
    return BuildProblem("build-failed", f"{layer.title} did not build: {_cause(printed)}\n{detail}")


def _cause(printed: list[str]) -> str:
    # uv's error is a heading, and the line after it has the cause.
    errors = [line for line in printed if re.match(r"\s*(error\b|E:|fatal\b|cause: )", line, re.I)]
    return (errors or printed or ["it printed nothing"])[-1].strip()[:200]
