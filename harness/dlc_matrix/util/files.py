"""Files that are never seen half-written, and the cache folder."""

import os
import uuid
from pathlib import Path

import platformdirs

# Not just "logs", because the cache may be in a folder where the user has one.
BUILD_LOGS = "dlc-matrix-logs"


def write_atomically(path: Path, content: str | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def cache_directory(name: str) -> Path:
    root = os.environ.get("DLC_MATRIX_CACHE") or platformdirs.user_cache_dir("dlc-matrix")
    folder = Path(root).absolute() / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder
