"""What an index lists for one package. uv resolves, but does not list."""

import contextlib
import io
import re
import tarfile
import zipfile
from collections.abc import Iterable, Iterator
from email.parser import BytesHeaderParser
from typing import Any
from urllib.parse import urlsplit

import requests
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version
from pypi_simple import DistributionPackage, NoSuchProjectError, ProjectPage, PyPISimple

from dlc_matrix.errors import HostError
from dlc_matrix.host.network import Network, make_upload_times_error, mask_logins

_TIMEOUT = 60


class _Session(requests.Session):
    def merge_environment_settings(self, *args: Any, **kwargs: Any) -> Any:
        # Or REQUESTS_CA_BUNDLE would stand over the harness's bundle, which holds that one and more.
        return {**super().merge_environment_settings(*args, **kwargs), "verify": self.verify}


class IndexListing:
    def __init__(self, name: str, network: Network, index: str | None) -> None:
        self._name = name
        self._session = _Session()
        self._files: dict[Version, list[DistributionPackage]] = {}
        addresses = [network.index_url(index)] if index else [*network.indexes.extra, network.default_index]
        for address in () if index else network.indexes.find_links:
            with _asking(address):
                self._read_links(address, network)
        # uv stops at the first index that has the package. pip, and so a requirement file, searches them all.
        for address in addresses:
            with contextlib.suppress(NoSuchProjectError), _asking(address):
                self._read(address, network)
                if not network.indexes.best_match:
                    break

    def versions(self, specifier: str, *, as_of: str | None, python: str | None = None) -> list[Version]:
        """Oldest first. Yanked ones are left out, and pre-releases unless the specifier names one."""

        def usable(file: DistributionPackage) -> bool:
            if as_of and not file.upload_time:
                raise make_upload_times_error(self._name)
            early = not (as_of and file.upload_time) or file.upload_time.date().isoformat() <= as_of
            return early and not file.is_yanked and (python is None or _allows(file.requires_python, python))

        return sorted(SpecifierSet(specifier).filter(v for v, files in self._files.items() if any(map(usable, files))))

    def pythons_with_wheels(self, version: str) -> set[str]:
        """Return the Pythons that the release has a compiled Linux wheel for, such as "3.11"."""
        names = (file.filename for file in self._files.get(Version(Version(version).public), ()))
        return {f"3.{found[1]}" for name in names if (found := re.search(r"-cp3(\d+)-[^-]+-[^-]*linux", name))}

    def releases_equal_to(self, version: Version) -> list[Version]:
        """As the index spells it, and even if it is yanked."""
        return [known for known in self._files if known == version]

    def declared_needs(self, version: str) -> list[str] | None:
        """What the source archive says that it needs, without running its setup.py. None if there is no archive."""
        archives = [file for file in self._files.get(Version(version), ()) if file.package_type == "sdist"]
        if not archives:
            return None
        with _asking(archives[0].url):
            reply = self._session.get(archives[0].url, timeout=_TIMEOUT)
            reply.raise_for_status()
        found = _metadata_files(reply.content)
        stated = BytesHeaderParser().parsebytes(found.get("PKG-INFO", b"")).get_all("Requires-Dist", [])
        return stated or list(_egg_needs(found.get("requires.txt", b"").decode(errors="replace")))

    def _read(self, address: str, network: Network) -> None:
        self._choose_certificates(address, network)
        self._add(PyPISimple(address, session=self._session).get_project_page(self._name, _TIMEOUT).packages)

    def _read_links(self, address: str, network: Network) -> None:
        self._choose_certificates(address, network)
        reply = self._session.get(address, timeout=_TIMEOUT)
        reply.raise_for_status()
        files = ProjectPage.from_html(self._name, reply.content, reply.url).packages
        self._add(file for file in files if canonicalize_name(file.project or "") == self._name)

    def _choose_certificates(self, address: str, network: Network) -> None:
        parts = urlsplit(address)
        trusted = {parts.hostname, parts.netloc.rpartition("@")[2]} & set(network.indexes.trusted_hosts)
        self._session.verify = False if trusted else str(network.certificates) if network.certificates else True

    def _add(self, files: Iterable[DistributionPackage]) -> None:
        for file in files:
            with contextlib.suppress(InvalidVersion):
                self._files.setdefault(Version(Version(file.version or "").public), []).append(file)


def _allows(requires_python: str | None, python: str) -> bool:
    try:
        return SpecifierSet(requires_python or "").contains(python)
    except InvalidSpecifier:
        return True


@contextlib.contextmanager
def _asking(address: str) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, ValueError) as error:
        message = f"{address} does not answer; check the network and login, or set indexes\n{error}"
        raise HostError("no-index", mask_logins(message)) from None


def _metadata_files(archive: bytes) -> dict[str, bytes]:
    """The shallowest of each, since an archive may hold other packages too."""

    def wanted(names: list[str]) -> list[str]:
        found = [name for name in names if name.endswith(("/PKG-INFO", ".egg-info/requires.txt"))]
        return sorted(found, key=lambda name: -name.count("/"))

    stream = io.BytesIO(archive)
    if archive.startswith(b"PK"):
        with zipfile.ZipFile(stream) as zipped:
            return {name.rpartition("/")[2]: zipped.read(name) for name in wanted(zipped.namelist())}
    with tarfile.open(fileobj=stream) as tar:
        members = ((name, tar.extractfile(name)) for name in wanted(tar.getnames()))
        return {name.rpartition("/")[2]: file.read() for name, file in members if file}


def _egg_needs(text: str) -> Iterator[str]:
    """requires.txt has its markers in headings, as [extra:condition]."""
    markers: list[str] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("["):
            extra, _, condition = line.strip("[]").partition(":")
            markers = [f"({condition})"] * bool(condition) + [f'extra == "{extra}"'] * bool(extra)
        else:
            yield f"{line}; {' and '.join(markers)}" if markers else line
