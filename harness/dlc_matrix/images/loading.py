"""Hands the engine a folder as one more layer on an image, in the format of `docker save`."""

import hashlib
import itertools
import json
import os
import stat
import tarfile
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from dlc_matrix.errors import HostError
from dlc_matrix.host.engine import LABEL, Engine, engine_faults
from dlc_matrix.images.layers import Layer
from dlc_matrix.util.concurrency import Cancellation

_CHUNK = 1 << 20
_END = bytes(2 * tarfile.BLOCKSIZE)


def can_load(engine: Engine) -> bool:
    """The archive leaves out the layers that the engine has. containerd's image store does not allow that."""
    return engine.info.get("Driver") in ("overlay2", "fuse-overlayfs") and "io.containerd" not in str(
        engine.info.get("DriverStatus")
    )


def load_layer(
    engine: Engine, layer: Layer, root: Path, parent: Callable[[], str], tag: str, cancellation: Cancellation
) -> None:
    """The files are removed as they are sent, to spare the disk. Only then is `parent` asked, so it may wait."""

    def archive() -> Iterator[bytes]:
        members, content_hash = list(_members(root)), hashlib.sha256()
        size = sum(len(header) + size + len(_padding(size)) for header, size, _ in members) + len(_END)
        yield _header("layer.tar", size)
        for chunk in _in_chunks(itertools.chain(_packed(members), [_END])):
            cancellation.check()
            content_hash.update(chunk)
            yield chunk
        below = engine.inspect(parent())
        if below is None:
            raise HostError("engine-error", "the image below was removed during the build")
        # The engine never opens the file of a layer that it has.
        files = [""] * len(below["RootFS"]["Layers"]) + ["layer.tar"]
        yield _json_member("config.json", _config(below, layer, f"sha256:{content_hash.hexdigest()}"))
        yield _json_member("manifest.json", [{"Config": "config.json", "RepoTags": [tag], "Layers": files}]) + _END

    with engine_faults():
        for reply in engine.api.load_image(archive(), quiet=False):  # type: ignore[no-untyped-call]
            cancellation.check()
            if "error" in reply:
                raise HostError("engine-error", f"the Docker engine refused the layer: {reply['error']}")
    if not engine.image_id(tag):
        raise HostError("engine-error", "the Docker engine took the layer, and made no image of it")


def _config(below: dict[str, Any], layer: Layer, content_hash: str) -> dict[str, object]:
    now, lower = datetime.now(UTC).isoformat(), below["RootFS"]["Layers"]
    labels = {**(below["Config"].get("Labels") or {}), f"{LABEL}.layer": layer.kind}
    # The engine does not say which steps of an image's history made a layer, so that cannot be carried over.
    history = [{"created": below["Created"], "comment": f"see the history of {below['Id'][:19]}"}] * len(lower)
    return {
        "architecture": below["Architecture"],
        "variant": below.get("Variant", ""),
        "os": below["Os"],
        "created": now,
        "config": {**below["Config"], "Labels": labels},
        "rootfs": {"type": "layers", "diff_ids": [*lower, content_hash]},
        "history": [*history, {"created": now, "created_by": f"uv pip install  # {layer.title}"}],
    }


def _members(root: Path) -> Iterator[tuple[bytes, int, Path | None]]:
    """The header and size of each folder and file, and the path of each file. Wheels hold no links."""
    start = len(str(root)) + 1
    for folder, folders, files in os.walk(root):
        for path in (f"{folder}/{name}" for name in (*folders, *files)):
            status = os.lstat(path)
            mode, time = 0o755 if status.st_mode & stat.S_IXUSR else 0o644, int(status.st_mtime)
            if stat.S_ISDIR(status.st_mode):
                yield _header(path[start:], 0, mode, time, tarfile.DIRTYPE), 0, None
            else:
                yield _header(path[start:], status.st_size, mode, time), status.st_size, Path(path)


def _packed(members: Iterable[tuple[bytes, int, Path | None]]) -> Iterator[bytes]:
    for header, size, path in members:
        yield header
        if path:
            with path.open("rb", buffering=0) as file:
                while data := file.read(min(size, _CHUNK)):
                    yield data
            path.unlink()
            yield _padding(size)


def _in_chunks(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Each costs a request's framing and three system calls, and most files are small."""
    held: list[bytes] = []
    size = 0
    for piece in pieces:
        held.append(piece)
        if (size := size + len(piece)) >= _CHUNK:
            yield b"".join(held)
            held, size = [], 0
    if size:
        yield b"".join(held)


def _json_member(name: str, value: object) -> bytes:
    content = json.dumps(value).encode()
    return _header(name, len(content)) + content + _padding(len(content))


def _header(name: str, size: int, mode: int = 0o644, time: int = 0, kind: bytes = tarfile.REGTYPE) -> bytes:
    """Owned by root. Bytecode is valid only while its source keeps its `time`."""
    member = tarfile.TarInfo(name)
    member.size, member.mode, member.mtime, member.type = size, mode, time, kind
    return member.tobuf(tarfile.GNU_FORMAT)


def _padding(size: int) -> bytes:
    return bytes(-size % tarfile.BLOCKSIZE)
