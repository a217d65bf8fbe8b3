"""Lists a package's releases on an index, which uv has no command for."""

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
from dlc_matrix.reasons import ReasonCode

_TIMEOUT = 60
_PROBE_TIMEOUT = 5


class _Session(requests.Session):
    def merge_environment_settings(self, *args: Any, **kwargs: Any) -> Any:
        # Keep REQUESTS_CA_BUNDLE from replacing the session's bundle, which already includes those certificates.
        return {**super().merge_environment_settings(*args, **kwargs), "verify": self.verify}

    def choose_certificates(self, address: str, network: Network) -> None:
        parts = urlsplit(address)
        trusted = {parts.hostname, parts.netloc.rpartition("@")[2]} & set(network.indexes.trusted_hosts)
        if trusted:
            self.verify = False
        else:
            self.verify = str(network.certificates) if network.certificates else True


def is_torch_index_reachable(index: str, network: Network) -> bool:
    """Ask once for torch's page, which takes much less time than uv's retries if the index does not answer."""
    address = f"{network.index_url(index)}/torch/"
    with _Session() as session, contextlib.suppress(requests.RequestException):
        session.choose_certificates(address, network)
        return session.get(address, timeout=_PROBE_TIMEOUT, stream=True).ok
    return False


class IndexListing:
    def __init__(self, name: str, network: Network, index: str | None) -> None:
        self._name = name
        self._session = _Session()
        self._files: dict[Version, list[DistributionPackage]] = {}
        addresses = [network.index_url(index)] if index else [*network.indexes.extra, network.default_index]
        for address in () if index else network.indexes.find_links:
            with _index_errors(address):
                self._read_links(address, network)
        # uv stops at the first index that has the package. pip searches them all, as requirements files expect.
        for address in addresses:
            with contextlib.suppress(NoSuchProjectError), _index_errors(address):
                self._read(address, network)
                if not network.indexes.best_match:
                    break

    def versions(self, specifier: str, *, as_of: str | None, python: str | None = None) -> list[Version]:
        """Return the matching releases, oldest first.

        Yanked releases are omitted, and so are pre-releases not asked for.
        """

        def is_usable(file: DistributionPackage) -> bool:
            if as_of and not file.upload_time:
                raise make_upload_times_error(self._name)
            is_old_enough = not (as_of and file.upload_time) or file.upload_time.date().isoformat() <= as_of
            return is_old_enough and not file.is_yanked and (python is None or _allows(file.requires_python, python))

        return sorted(
            SpecifierSet(specifier).filter(
                version for version, files in self._files.items() if any(map(is_usable, files))
            )
        )

    @property
    def session(self) -> requests.Session:
        """The session that can download the listed files."""
        return self._session

    def list_files(self, version: Version) -> list[DistributionPackage]:
        return [file for file in self._files.get(version, ()) if not file.is_yanked]

    def pythons_with_wheels(self, version: str) -> set[str]:
        """Return the Pythons that the release has a compiled Linux wheel for, such as "3.11"."""
        names = (file.filename for file in self._files.get(Version(Version(version).public), ()))
        return {f"3.{found[1]}" for name in names if (found := re.search(r"-cp3(\d+)-[^-]+-[^-]*linux", name))}

    def releases_equal_to(self, version: Version) -> list[Version]:
        """Return the release that equals this version, as the index spells it, even if it has been yanked."""
        return [known for known in self._files if known == version]

    def read_sdist_requirements(self, version: str) -> list[str] | None:
        """Read the requirements in a source archive's metadata, without running setup.py.

        Return None if there is none.
        """
        archives = [file for file in self._files.get(Version(version), ()) if file.package_type == "sdist"]
        if not archives:
            return None
        with _index_errors(archives[0].url):
            response = self._session.get(archives[0].url, timeout=_TIMEOUT)
            response.raise_for_status()
        found = _extract_metadata_files(response.content)
        stated = BytesHeaderParser().parsebytes(found.get("PKG-INFO", b"")).get_all("Requires-Dist", [])
        return stated or list(_parse_egg_requirements(found.get("requires.txt", b"").decode(errors="replace")))

    def _read(self, address: str, network: Network) -> None:
        self._session.choose_certificates(address, network)
        try:
            page = PyPISimple(address, session=self._session).get_project_page(self._name, _TIMEOUT)
            self._add(_share_login(file, address) for file in page.packages)
        except requests.HTTPError as error:
            # PyTorch's index answers 403 for a package that it lacks.
            if error.response is not None and error.response.status_code == 403 and network.is_on_torch_index(address):
                raise NoSuchProjectError(self._name, address) from None
            raise

    def _read_links(self, address: str, network: Network) -> None:
        self._session.choose_certificates(address, network)
        response = self._session.get(address, timeout=_TIMEOUT)
        response.raise_for_status()
        files = ProjectPage.from_html(self._name, response.content, response.url).packages
        self._add(file for file in files if canonicalize_name(file.project or "") == self._name)

    def _add(self, files: Iterable[DistributionPackage]) -> None:
        for file in files:
            with contextlib.suppress(InvalidVersion):
                self._files.setdefault(Version(Version(file.version or "").public), []).append(file)


def _share_login(file: DistributionPackage, index: str) -> DistributionPackage:
    """As pip does, send the login in an index's URL with the requests for files on the same server."""
    if "@" in index:
        server = urlsplit(index)
        prefix = f"{server.scheme}://{server.netloc.rpartition('@')[2]}/"
        if file.url.startswith(prefix):
            file.url = f"{server.scheme}://{server.netloc}/{file.url.removeprefix(prefix)}"
    return file


def _allows(requires_python: str | None, python: str) -> bool:
    try:
        return SpecifierSet(requires_python or "").contains(python)
    except InvalidSpecifier:
        return True


@contextlib.contextmanager
def _index_errors(address: str) -> Iterator[None]:
    try:
        yield
    except (requests.RequestException, ValueError) as error:
        message = f"cannot reach {address}; check the network and the credentials, or set indexes\n{error}"
        raise HostError(ReasonCode.NO_INDEX, mask_logins(message)) from None


def _extract_metadata_files(archive: bytes) -> dict[str, bytes]:
    """Return the PKG-INFO and requires.txt nearest to the archive's root. Deeper ones belong to vendored packages."""

    def select(names: list[str]) -> list[str]:
        found = [name for name in names if name.endswith(("/PKG-INFO", ".egg-info/requires.txt"))]
        return sorted(found, key=lambda name: -name.count("/"))

    stream = io.BytesIO(archive)
    if archive.startswith(b"PK"):
        with zipfile.ZipFile(stream) as zipped:
            return {name.rpartition("/")[2]: zipped.read(name) for name in select(zipped.namelist())}
    with tarfile.open(fileobj=stream) as tar:
        members = ((name, tar.extractfile(name)) for name in select(tar.getnames()))
        return {name.rpartition("/")[2]: file.read() for name, file in members if file}


def _parse_egg_requirements(text: str) -> Iterator[str]:
    """Convert requires.txt to requirements. Its markers are in section headings of the form [extra:condition]."""
    markers: list[str] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("["):
            extra, _, condition = line.strip("[]").partition(":")
            markers = []
            if condition:
                markers.append(f"({condition})")
            if extra:
                markers.append(f'extra == "{extra}"')
        else:
            yield f"{line}; {' and '.join(markers)}" if markers else line
