"""Reads single files of a published wheel, with range requests if the server allows them.

A source archive is read for a release that has no wheel. Nothing is unpacked to disk or run.
"""

import contextlib
import io
import re
import tarfile
import threading
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import requests
import urllib3
from pypi_simple import DistributionPackage
from remotezip import RemoteFetcher, RemoteZip, RemoteZipError

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import mask_logins
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.symbols.cache import Cache
from dlc_matrix.symbols.source import find_listed_exports
from dlc_matrix.util.concurrency import Cancellation

_TIMEOUT = 30
_MAX_DOWNLOAD = 100 * 2**20
_MAX_FILE_SIZE = 8 * 2**20
_MAX_UNPACKED = 1024 * 2**20
_READABLE = (".py", ".pyi", ".dist-info/METADATA", "PKG-INFO")
_BINARIES = (".so", ".pyd", ".pyc")
_COMPILED = (*_BINARIES, ".pyx", ".cpp", ".c")
_WHEEL_PREFIX = re.compile(r"^[^/]+\.data/(?:pure|plat)lib/")
_SDIST_PREFIX = re.compile(r"^[^/]+/(?:(?:src|python|lib)/)?")

# For each path as it would be installed: its name in the archive, if that differs, its checksum and its size.
Listing = dict[str, tuple[str, int, int]]


class UnreadableError(Exception):
    """The archive is damaged or too large."""


class _Fetcher(RemoteFetcher):
    """Saves a request if the index has given the file's size."""

    def __init__(self, size: int | None, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]
        self._size = size

    def get_file_size(self) -> int:
        return self._size or int(super().get_file_size())  # type: ignore[no-untyped-call]


