"""The `docker run` line that repeats a cell."""

import csv
import io
import sys
from pathlib import Path

from dlc_matrix.host.snapshot import Contents
from dlc_matrix.runtimes import neighbours
from dlc_matrix.runtimes.base import Job
from dlc_matrix.runtimes.container import FOLDERS, Mount, container_of
from dlc_matrix.runtimes.payload import build_payload
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest


def docker_run_words(job: Job, contents: Contents, results: Path, *, shell: bool) -> list[str]:
    """The code is mounted, not copied, so the line can be run again after an edit."""
    container = container_of(job)
    variables = container.variables
    mounts = [
        Mount("bind", str(job.root), FOLDERS.source, read_only=True),
        Mount("bind", str(results.resolve()), FOLDERS.results),
        Mount("bind", str(_harness_folder(job, contents, shell=shell)), FOLDERS.harness, read_only=True),
        *container.mounts,
    ]
    words = ["docker", "run", "--rm", "--init", "--user", "0", "--shm-size", _size(container.shm_size)]
    if shell:
        words.append("-it" if sys.stdin.isatty() else "-i")
    if container.gpus:
        words += ["--gpus", _record([f"device={','.join(container.gpus)}"])]
        words += ["--label", f"{neighbours.GPUS}={','.join(container.gpus)}"]  # so that runs wait for these cards
    if container.memory:
        words += ["--memory", _size(container.memory), "--memory-swap", _size(container.memory)]
    for mount in mounts:
        fields = [f"type={mount.kind}", f"src={mount.source}", f"dst={mount.target}"]
        words += ["--mount", _record(fields + ["readonly"] * mount.read_only)]
    for variable in [*(f"{name}={value}" for name, value in variables.values.items()), *variables.passed]:
        words += ["-e", variable]
    return [*words, "--entrypoint", container.python, container.image, FOLDERS.harness]


def _harness_folder(job: Job, contents: Contents, *, shell: bool) -> Path:
    """Named by its content, so that a later `command` never changes what an earlier line does."""
    files = build_payload(job, FOLDERS, "shell" if shell else "all", by_hand=contents)
    cache_directory("by-hand").chmod(0o700)  # the install's index may have a password
    folder = cache_directory("by-hand") / digest({name: content.hex() for name, content in files.items()})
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
