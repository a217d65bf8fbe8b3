"""Turns the archive of `docker save` into an OCI layout. Apptainer would compress each layer of the archive."""

import hashlib
import io
import json
import posixpath
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import IO

from dlc_matrix.runtimes.streams import open_tar_stream

_TYPE = "application/vnd.oci.image."
# Docker's containerd store keeps a layer as it was pulled. The keys are the first bytes of each format.
_COMPRESSIONS = {b"\x1f\x8b": "+gzip", b"\x28\xb5\x2f\xfd": "+zstd"}


def write_layout(archive: Iterable[bytes], directory: Path) -> None:
    blobs = directory / "blobs/sha256"
    blobs.mkdir(parents=True)
    files: dict[str, Path] = {}
    links: dict[str, str] = {}  # a layer that occurs twice is stored once
    with open_tar_stream(archive) as tar:
        for member in tar:
            if member.issym():
                links[member.name] = posixpath.normpath(posixpath.join(member.name, "..", member.linkname))
            elif member.isfile() and (content := tar.extractfile(member)):
                files[member.name] = _store(content, blobs)

    [image] = json.loads(files["manifest.json"].read_bytes())
    layers = [files[links.get(name, name)] for name in image["Layers"]]
    manifest = {
        "schemaVersion": 2,
        "mediaType": f"{_TYPE}manifest.v1+json",
        "config": _describe(files[image["Config"]], "config.v1+json"),
        "layers": [_describe(layer, f"layer.v1.tar{_find_compression(layer)}") for layer in layers],
    }
    stored = _store(io.BytesIO(json.dumps(manifest).encode()), blobs)
    index = {"schemaVersion": 2, "manifests": [_describe(stored, "manifest.v1+json")]}
    (directory / "index.json").write_text(json.dumps(index))
    (directory / "oci-layout").write_text(json.dumps({"imageLayoutVersion": "1.0.0"}))


def _store(content: IO[bytes], blobs: Path) -> Path:
    with (blobs / "new").open("w+b") as file:
        shutil.copyfileobj(content, file, 2**20)
        file.seek(0)
        name = hashlib.file_digest(file, "sha256").hexdigest()
    return (blobs / "new").replace(blobs / name)


def _describe(blob: Path, kind: str) -> dict[str, object]:
    return {"mediaType": _TYPE + kind, "digest": f"sha256:{blob.name}", "size": blob.stat().st_size}


def _find_compression(layer: Path) -> str:
    with layer.open("rb") as file:
        start = file.read(4)
    return next((suffix for magic, suffix in _COMPRESSIONS.items() if start.startswith(magic)), "")