class Archive:
    """Several threads may share it."""

    def __init__(
        self, file: DistributionPackage, session: requests.Session, cache: Cache, cancellation: Cancellation
    ) -> None:
        self.key = (file.filename, file.digests.get("sha256") or mask_logins(file.url))
        self.is_wheel = file.filename.endswith(".whl")
        # In Python 2, `from sibling import *` needs no dot.
        self.is_for_python3 = bool(re.search(r"[-.](py3|cp3\d+)-", file.filename))
        self._file = file
        self._session = session
        self._cache = cache
        self._cancellation = cancellation
        self._lock = threading.RLock()
        self._zip: zipfile.ZipFile | None = None
        self._known_listing: Listing | None = None
        self._names: tuple[set[str], set[str]] | None = None
        self._unpacked: dict[str, bytes] | None = None

    def has_file(self, path: str) -> bool:
        return path in self._listing

    def has_directory(self, path: str) -> bool:
        return path in self._list_names()[0]

    def has_compiled_module(self, path: str) -> bool:
        return not self._list_names()[1].isdisjoint((path, f"{path}/__init__"))

    def list_files(self, directory: str) -> list[str]:
        prefix = f"{directory}/"
        return [path for path in self._listing if path.startswith(prefix)]

    def list_top_level_modules(self) -> list[str]:
        names = {re.split(r"[/.]", path)[0] for path in self._listing if not path.endswith("/METADATA")}
        return sorted(filter(str.isidentifier, names))

    def read_metadata(self) -> bytes:
        paths = (path for path in self._listing if re.fullmatch(r"[^/]+\.dist-info/METADATA|PKG-INFO", path))
        return next(map(self.read, paths), b"")

    def read(self, path: str) -> bytes:
        member, _, size = self._listing[path]
        if size > _MAX_FILE_SIZE:
            raise UnreadableError(f"{path} is larger than {_MAX_FILE_SIZE // 2**20} MiB")
        content = self._cache.load(self._get_file_key(path), bytes)
        if content is None:
            with self._lock, self._reading():
                content = self._open_zip().read(member or path) if self.is_wheel else self._unpack()[path]
            self._cache.store(self._get_file_key(path), content)
        return content

    def list_exports(self) -> dict[str, list[str]]:
        """Return the literal `__all__` of every file. This downloads the whole archive."""
        key = ("exports", *self.key)
        with self._lock, self._reading():
            exports = self._cache.load(key, dict[str, list[str]])
            if exports is None:
                exports = {path: find_listed_exports(content) for path, content in self._unpack().items()}
                self._cache.store(key, exports)
        return exports

    def close(self) -> None:
        """Free the memory that an open archive takes. It can still be read afterwards."""
        with self._lock:
            self._zip = self._unpacked = None

    def _get_file_key(self, path: str) -> tuple[object, ...]:
        # A file that several releases share is fetched once.
        return ("file", path, *self._listing[path][1:])

    @property
    def _listing(self) -> Listing:
        with self._lock:
            if self._known_listing is None:
                self._known_listing = self._cache.load(("listing", *self.key), Listing)
            if self._known_listing is None:
                with self._reading():
                    self._known_listing = self._list_wheel() if self.is_wheel else self._list_sdist()
                self._cache.store(("listing", *self.key), self._known_listing)
            return self._known_listing

    def _list_names(self) -> tuple[set[str], set[str]]:
        """Return the directories, and the paths of the compiled modules without their suffixes."""
        if self._names is None:
            directories = {path.rpartition("/")[0] for path in self._listing}
            parents = {path[: slash.start()] for path in directories for slash in re.finditer("/", path)}
            compiled = {re.sub(r"\.[^/]*$", "", path) for path in self._listing if path.endswith(_COMPILED)}
            self._names = (directories | parents, compiled)
        return self._names

    def _list_wheel(self) -> Listing:
        listing = {}
        for member in self._open_zip().infolist():
            if member.filename.endswith((*_READABLE, *_BINARIES)):
                path = _WHEEL_PREFIX.sub("", member.filename)
                listing[path] = ("" if path == member.filename else member.filename, member.CRC, member.file_size)
        return listing

    def _list_sdist(self) -> Listing:
        return {path: ("", zlib.crc32(content), len(content)) for path, content in self._unpack().items()}

    def _open_zip(self) -> zipfile.ZipFile:
        if self._zip is None:
            try:
                self._zip = RemoteZip(
                    self._file.url,
                    session=self._session,
                    fetcher=partial(_Fetcher, self._file.size),
                    support_suffix_range=False,
                    timeout=_TIMEOUT,
                    allow_redirects=True,
                    headers={"Accept-Encoding": "identity"},
                )
            except (RemoteZipError, zipfile.BadZipFile):
                self._zip = zipfile.ZipFile(self._download())
        return self._zip

    def _unpack(self) -> dict[str, bytes]:
        """Return the content of each source file. A compiled module's content is empty."""
        if self._unpacked is None:
            prefix = _WHEEL_PREFIX if self.is_wheel else _SDIST_PREFIX
            files, total = {}, 0
            is_zip = self._file.filename.endswith((".whl", ".zip"))
            for name, size, read in _list_members(self._download(), is_zip=is_zip):
                total += size
                if total > _MAX_UNPACKED:
                    raise UnreadableError(f"{self._file.filename} unpacks to more than {_MAX_UNPACKED // 2**20} MiB")
                if name.endswith(_COMPILED):
                    files[prefix.sub("", name)] = b""
                elif name.endswith(_READABLE):
                    files[prefix.sub("", name)] = read(_MAX_FILE_SIZE + 1)
            self._unpacked = files
        return self._unpacked

    def _download(self) -> io.BytesIO:
        too_large = UnreadableError(
            f"{self._file.filename} is larger than {_MAX_DOWNLOAD // 2**20} MiB, and cannot be read in parts"
        )
        if (self._file.size or 0) > _MAX_DOWNLOAD:
            raise too_large
        content = io.BytesIO()
        with self._session.get(self._file.url, stream=True, timeout=_TIMEOUT) as response:
            response.raise_for_status()
            if int(response.headers.get("Content-Length", 0)) > _MAX_DOWNLOAD:
                raise too_large
            for chunk in response.iter_content(2**20):
                self._cancellation.check()
                content.write(chunk)
                if content.tell() > _MAX_DOWNLOAD:
                    raise too_large
        content.seek(0)
        return content

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        self._cancellation.check()
        try:
            yield
        except (requests.RequestException, urllib3.exceptions.HTTPError, RemoteZipError) as error:
            message = f"cannot download {self._file.url}; check the network and the credentials\n{error}"
            raise HostError(ReasonCode.NO_INDEX, mask_logins(message)) from None
        except (zipfile.BadZipFile, tarfile.TarError, zlib.error, EOFError, OSError, KeyError, RuntimeError) as error:
            raise UnreadableError(f"{self._file.filename} is damaged: {error}") from None


def _list_members(content: io.BytesIO, *, is_zip: bool) -> Iterator[tuple[str, int, Callable[[int], bytes]]]:
    """Yield the name and size of each file, and a function that reads up to some number of its bytes."""
    if is_zip:
        with zipfile.ZipFile(content) as zipped:
            for entry in zipped.infolist():
                with zipped.open(entry) as stream:
                    yield entry.filename, entry.file_size, stream.read
    else:
        with tarfile.open(fileobj=content) as tar:
            for member in tar:
                if member.isfile() and (file := tar.extractfile(member)):
                    yield member.name, member.size, file.read
