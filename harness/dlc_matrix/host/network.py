"""Describes how this machine reaches packages: indexes, certificates and proxies."""

import dataclasses
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from dlc_matrix.errors import HostError
from dlc_matrix.host.indexes import Indexes, find_conda_forge, is_pytorch_index, load_pip_options, load_user_indexes
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.util.files import cache_directory, write_atomically
from dlc_matrix.util.text import digest

PYTORCH_INDEX = "https://download.pytorch.org/whl"
# The name of the default index. In place of an address, it stands for PyPI or this machine's mirror of it.
PYPI = "pypi"
CERTIFICATE_VARIABLES = (
    "SSL_CERT_FILE",
    "REQUESTS_CA_BUNDLE",
    "CURL_CA_BUNDLE",
    "PIP_CERT",
    "GIT_SSL_CAINFO",
)
# AWS's images send telemetry from sitecustomize.py and .bashrc unless this is set.
NO_TELEMETRY = {"OPT_OUT_TRACKING": "true"}
# If COLUMNS is set, uv wraps its errors, and a build's traceback can then not be parsed.
NO_WRAPPING = {"UV_NO_WRAP": "1"}
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
_TORCH_BUILD = re.compile(r"/((?:nightly/|test/)?(?:cpu|cu\d+))/?$")
_UV_TUNING = ("UV_HTTP_TIMEOUT", "UV_HTTP_RETRIES", "UV_CONCURRENT_DOWNLOADS")
_APT_OPTIONS = re.compile(r"^Acquire::(?:https?::Proxy\S*|Check-Valid-Until|Check-Date|Retries) .*;$", re.M | re.I)

# How uv, apt, rattler and container engines report that a server cannot be reached.
UNREACHABLE = re.compile(
    r"dns error|no such host|could not resolve|failure (?:in name resolution|resolving)|failed to lookup"
    r"|connection (?:refused|reset|closed|timed out)|network is unreachable|no route to host|i/o timeout"
    r"|operation timed out|network timeout|handshake timeout|deadline exceeded|client\.timeout|server misbehaving"
    r"|error sending request|request failed after|invalid peer certificate|x509:|proxyconnect"
    r"|too ?many ?requests|bad gateway|service unavailable|gateway time-?out|500 internal server error",
    re.I,
)
# How they report that a server rejected the login.
REFUSED = re.compile(r"401 Unauthorized|403 Forbidden|valid authentication credentials", re.I)


class IndexRole(Enum):
    """How an index of the project is searched. The role is part of its key among a cell's indexes."""

    DEFAULT = PYPI  # replaces the default index
    FIRST = "first"  # comes before the default index, as uv's indexes do
    LAST = "last"  # only for packages that the default index lacks, as Poetry's supplemental sources
    EXTRA = "extra"  # competes with the default index, as pip's extra indexes do
    LINKS = "links"
    TRUSTED = "trusted"  # a host whose certificate is not checked

    def key(self, name: str) -> str:
        """Return the key for an index in this role. Names in matrix.toml have no colon, so they cannot clash."""
        return self.value if self is IndexRole.DEFAULT else f"{self.value}:{name}"

    def select(self, indexes: Mapping[str, str]) -> list[str]:
        return [address for key, address in indexes.items() if key.startswith(f"{self.value}:")]


