"""Builds the command line, such as `docker run`, with which a user runs a cell manually."""

import dataclasses
import sys
from pathlib import Path

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.model import Mount
from dlc_matrix.engines.nvidia import adapt_to_wsl
from dlc_matrix.host.snapshot import SnapshotContents
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.container import CONTAINER_PATHS, describe_container
from dlc_matrix.runtimes.container_labels import GPUS_LABEL
from dlc_matrix.runtimes.payload import build_payload
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest


def build_run_command(
    engine: ContainerEngine, job: Job, contents: SnapshotContents, results: Path, *, shell: bool
) -> list[str]:
    """The code is mounted instead of copied, so that the same command can be run again after an edit."""
    container = describe_container(job)
    variables = container.variables
    mounts = [
        Mount("bind", str(job.root), CONTAINER_PATHS.source, read_only=True),
        Mount("bind", str(results.resolve()), CONTAINER_PATHS.results),
        Mount("bind", str(_write_payload(job, contents, shell=shell)), CONTAINER_PATHS.harness, read_only=True),
        *container.mounts,
    ]
    # The label makes runs wait for these GPUs.
    labels = {GPUS_LABEL: ",".join(container.gpus)} if container.gpus else {}
    request = adapt_to_wsl(engine.info, container.to_request(labels, variables.values))
    request = dataclasses.replace(request, mounts=tuple(mounts))
    return engine.format_run_command(request, forwarded=variables.passed, stdin=shell, tty=shell and sys.stdin.isatty())


def _write_payload(job: Job, contents: SnapshotContents, *, shell: bool) -> Path:
    """Write the job's files to a directory named by their hash, so that commands printed earlier keep working."""
    files = build_payload(job, CONTAINER_PATHS, "shell" if shell else "all", by_hand=contents)
    cache_directory("by-hand").chmod(0o700)  # The payload may contain an index password.
    directory = cache_directory("by-hand") / digest({name: content.hex() for name, content in files.items()})
    for name, content in files.items():
        write_atomically(directory / name, content)
    return directory
