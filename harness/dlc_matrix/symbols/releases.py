"""A package's releases on the user's index, and what each of them says about some symbols."""

import contextlib
import re
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from email.parser import BytesHeaderParser
from functools import cache
from importlib import resources

from packaging.utils import canonicalize_name
from packaging.version import Version
from pypi_simple import DistributionPackage
from requests.adapters import HTTPAdapter, Retry

from dlc_matrix.catalog.modules import find_provider
from dlc_matrix.host.network import Network
from dlc_matrix.locking.index import IndexListing
from dlc_matrix.symbols.archives import Archive, UnreadableError
from dlc_matrix.symbols.cache import Cache
from dlc_matrix.symbols.lazy import ExportSearch
from dlc_matrix.symbols.model import Finding, State, Symbol
from dlc_matrix.symbols.modules import Package
from dlc_matrix.symbols.reader import find_symbol
from dlc_matrix.util.concurrency import Cancellation, Once
from dlc_matrix.util.text import digest

_THREADS = 16
_SDIST_SUFFIXES = (".tar.gz", ".zip", ".tar.bz2", ".tgz")


class Releases:
    """The final releases that have not been yanked. Raises HostError if the index cannot be reached."""

    def __init__(self, name: str, network: Network, cancellation: Cancellation, index: str | None = None) -> None:
        self.name = canonicalize_name(name)
        self._network = network
        self._cancellation = cancellation
        self._cache = Cache()
        self._dependencies: Once[Archive | None] = Once()
        self._hints: dict[str, set[str]] = {}
        self._archives = self._list_archives(self.name, index)
        self.versions = list(self._archives)

    def has_wheel(self, version: Version) -> bool:
        return self._archives[version].is_wheel

    def list_top_level_modules(self) -> list[str]:
        """Return the modules that the newest wheel installs."""
        wheel = next((archive for archive in reversed(self._archives.values()) if archive.is_wheel), None)
        with contextlib.suppress(UnreadableError):
            return wheel.list_top_level_modules() if wheel else []
        return []

    def read(
        self, questions: Mapping[Version, Sequence[Symbol]], *, in_full: bool = False
    ) -> dict[Version, dict[Symbol, Finding]]:
        """Read the releases in parallel. With `in_full`, no finding is skimmed."""
        exports = ExportSearch(in_full, self._hints)
        with ThreadPoolExecutor(_THREADS) as pool:
            futures = {one: pool.submit(self._read_one, one, symbols, exports) for one, symbols in questions.items()}
            try:
                return {version: future.result() for version, future in futures.items()}
            finally:
                pool.shutdown(cancel_futures=True)

    def _read_one(self, version: Version, symbols: Sequence[Symbol], exports: ExportSearch) -> dict[Symbol, Finding]:
        archive = self._archives[version]
        key = ("findings", _hash_this_code(), *archive.key)
        stored = self._cache.load(key, dict[str, Finding]) or {}
        findings = {}
        dependencies: list[str] = []

        def open_dependency(dependent: Archive, module: str) -> Archive | None:
            dependencies.append(module)
            return self._open_dependency(dependent, module)

        package = Package(archive, open_dependency, exports)
        before = dict(stored)
        for symbol in symbols:
            self._cancellation.check()
            finding = stored.get(str(symbol))
            if finding is None or (finding.skimmed and (exports.is_full or self._has_hint(symbol))):
                try:
                    finding = find_symbol(package, symbol)
                    if not dependencies:  # An answer that rests on another package's newest release can change.
                        stored[str(symbol)] = finding
                except UnreadableError as error:  # This is not stored either, because the server may be at fault.
                    finding = Finding(State.UNKNOWN, str(error))
            findings[symbol] = finding
        archive.close()
        if stored != before:
            self._cache.store(key, stored)
        return findings

    def _has_hint(self, symbol: Symbol) -> bool:
        return any(name in self._hints for name in symbol.path.split("."))

    def _open_dependency(self, dependent: Archive, module: str) -> Archive | None:
        """Return the newest wheel of the package that provides a module, if the dependent package requires it."""
        requirements = BytesHeaderParser().parsebytes(dependent.read_metadata()).get_all("Requires-Dist", [])
        names = {canonicalize_name(found[0]) for text in requirements if (found := re.match(r"[\w.-]+", str(text)))}
        name = find_provider(module, names)
        if name is None:
            return None

        def open_newest() -> Archive | None:
            return next((one for one in reversed(self._list_archives(name, None).values()) if one.is_wheel), None)

        return self._dependencies.get(name, open_newest)

    def _list_archives(self, name: str, index: str | None) -> dict[Version, Archive]:
        listing = IndexListing(name, self._network, index)
        retries = Retry(total=2, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504))
        for scheme in ("http://", "https://"):
            listing.session.mount(scheme, HTTPAdapter(pool_maxsize=_THREADS, max_retries=retries))
        archives = {}
        for version in listing.versions("", as_of=None):
            files = [file for file in listing.list_files(version) if file.filename.endswith((".whl", *_SDIST_SUFFIXES))]
            if files and not version.is_prerelease:
                archives[version] = Archive(max(files, key=_rank), listing.session, self._cache, self._cancellation)
        return archives


def _rank(file: DistributionPackage) -> tuple[object, ...]:
    """Prefer the wheel that a Linux cell would install, for the newest Python."""
    name = file.filename
    python = re.search(r"-cp3(\d+)-", name)
    is_wheel = name.endswith(".whl")
    is_linux = name.endswith("-any.whl") or ("linux" in name and "x86_64" in name)
    return is_wheel, is_linux, "py3" in name or bool(python), int(python[1]) if python else 0, -(file.size or 0), name


@cache
def _hash_this_code() -> str:
    """A stored finding is used only by the code and the Python that made it."""
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    return digest(sys.version, *(file.read_text(encoding="utf-8") for file in files if file.name.endswith(".py")))