@dataclass(frozen=True)
class Network:
    indexes: Indexes
    conda_forge: str
    certificates: Path | None
    netrc: Path | None
    proxies: Mapping[str, str]
    tuning: Mapping[str, str]  # uv's variables for timeouts, retries and concurrency
    # The URLs of the indexes that the matrix and the project define, by name.
    named: Mapping[str, str] = field(default_factory=dict)
    # A separate cache for uv, in which the default index's pages stay valid for a while, whatever its headers say.
    page_cache: Path | None = None

    @classmethod
    def from_environment(cls, project: Path) -> "Network":
        environ = os.environ
        netrc = Path(environ.get("NETRC") or Path.home() / ".netrc")
        return cls(
            load_user_indexes(environ, project),
            find_conda_forge(environ),
            _bundle_certificates(environ),
            netrc if netrc.is_file() else None,
            {name: value for name, value in environ.items() if name.lower() in _PROXY_VARIABLES},
            {name: environ[name] for name in _UV_TUNING if name in environ},
        )

    def with_indexes(self, named: Mapping[str, str]) -> "Network":
        """Return a copy in which a cell's `indexes` replace the user's, and its project's indexes are added."""
        user = self.indexes
        if PYPI in named.values():
            named = {key: self.default_index if address == PYPI else address for key, address in named.items()}
        competing = IndexRole.EXTRA.select(named)
        default, extra = named.get(PYPI, user.default), [*user.extra, *IndexRole.FIRST.select(named), *competing]
        if last := IndexRole.LAST.select(named):  # uv searches its default index last
            default, extra = last[-1], [*extra, default or _pypi_url(), *last[:-1]]
        indexes = Indexes(
            default,
            tuple(dict.fromkeys(extra)),
            tuple(dict.fromkeys([*user.trusted_hosts, *IndexRole.TRUSTED.select(named)])),
            tuple(IndexRole.LINKS.select(named)),
            best_match=bool(competing),
        )
        return dataclasses.replace(
            self,
            indexes=indexes,
            conda_forge=named.get("conda-forge", self.conda_forge),
            named={PYPI: user.default or "", **self.named, **named},
        )

    def index_url(self, index: str) -> str:
        """Return this machine's URL for an index that the lock names, such as "pytorch/cu126"."""
        name, slash, subpath = index.partition("/")
        if name == PYPI:
            return self.named.get(name) or _pypi_url()
        return self.named.get(name, PYTORCH_INDEX) + slash + subpath

    def is_on_torch_index(self, url: str) -> bool:
        """Return whether a page or file is on PyTorch's index, or on this machine's mirror of it."""
        return is_pytorch_index(url) or _strip_login(url).startswith(_strip_login(self.index_url("pytorch/")))

    def list_extra_torch_indexes(self) -> list[str]:
        """Return the user's extra indexes that are PyTorch's, by the names that the lock uses for them."""
        found = (_TORCH_BUILD.search(url) for url in self.indexes.extra if self.is_on_torch_index(url))
        return [f"pytorch/{build[1]}" for build in found if build]

    def without_extra_torch_indexes(self) -> "Network":
        extra = tuple(url for url in self.indexes.extra if not self.is_on_torch_index(url))
        return dataclasses.replace(self, indexes=dataclasses.replace(self.indexes, extra=extra))

    @property
    def default_index(self) -> str:
        return self.indexes.default or _pypi_url()

    def installer_variables(self) -> dict[str, str]:
        """Return the variables that configure uv and pip, here or in a container. They may contain passwords."""
        default = self.indexes.default or ""
        extra, hosts = " ".join(self.indexes.extra), " ".join(self.indexes.trusted_hosts)
        variables = {
            "UV_DEFAULT_INDEX": default,
            "UV_INDEX": extra,
            "UV_INSECURE_HOST": hosts,
            "UV_FIND_LINKS": ",".join(self.indexes.find_links),
            "UV_INDEX_STRATEGY": "unsafe-best-match" if self.indexes.best_match else "",
            "PIP_FIND_LINKS": " ".join(self.indexes.find_links),
            "PIP_INDEX_URL": default,
            "PIP_EXTRA_INDEX_URL": extra,
            "PIP_TRUSTED_HOST": hosts,
        }
        return {**self.proxies, **self.tuning, **{name: value for name, value in variables.items() if value}}

    def host_environment(self) -> dict[str, str]:
        """Return the environment for uv and rattler on this machine, without variables that affect resolution."""
        kept = ("UV_CACHE_DIR", "UV_NO_CACHE", "UV_OFFLINE", "UV_INDEX_STRATEGY", "UV_KEYRING_PROVIDER")
        environ = {
            name: value for name, value in os.environ.items() if name in kept or not name.startswith(("UV_", "PIP_"))
        }
        certificates = {"SSL_CERT_FILE": str(self.certificates)} if self.certificates else {}
        return {**environ, **self.installer_variables(), **certificates, **NO_WRAPPING}


def _pypi_url() -> str:
    from pypi_simple import PYPI_SIMPLE_ENDPOINT  # Slow to import.

    return PYPI_SIMPLE_ENDPOINT


def read_apt_options() -> list[str]:
    """Return the host's apt options that affect how a mirror is reached."""
    if not shutil.which("apt-config"):
        return []
    dump = subprocess.run(["apt-config", "dump"], capture_output=True, text=True, check=False).stdout
    return _APT_OPTIONS.findall(dump)


def make_upload_times_error(package: str) -> HostError:
    fix = 'use a mirror that provides them, or set as-of = "now"'
    return HostError(ReasonCode.NO_INDEX, f"as-of needs upload times, but the index gives none for {package}; {fix}")


def mask_logins(text: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "****@", text)


def _strip_login(url: str) -> str:
    return re.sub(r"(?<=://)[^/\s]+@", "", url)


def _bundle_certificates(environ: Mapping[str, str]) -> Path | None:
    """Return one file with every certificate authority that the system or any of the user's tools trusts."""
    import ssl  # Slow to import, and not needed to plan a locked matrix.

    system = ssl.get_default_verify_paths()
    paths = [system.openssl_cafile, "/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"]
    paths += [
        *(environ.get(name, "") for name in CERTIFICATE_VARIABLES),
        load_pip_options(environ).get("cert", ""),
    ]
    found: dict[bytes, None] = {}
    for path in map(Path, dict.fromkeys(paths)):
        if os.access(path, os.R_OK) and path.is_file():
            pattern = rb"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----"
            found.update(dict.fromkeys(re.findall(pattern, path.read_bytes(), re.S)))
    if not found:
        return None
    content = b"\n".join(found) + b"\n"
    bundle = cache_directory("certificates") / f"{digest(content.hex())}.pem"
    if not bundle.exists():
        write_atomically(bundle, content)
    return bundle
