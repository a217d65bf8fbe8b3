"""Keeps what has been read from an index. Published files do not change, so no entry expires."""

import contextlib
import zlib
from typing import TypeVar

import msgspec

from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest

T = TypeVar("T")

CACHE = "symbols"
_FORMAT = 1


class Cache:
    def __init__(self) -> None:
        self._root = cache_directory(CACHE) / f"format-{_FORMAT}"

    def load(self, key: tuple[object, ...], kind: type[T]) -> T | None:
        """Return None if the entry is missing or damaged."""
        name = digest(*key, length=32)
        try:
            return msgspec.msgpack.decode(zlib.decompress((self._root / name[:2] / name).read_bytes()), type=kind)
        except (OSError, zlib.error, msgspec.DecodeError):
            return None

    def store(self, key: tuple[object, ...], value: object) -> None:
        name = digest(*key, length=32)
        with contextlib.suppress(OSError):  # A full or read-only cache only costs time.
            write_atomically(self._root / name[:2] / name, zlib.compress(msgspec.msgpack.encode(value), 1))
