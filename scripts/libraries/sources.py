"""The libraries to try, and a git repository of each one's source distribution."""

import re
import shutil
import subprocess
import tempfile
import tomllib
from dataclasses import dataclass
from pathlib import Path

import requests
from packaging.version import Version
from pypi_simple import DigestMismatchError, NoSuchProjectError, PyPISimple

from dlc_matrix.host.network import Network, mask_logins

_TIMEOUT = 120
_GIT = ["git", "-c", "user.name=Trial", "-c", "user.email=trial@example.invalid", "-c", "commit.gpgsign=false"]


class TrialError(Exception):
    """A library could not be tried. The other libraries still are."""


@dataclass(frozen=True)
class Library:
    name: str
    version: str
    test: str | None  # None runs the whole suite

    def __str__(self) -> str:
        return f"{self.name}-{self.version}"


def listed_libraries() -> dict[str, Library]:
    table = tomllib.loads(Path(__file__).with_name("libraries.toml").read_text(encoding="utf-8"))
    return {name: Library(name, **fields) for name, fields in table.items()}


def parse_library(text: str) -> Library:
    """Read `NAME[==VERSION][:TEST]`. A listed library supplies the parts that are left out."""
    listed = listed_libraries()
    parts = re.fullmatch(r"(?P<name>\w[\w.-]*)(?:==(?P<version>\w[\w.!+-]*))?(?::(?P<test>.+))?", text)
    if not parts or not (parts["version"] or parts["name"] in listed):
        raise ValueError(f"{text!r} is not one of {', '.join(listed)}; name another as NAME==VERSION[:TEST]")
    default = listed.get(parts["name"], Library(parts["name"], "", None))
    version = str(Version(parts["version"] or default.version))
    return Library(default.name, version, parts["test"] or default.test)


def download(library: Library, directory: Path) -> Path:
    """Fetch the source distribution from the user's index, unless an earlier run left it in the directory."""
    for suffix in (".tar.gz", ".zip"):
        if (archive := directory / f"{library}{suffix}").exists():
            return archive
    network = Network.from_environment(Path.cwd())
    try:
        with PyPISimple(network.default_index) as index:
            index.s.verify = str(network.certificates) if network.certificates else True
            for file in index.get_project_page(library.name, _TIMEOUT).packages:
                if file.package_type == "sdist" and file.version == library.version:
                    archive = directory / f"{library}{'.zip' if file.filename.endswith('.zip') else '.tar.gz'}"
                    partial = archive.with_suffix(".part")
                    index.download_package(file, partial, verify=bool(file.digests), timeout=_TIMEOUT)
                    return partial.rename(archive)
    except (requests.RequestException, NoSuchProjectError, DigestMismatchError) as error:
        raise TrialError(mask_logins(f"cannot download it: {error}")) from None
    raise TrialError("the index has no source distribution of this version")


def create_repository(library: Library, archive: Path, repository: Path) -> None:
    with tempfile.TemporaryDirectory(dir=repository.parent) as unpacked:
        if archive.suffix == ".zip":
            shutil.unpack_archive(archive, unpacked)
        else:
            shutil.unpack_archive(archive, unpacked, filter="data")
        [top] = Path(unpacked).iterdir()
        top.rename(repository)
    git(repository, "init")
    # A source distribution holds generated files, such as _version.py, that its own .gitignore names.
    git(repository, "add", "--all", "--force")
    git(repository, "commit", "--no-verify", "-m", f"Import {library}")
    git(repository, "tag", "--no-sign", f"v{library.version}")


def git(directory: Path, *arguments: str) -> None:
    finished = subprocess.run([*_GIT, *arguments], cwd=directory, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise TrialError(f"git {arguments[0]} failed: {finished.stderr.strip()}")
