"""Writes files atomically, and locates the cache directory."""

import os
import uuid
from pathlib import Path

import platformdirs

# The name is specific because DLC_MATRIX_CACHE may be a directory in which the user already has "logs".
BUILD_LOGS = "dlc-matrix-logs"


def write_atomically(path: Path, content: str | bytes, *, keep_mode: bool = False) -> None:
    """Replace the file in one step, so that no reader sees it partly written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}")
    try:
        temporary.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        if keep_mode:
            temporary.chmod(path.stat().st_mode & 0o7777)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def cache_directory(name: str, cache: Path | None = None) -> Path:
    """Return a subdirectory of `cache` or of the user's cache, creating it if necessary."""
    root = cache or os.environ.get("DLC_MATRIX_CACHE") or platformdirs.user_cache_dir("dlc-matrix")
    directory = Path(root).absolute() / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory
