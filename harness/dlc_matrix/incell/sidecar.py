"""Streams a pod's files to the harness as they grow. Usage: sidecar.py TOP MAX_ARTIFACT_BYTES OFFSET OFFSET OFFSET

It writes frames to standard output, and reads one-byte commands from standard input. After a broken connection, the
harness starts it again with the offsets that it has reached. It runs as a script, so it cannot import its siblings.
"""

import os
import select
import struct
import sys
import tarfile
import time
from typing import List, Optional

# A frame's kind and length. The kind is a file's index in FILES, or one of the two below.
HEADER = struct.Struct("!BI")
FILES = ("printed", "relayed", "results.tar")
ALIVE, COMPLETE = 3, 4
KEEP_ALIVE, COLLECT, STOP = b".", b"c", b"s"
_CHUNK_BYTES = 2**18


def _send(kind: int, data: bytes = b"") -> None:
    sys.stdout.buffer.write(HEADER.pack(kind, len(data)) + data)
    sys.stdout.buffer.flush()


def _get_size(path: str) -> int:
    return os.path.getsize(path) if os.path.exists(path) else 0


def _send_new_data(top: str, offsets: List[int]) -> bool:
    """Send one chunk of each file that has grown. Return False if none has."""
    before = sum(offsets)
    for kind, name in enumerate(FILES):
        if _get_size(os.path.join(top, name)) > offsets[kind]:
            with open(os.path.join(top, name), "rb") as file:
                file.seek(offsets[kind])
                data = file.read(_CHUNK_BYTES)
            offsets[kind] += len(data)
            _send(kind, data)
    return sum(offsets) > before


def _pack_results(top: str, bytes_left: int) -> None:
    """Create the archive only once, so that offsets into it stay valid after a reconnection."""
    archive = os.path.join(top, FILES[2])

    def check_size(member: tarfile.TarInfo) -> Optional[tarfile.TarInfo]:
        nonlocal bytes_left
        _send(ALIVE)
        size = member.size if member.name.startswith("results/artifacts/") else 0
        if size > bytes_left:
            with open(os.path.join(top, FILES[0]), "a", encoding="utf-8") as log:
                log.write("dlc-matrix: not copied out, as artifacts would pass 2 GiB: {!a}\n".format(member.name))
            return None
        bytes_left -= size
        return member

    if not os.path.exists(archive):
        temporary = "{}.{}".format(archive, os.getpid())
        with tarfile.open(temporary, "w") as tar:
            if os.path.isdir(os.path.join(top, "results")):
                tar.add(os.path.join(top, "results"), "results", filter=check_size)
        if not os.path.exists(archive):
            os.rename(temporary, archive)


def main(top: str, bytes_left: int, offsets: List[int]) -> None:
    open(os.path.join(top, "start"), "w").close()
    busy, last_contact = False, time.monotonic()
    # The file sizes when COLLECT arrived. Later output is not awaited, because a timed-out cell may keep printing.
    final_sizes: List[int] = []
    # Standard input may stay open after its other end is gone.
    while time.monotonic() - last_contact < 600:
        if select.select([0], [], [], 0 if busy else 0.1)[0]:
            commands, last_contact = os.read(0, 4096), time.monotonic()
            if STOP in commands:
                open(os.path.join(top, "stop"), "w").close()
            if not commands or STOP in commands:
                return
            os.utime(top)
            _send(ALIVE)
            if COLLECT in commands:
                _pack_results(top, bytes_left)
                final_sizes = [_get_size(os.path.join(top, name)) for name in FILES]
        busy = _send_new_data(top, offsets)
        if final_sizes and all(offsets[kind] >= end for kind, end in enumerate(final_sizes)):
            _send(COMPLETE)
            final_sizes = []


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), [int(offset) for offset in sys.argv[3:]])
