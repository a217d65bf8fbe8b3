"""Files into and out of a container, as tar streams. These work with a remote engine, where mounts do not."""

import io
import shutil
import tarfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from dlc_matrix.runtimes.base import Output

EVENTS = "events.jsonl"
MAX_ARTIFACT_BYTES = 2 * 2**30


def pack_files(files: Mapping[str, bytes], folder: str) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"{folder.lstrip('/')}/{name}")
            member.size, member.mtime = len(content), int(time.time())
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


def unpack_results(chunks: Iterable[bytes], events_given: int, output: Output, artifacts: Path) -> None:
    """Give `output` the events that it has not had, and copy the artifacts out.

    The archive comes from the code under test: only plain files are taken, and only to places under `artifacts`.
    """
    room = MAX_ARTIFACT_BYTES
    with tarfile.open(fileobj=io.BufferedReader(_Chunks(chunks)), mode="r|", bufsize=2**20) as tar:
        for member in tar:
            parts = PurePosixPath(member.name).parts[1:]
            content = tar.extractfile(member) if member.isfile() else None
            if content and (parts or (member.name,)) == (EVENTS,):
                for line in content:
                    events_given -= len(line)
                    if events_given < 0:
                        output.event(line)
            elif content and parts[:1] == ("artifacts",) and len(parts) > 1 and ".." not in parts:
                if member.size > room:
                    output.log(f"dlc-matrix: not copied out, as artifacts would pass 2 GiB: {member.name!r}\n".encode())
                    continue
                room -= member.size
                destination = artifacts.joinpath(*parts[1:])
                destination.parent.mkdir(parents=True, exist_ok=True)
                with destination.open("wb") as file:
                    shutil.copyfileobj(content, file)
            elif not member.isdir():
                output.log(f"dlc-matrix: not copied out: {member.name!r}\n".encode())


class _Chunks(io.RawIOBase):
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


# The cell keeps its own time limit. This is for one that is too stuck to.
GRACE_SECONDS = 30


class Relay:
    def __init__(self, output: Output) -> None:
        self._output = output
        self._pending = b""
        # How many bytes of the events file have been passed on.
        self.given = 0

    def feed(self, printed: bytes | None, relayed: bytes | None) -> None:
        if printed:
            self._output.log(printed)
        if relayed:
            *lines, self._pending = (self._pending + relayed).split(b"\n")
            for line in lines:
                if line.startswith(b"{"):
                    self.given += len(line) + 1
                    self._output.event(line)
                else:  # the entry script's own traceback, or the init process's complaint
                    self._output.log(line + b"\n")
