"""What only an engine can tell of an image, kept in the registry as a tiny image for machines that have none."""

import dataclasses
import io
import json
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.model import LABEL
from dlc_matrix.images.inspection import Facts
from dlc_matrix.images.layers import REPOSITORY
from dlc_matrix.images.registry import Registry
from dlc_matrix.util.text import digest

_FILE = "note.json"

Note = dict[str, Any]


def tag_for_id(reference: str) -> str:
    return f"{REPOSITORY}:note-{digest('id', reference)}"


def tag_for_facts(reference: str) -> str:
    # A release whose facts have other fields looks for another note.
    return f"{REPOSITORY}:note-{digest([field.name for field in dataclasses.fields(Facts)], reference)}"


def read_note(layer: bytes | None) -> Note | None:
    try:
        with tarfile.open(fileobj=io.BytesIO(layer or b"")) as tar:
            return dict(json.load(tar.extractfile(_FILE) or io.BytesIO()))
    except (tarfile.TarError, KeyError, ValueError, TypeError):
        return None


def push_note(engine: ContainerEngine, registry: Registry, tag: str, note: Note) -> None:
    with tempfile.TemporaryDirectory(prefix="dlc-matrix-") as scratch:
        content, archive = json.dumps(note).encode(), Path(scratch, "note.tar")
        with tarfile.open(archive, mode="w") as tar:
            member = tarfile.TarInfo(_FILE)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
        engine.import_image(archive, tag, [f"LABEL {LABEL}.layer=note"])
    try:
        registry.push(tag, lambda line: None)
    finally:
        engine.remove_image(tag)
