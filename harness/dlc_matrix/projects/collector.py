"""Gathers the requirements, indexes and settings that the readers of all formats find."""

import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.utils import canonicalize_name

from dlc_matrix.host.indexes import is_pytorch_index
from dlc_matrix.host.network import PYPI, IndexRole, mask_logins
from dlc_matrix.matrix.settings import INDEXES
from dlc_matrix.projects import pytorch
from dlc_matrix.projects.files import get_relative_name, has_build_files
from dlc_matrix.projects.markers import Interpreter
from dlc_matrix.projects.model import Dependency, LocalPackage, Metadata, ProjectError, parse_dependency
from dlc_matrix.util.text import digest, join_names

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_EXTRAS = r"(?:\[(?P<extras>[\w\s,.-]*)\])?"
_NAMED_ADDRESS = re.compile(rf"(?P<name>[A-Za-z0-9][\w.-]*)\s*{_EXTRAS}\s*@\s*(?P<address>\S.*)")
_EGG = re.compile(rf"[#&]egg=(?P<name>[A-Za-z0-9][\w.-]*?)(?:-\d[\w.]*|-dev|==[\w.]+)?{_EXTRAS}(?=&|$)")
_REMOTE = re.compile(r"(?!file:)[a-z][a-z+]*://|git\+", re.I)
_LOCAL = re.compile(r"[./~]|file:|[\w.-]+[/\\]|[^\s@]+\.(whl|zip|tar\.gz)(\[.*\])?$")
# In a conda environment, `pip freeze` prints the directory in which each conda package was built.
_CONDA_BUILD = re.compile(r"^file:///.*(conda|croot|/tmp/build/|/ci(_\w+)?/|rattler|/work(/dist/.*)?$)")
_PYPI_HOSTS = ("pypi.org", "pypi.python.org", "www.pypi.org")
_INDEX_VARIABLES = {
    **dict.fromkeys(("PIP_INDEX_URL", "UV_INDEX_URL", "UV_DEFAULT_INDEX"), IndexRole.DEFAULT),
    **dict.fromkeys(("UV_EXTRA_INDEX_URL", "UV_INDEX"), IndexRole.FIRST),
    **dict.fromkeys(("PIP_FIND_LINKS", "UV_FIND_LINKS"), IndexRole.LINKS),
    "PIP_EXTRA_INDEX_URL": IndexRole.EXTRA,
}


def expand_variables(text: str) -> str:
    """Replace each ${NAME} that is set, as pip does."""
    return _VARIABLE.sub(lambda match: os.environ.get(match[1]) or match[0], text)


