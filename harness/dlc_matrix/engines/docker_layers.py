"""Streams a directory as one more layer on an image, in the archive format of `docker save`.

The tar stream is put together here because `tarfile` can only write to a file object, and must know the size of a
member before it is written. The layer is a tar archive inside another, and is too large to store a second time.
"""

import hashlib
import itertools
import json
import os
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from dlc_matrix.engines.model import LayerRequest
from dlc_matrix.util.concurrency import Cancellation

_CHUNK_BYTES = 2**20
_END_OF_ARCHIVE = bytes(2 * tarfile.BLOCKSIZE)


class _Member(NamedTuple):
    header: bytes
    size: int = 0
    file: Path | None = None  # None for a directory


def stream_image_archive(
    request: LayerRequest, inspect_parent: Callable[[], Mapping[str, Any]], cancellation: Cancellation
) -> Iterator[bytes]:
    """Yield the input for `docker load`, deleting each file once it has been read."""
    members = list(_list_members(request.root))
    size = sum(len(member.header) + member.size + len(_padding(member.size)) for member in members)
    yield _header("layer.tar", size + len(_END_OF_ARCHIVE))
    content_hash = hashlib.sha256()
    for chunk in _coalesce(itertools.chain(_read_and_delete(members), [_END_OF_ARCHIVE])):
        cancellation.check()
        content_hash.update(chunk)
        yield chunk
    parent = inspect_parent()
    # The engine never opens the file of a layer that it already has, so those names can be empty.
    layer_files = [*("" for _ in parent["RootFS"]["Layers"]), "layer.tar"]
    manifest = [{"Config": "config.json", "RepoTags": [request.tag], "Layers": layer_files}]
    yield _json_member("config.json", _image_config(parent, request, f"sha256:{content_hash.hexdigest()}"))
    yield _json_member("manifest.json", manifest) + _END_OF_ARCHIVE


def _image_config(parent: Mapping[str, Any], request: LayerRequest, content_hash: str) -> dict[str, object]:
    now = datetime.now(UTC).isoformat()
    parent_layers = parent["RootFS"]["Layers"]
    labels = {**(parent["Config"].get("Labels") or {}), **request.labels}
    # The engine does not report which history entries created a layer, so the parent's history cannot be copied.
    placeholder = {"created": parent["Created"], "comment": f"see the history of {parent['Id'][:19]}"}
    return {
        "architecture": parent["Architecture"],
        "variant": parent.get("Variant", ""),
        "os": parent["Os"],
        "created": now,
        "config": {**parent["Config"], "Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": [*parent_layers, content_hash]},
        "history": [*(placeholder for _ in parent_layers), {"created": now, "created_by": request.created_by}],
    }


def _list_members(root: Path) -> Iterator[_Member]:
    prefix_length = len(f"{root}/")
    for directory, subdirectories, files in os.walk(root):
        for name in (*subdirectories, *files):
            path = f"{directory}/{name}"
            status = os.lstat(path)
            mode = 0o755 if status.st_mode & stat.S_IXUSR else 0o644
            # Modification times are kept, because Python discards bytecode whose source has a different one.
            modified = int(status.st_mtime)
            if stat.S_ISDIR(status.st_mode):
                yield _Member(_header(path[prefix_length:], 0, mode, modified, tarfile.DIRTYPE))
            else:
                yield _Member(_header(path[prefix_length:], status.st_size, mode, modified), status.st_size, Path(path))


def _read_and_delete(members: Iterable[_Member]) -> Iterator[bytes]:
    for member in members:
        yield member.header
        if member.file:
            with member.file.open("rb", buffering=0) as file:
                while data := file.read(min(member.size, _CHUNK_BYTES)):
                    yield data
            member.file.unlink()
            yield _padding(member.size)


def _coalesce(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Join small pieces, since most files are small and each HTTP chunk costs three system calls."""
    pending: list[bytes] = []
    size = 0
    for piece in pieces:
        pending.append(piece)
        size += len(piece)
        if size >= _CHUNK_BYTES:
            yield b"".join(pending)
            pending, size = [], 0
    if size:
        yield b"".join(pending)


def _json_member(name: str, value: object) -> bytes:
    content = json.dumps(value).encode()
    return _header(name, len(content)) + content + _padding(len(content))


def _header(name: str, size: int, mode: int = 0o644, modified: int = 0, kind: bytes = tarfile.REGTYPE) -> bytes:
    """Return the tar header of a member that is owned by root."""
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime, member.type = size, mode, modified, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
