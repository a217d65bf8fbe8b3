"""Finds the name of the package at a git or archive URL, when a project gives only the URL."""

import re
import sys
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import UNREACHABLE, Network, mask_logins
from dlc_matrix.projects.model import ProjectError, parse_dependency
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.processes import run_process
from dlc_matrix.util.text import digest


def find_package_name(
    address: str, origin: str, locked: Iterable[str], network: Callable[[], Network], cancellation: Cancellation
) -> str:
    """Look in the lock's requirements and in the cache first, so that a locked matrix needs no network."""
    url = parse_dependency(f"package @ {address}", origin).requirement.url
    for text in locked:
        if (match := re.match(r"([\w.-]+)(?:\[.*\])? ?@ (\S+)", text)) and match[2] == url:
            return match[1]
    cached = cache_directory("names") / digest(url)
    if cached.exists():
        return cached.read_text(encoding="utf-8")
    command = [sys.executable, "-P", "-m", "uv", "pip", "compile", "requirements.in", "--no-deps", "--no-config"]
    command += ["--no-header", "--no-annotate", "--color", "never", "--python", sys.executable]
    environment = {**network().host_environment(), "GIT_TERMINAL_PROMPT": "0"}
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        Path(scratch, "requirements.in").write_text(f"{url}\n", encoding="utf-8")
        finished = run_process(command, cancellation, env=environment, cwd=Path(scratch))
    if not finished.code and (match := re.search(r"^([\w.-]+) @ ", finished.output, re.M)):
        write_atomically(cached, match[1])
        return match[1]
    output = mask_logins(finished.output).strip()
    if UNREACHABLE.search(output):
        raise HostError(ReasonCode.NO_INDEX, f"{origin}: cannot reach {url}; check the network\n{output}")
    raise ProjectError(
        f"{origin}: cannot tell which package is at {url}; check the URL, or write it as NAME @ URL\n{output}"
    )