@dataclass
class Collector:
    """The state that the readers add to. An `origin` is the place in the project that a message points to."""

    root: Path
    interpreter: Interpreter
    load_metadata: Callable[[str], Metadata]  # Takes a directory or a wheel, relative to the root.
    find_name: Callable[[str, str], str]  # Takes a URL and its origin, and returns the package's name.

    dependencies: list[Dependency] = field(default_factory=list)
    overrides: list[Dependency] = field(default_factory=list)
    local: list[LocalPackage] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    unisolated: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    indexes: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    from_conda_builds: list[str] = field(default_factory=list)
    python: str = ""
    cuda: str | None = None

    def get_name(self, path: Path) -> str:
        return get_relative_name(self.root, path)

    def warn(self, origin: str, message: str) -> None:
        self.warnings.append(mask_logins(f"{origin}: {message}"))

    def list_warnings(self) -> tuple[str, ...]:
        warnings = list(self.warnings)
        if self.from_conda_builds:
            warnings.append(
                f"the URLs of {join_names(dict.fromkeys(self.from_conda_builds))} are conda build directories, so "
                "these come from the index, at any version; write the file with `pip list --format=freeze` to pin them"
            )
        return tuple(dict.fromkeys(warnings))

    def add(self, text: str, origin: str, *directories: Path, constraint: bool = False, editable: bool = False) -> None:
        """Add anything that `pip install` accepts. A relative path is looked up in each of the directories in turn."""
        target, marker = _split_marker(text.strip())
        name, extras, address = _split_address(target, editable=editable)
        if address is None:
            self._add_parsed(parse_dependency(text, origin, constraint=constraint))
        elif _REMOTE.match(address) and (name or self.interpreter.matches(marker)):
            address = _as_url(address)
            parse_dependency(f"package @ {address}", origin)  # This rejects an invalid URL before it is fetched.
            name = name or self.find_name(address, origin)
            if editable:
                self.warn(origin, f"{name} is built and installed, not editable, so it has only the files in its wheel")
            self._add_parsed(parse_dependency(_join(name, extras, address, marker), origin, constraint=constraint))
        elif constraint or not self.interpreter.matches(marker):
            return
        elif name and _CONDA_BUILD.match(address) and not self._is_inside(_as_path(address)):
            self.from_conda_builds.append(name)
            self._add_parsed(parse_dependency(name, origin))
        else:
            self.add_local(self._locate(_as_path(address), directories, origin), extras, origin, editable=editable)

    def add_local(
        self, path: Path, extras: Iterable[str], origin: str, *, editable: bool = True, install: bool = True
    ) -> None:
        names = tuple(str(canonicalize_name(extra)) for extra in extras)
        self.local.append(LocalPackage(self.get_name(path), names, origin, editable, install))

    def _add_parsed(self, dependency: Dependency) -> None:
        requirement, build = pytorch.split_build(dependency.requirement)
        if build and self.interpreter.matches(requirement.marker):
            self.cuda = None  # A pinned build takes precedence over the URL of an index.
            self._note_build(build, dependency.origin)
        self.dependencies.append(dependency._replace(requirement=requirement))

    def _is_inside(self, path: Path) -> bool:
        return not self.get_name(path).startswith("..")

    def _locate(self, path: Path, directories: Iterable[Path], origin: str) -> Path:
        inside = [
            directory / path for directory in directories if self._is_inside(directory / path) and str(path)[0] != "~"
        ]
        for candidate in inside:
            if has_build_files(candidate) or (candidate.suffix == ".whl" and candidate.is_file()):
                return candidate
        if not inside:
            raise ProjectError(
                f"{origin}: {path} is outside the directory of the matrix file, so it is not copied into the cells; "
                "move the matrix file up, or depend on the package by its git URL"
            )
        if self.get_name(inside[0]) == ".":
            return inside[0]
        raise ProjectError(
            f"{origin}: {path} is neither a wheel nor a directory with a pyproject.toml or setup.py; check the path, "
            "check out the git submodule, or install it with `install`"
        )

    def _note_build(self, build: str, origin: str) -> None:
        if cuda := pytorch.build_to_cuda(build):
            self.cuda = self.cuda or cuda
        else:
            self.warn(origin, f"PyTorch's {build} build is not supported, so the cell's cuda chooses the build")

    def add_index(self, role: IndexRole, address: str, origin: str) -> None:
        """Add an index that any package may come from."""
        if role is IndexRole.LINKS and not _REMOTE.match(expand_variables(address)):
            self.warn(origin, f"the directory {address} is not searched for packages; name each wheel by its path")
        elif usable := self._usable_address(address, origin):
            self.indexes[role.key(digest(usable, length=8))] = usable
        elif _is_pypi(address) and role not in (IndexRole.DEFAULT, IndexRole.LINKS):
            self.indexes[role.key(PYPI)] = PYPI  # Its position matters if the project has other indexes.

    def add_source(self, package: str, index: str, address: str, origin: str) -> None:
        """Take one package from the named index only."""
        if usable := self._usable_address(address, origin):
            name = re.sub(r"[^a-z0-9]+", "-", index.lower()).strip("-")
            if name in INDEXES or not name or self.indexes.get(name, usable) != usable:
                name = f"project-{name}"
            self.indexes[name] = usable
            self.sources[package] = name
        elif package in pytorch.FAMILY:
            return  # The cell's `cuda` chooses the index.
        elif _is_pypi(address):
            self.sources[package] = PYPI
        else:
            self.warn(origin, f"{package} comes from the default index, and not from {address}")

    def _usable_address(self, written: str, origin: str) -> str | None:
        """Return None for PyPI and for PyTorch's indexes, which this machine may reach through a mirror."""
        address = expand_variables(written)
        if unset := _VARIABLE.findall(address):
            self.warn(origin, f"the URL of an index needs {join_names(unset)}; set that in the environment")
            address = re.sub(r"(?<=://)[^/]*\$\{[^/]*@", "", address)
        elif urlsplit(address).scheme not in ("http", "https") or re.search(r"\s", address):
            raise ProjectError(f"{origin}: the index {mask_logins(written)} is not an http or https URL")
        if mirror := pytorch.find_mirror_root(address):
            self.indexes["pytorch"] = mirror
        if mirror or is_pytorch_index(address):
            if build := pytorch.find_build_in_url(address):
                self._note_build(build, origin)
            if "/nightly" in address:
                self.warn(origin, 'PyTorch\'s nightly index is used only by cells with torch = "nightly"')
            return None
        return None if _is_pypi(address) else address

    def add_variable(self, name: str, value: str, origin: str) -> None:
        """Add an environment variable. tox and hatch choose their indexes this way."""
        if name in _INDEX_VARIABLES:
            for address in value.split():
                self.add_index(_INDEX_VARIABLES[name], re.sub(r"^[\w-]+=", "", address), origin)
        else:
            self.env[name] = value


def _is_pypi(address: str) -> bool:
    return urlsplit(expand_variables(address)).hostname in _PYPI_HOSTS


def _split_marker(text: str) -> tuple[str, str]:
    # A URL may contain a semicolon, so pip requires white space next to the one that starts a marker.
    target, *marker = re.split(r"\s;|;\s" if "://" in text else ";", text, maxsplit=1)
    return target.strip(), "".join(marker).strip()


def _split_address(target: str, *, editable: bool) -> tuple[str | None, list[str], str | None]:
    """Return the name, the extras, and the URL or path. The last is None for a package that comes from an index."""
    if match := _NAMED_ADDRESS.fullmatch(target):
        return match["name"], re.findall(r"[\w.-]+", match["extras"] or ""), match["address"]
    if not (editable or _REMOTE.match(target) or _LOCAL.match(target)):
        return None, [], None
    if match := _EGG.search(target):
        address = target[: match.start() + 1] + target[match.end() + 1 :]
        return match["name"], re.findall(r"[\w.-]+", match["extras"] or ""), address.rstrip("#&")
    address, _, extras = target.partition("[") if target.endswith("]") else (target, "", "")
    wheel = re.search(r"/([\w.]+)-[^/]+\.whl($|[?#])", unquote(address))
    return wheel[1] if wheel else None, re.findall(r"[\w.-]+", extras), address.strip()


def _as_url(address: str) -> str:
    """Convert git+git@host:owner/name to an ssh URL."""
    return re.sub(r"^git\+(?:ssh://)?([\w.-]+@[\w.-]+):(?!\d+/)/?", r"git+ssh://\1/", address)


def _as_path(address: str) -> Path:
    if address.startswith("file:"):
        address = unquote(re.sub(r"^file:(//(localhost)?)?", "", address).partition("#")[0])
    return Path(address.strip("\"'").replace("\\", "/"))


def _join(name: str, extras: list[str], address: str, marker: str) -> str:
    text = f"{name}[{','.join(extras)}] @ {address}"
    return f"{text} ; {marker}" if marker else text
