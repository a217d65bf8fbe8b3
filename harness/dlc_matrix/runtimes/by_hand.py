"""The `docker run` line that repeats a cell."""

import csv
import io
import shlex
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.runtimes.container import (
    HARNESS,
    RESULTS,
    SOURCE,
    Mount,
    container_of,
    harness_files,
)
from dlc_matrix.runtimes.protocol import Job
from dlc_matrix.support.files import cache_folder, write_atomically
from dlc_matrix.support.text import digest


def docker_run_line(job: Job, ignored: Sequence[str], results: Path) -> str:
    """The code is mounted, not copied, so the line can be run again after an edit."""
    container = container_of(job)
    mounts = [
        Mount("bind", str(job.root), SOURCE, read_only=True),
        Mount("bind", str(results.resolve()), RESULTS),
        Mount("bind", str(_harness_folder(job, ignored)), HARNESS, read_only=True),
        *container.mounts,
    ]
    words = ["docker", "run", "--rm", "--init", "--user", "0", "--shm-size", _size(container.shm_size)]
    if container.gpus:
        words += ["--gpus", _record([f"device={','.join(container.gpus)}"])]
    if container.memory:
        words += ["--memory", _size(container.memory), "--memory-swap", _size(container.memory)]
    for mount in mounts:
        fields = [f"type={mount.kind}", f"src={mount.source}", f"dst={mount.target}"]
        words += ["--mount", _record(fields + ["readonly"] * mount.read_only)]
    for variable in [*(f"{name}={value}" for name, value in container.env.items()), *container.passed]:
        words += ["-e", variable]
    return shlex.join([*words, "--entrypoint", container.python, container.image, HARNESS])


def _harness_folder(job: Job, ignored: Sequence[str]) -> Path:
    """Named by its content, so that a later `command` never changes what an earlier line does."""
    files = harness_files(job, ignored=ignored)
    folder = cache_folder("by-hand") / digest({name: content.hex() for name, content in files.items()})
    for name, content in files.items():
        write_atomically(folder / name, content)
    return folder


def _record(fields: list[str]) -> str:
    """docker reads these options as one CSV record."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def _size(count: int) -> str:
    units = (("g", 2**30), ("m", 2**20), ("", 1))
    return next(f"{count // size}{unit}" for unit, size in units if count % size == 0)
