"""Files into and out of a container, as tar streams. These work with a remote engine, where mounts do not."""

import io
import shutil
import tarfile
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path, PurePosixPath

from dlc_matrix.runtimes.protocol import Output


def pack(files: Mapping[str, bytes], folder: str) -> bytes:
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
    with tempfile.TemporaryFile() as spool:
        spool.writelines(chunks)
        spool.seek(0)
        with tarfile.open(fileobj=spool) as tar:
            for member in tar:
                parts = PurePosixPath(member.name).parts[1:]
                content = tar.extractfile(member) if member.isfile() or member.islnk() else None
                if content and parts == ("events.jsonl",):
                    content.seek(events_given)
                    for line in content:
                        output.event(line)
                elif content and parts[:1] == ("artifacts",) and len(parts) > 1 and ".." not in parts:
                    destination = artifacts.joinpath(*parts[1:])
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    with destination.open("wb") as file:
                        shutil.copyfileobj(content, file)
                elif not member.isdir():
                    output.log(f"dlc-matrix: not copied out: {member.name!r}\n".encode())
