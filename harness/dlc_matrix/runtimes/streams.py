"""Moves files, output and events between this process and a cell.

Files travel as tar streams, because mounts do not work with a remote engine.
"""

import io
import shutil
import tarfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from dlc_matrix.incell.protocol import EVENTS_FILE
from dlc_matrix.runtimes.base import Output

MAX_ARTIFACT_BYTES = 2 * 2**30
# Extra time before the host kills a cell that failed to enforce its own timeout.
GRACE_SECONDS = 30


def pack_files(files: Mapping[str, bytes], directory: str) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{directory.lstrip('/')}/{name}")
            member.size, member.mtime = len(content), int(time.time())
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def unpack_results(chunks: Iterable[bytes], relayed_bytes: int, output: Output, artifacts: Path) -> None:
    """Pass the events after the first `relayed_bytes` to `output`, and copy the artifacts out.

    The code under test controls the archive, so only regular files are copied, and only to paths under `artifacts`.
    """
    bytes_left = MAX_ARTIFACT_BYTES
    with open_tar_stream(chunks) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts[1:]
            content = tar.extractfile(member) if member.isfile() else None
            if content and (parts or (member.name,)) == (EVENTS_FILE,):
                for line in content:
                    relayed_bytes -= len(line)
                    if relayed_bytes < 0:
                        output.event(line)
            elif content and parts[:1] == ("artifacts",) and len(parts) > 1 and ".." not in parts:
                if member.size > bytes_left:
                    log_notice(output, f"not copied out, as artifacts would pass 2 GiB: {member.name!r}")
                    continue
                bytes_left -= member.size
                destination = artifacts.joinpath(*parts[1:])
                destination.parent.mkdir(parents=True, exist_ok=True)
                with destination.open("wb") as file:
                    shutil.copyfileobj(content, file)
            elif not member.isdir():
                log_notice(output, f"not copied out: {member.name!r}")


def log_notice(output: Output, text: str) -> None:
    """Add a line of dlc-matrix's own to the cell's log."""
    output.log(f"dlc-matrix: {text}\n".encode())


def open_tar_stream(chunks: Iterable[bytes]) -> tarfile.TarFile:
    return tarfile.open(fileobj=io.BufferedReader(_ChunkReader(chunks)), mode="r|", bufsize=2**20)


class _ChunkReader(io.RawIOBase):
    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._rest = self._rest or memoryview(next(self._chunks, b""))
        count = min(len(buffer), len(self._rest))
        buffer[:count], self._rest = self._rest[:count], self._rest[count:]
        return count


class Relay:
    """Passes a cell's stdout to its log, and splits its stderr into events."""

    def __init__(self, output: Output) -> None:
        self._output = output
        self._pending = b""
        # How many bytes of the events file have been passed on.
        self.relayed_bytes = 0

    def feed(self, stdout: bytes | None, stderr: bytes | None) -> None:
        if stdout:
            self._output.log(stdout)
        if stderr:
            *lines, self._pending = (self._pending + stderr).split(b"\n")
            for line in lines:
                if line.startswith(b"{"):
                    self.relayed_bytes += len(line) + 1
                    self._output.event(line)
                else:  # a traceback of the entry script, or an error from the init process
                    self._output.log(line + b"\n")
