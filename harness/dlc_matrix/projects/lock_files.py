"""Reads a project's own lock file: uv.lock, poetry.lock, pylock.toml or pdm.lock."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from dlc_matrix.projects.files import Table, get_relative_name, get_table, read_toml, report_malformed
from dlc_matrix.projects.model import LockedPackage, ProjectError, ProjectLock
from dlc_matrix.projects.poetry_tables import to_specifier
from dlc_matrix.util.text import join_names


def _parse_package(
    entry: Table, markers: Iterable[str | None], python: str = "", commit: str | None = None
) -> LockedPackage:
    version = Version(entry["version"]).public if "version" in entry else None
    parsed = tuple(Marker(marker) for marker in markers if marker)
    return LockedPackage(canonicalize_name(entry["name"]), version, parsed, python, commit)


def _read_uv(document: Table) -> Iterator[LockedPackage]:
    for entry in document.get("package", ()):
        source = get_table(entry, "source")
        if not source.keys() & {"editable", "virtual", "directory", "path"}:
            commit = urlsplit(source.get("git", "")).fragment
            yield _parse_package(entry, entry.get("resolution-markers", ()), commit=commit or None)


def _read_poetry(document: Table) -> Iterator[LockedPackage]:
    for entry in document.get("package", ()):
        source, markers = get_table(entry, "source"), entry.get("markers")
        if source.get("type") in ("directory", "file"):
            continue
        if isinstance(markers, dict):  # The markers are by group, and a group without one is unconditional.
            markers = None if set(entry.get("groups", ())) - set(markers) else " or ".join(markers.values())
        if markers and "extra" in markers:
            from poetry.core.version.markers import parse_marker

            markers = str(parse_marker(markers).without_extras())
        try:
            python = to_specifier(entry.get("python-versions", "*"), [], "python")
        except ValueError:
            python = ""  # This comes from the package's own metadata, which may be malformed.
        yield _parse_package(entry, [markers], python, source.get("resolved_reference"))


def _read_pylock(document: Table) -> Iterator[LockedPackage]:
    for entry in document.get("packages", ()):
        if "directory" not in entry:
            yield _parse_package(entry, [entry.get("marker")], commit=get_table(entry, "vcs").get("commit-id"))


def _read_pdm(document: Table) -> Iterator[LockedPackage]:
    for entry in document.get("package", ()):
        if "path" not in entry:
            yield _parse_package(entry, [entry.get("marker")], commit=entry.get("revision"))


_FORMATS: dict[str, Callable[[Table], Iterator[LockedPackage]]] = {
    "uv.lock": _read_uv,
    "poetry.lock": _read_poetry,
    "pylock.toml": _read_pylock,
    "pdm.lock": _read_pdm,
}


def read_project_lock(root: Path, directories: Iterable[Path]) -> ProjectLock:
    """Read the first lock file in these directories or their parents, where a workspace keeps it."""
    searched = [
        parent for directory in directories for parent in (directory, *directory.parents) if parent.is_relative_to(root)
    ]
    for path in (directory / name for directory in searched for name in _FORMATS):
        if path.is_file():
            name = get_relative_name(root, path)
            with report_malformed(name):
                document = read_toml(root, path)
                # pylock.toml's markers can test which extras and groups are installed.
                keys = ("dependency-groups", "default-groups") + (("extras",) if path.name == "pylock.toml" else ())
                selections = frozenset(str(item) for key in keys for item in document.get(key, ()))
                return ProjectLock(name, tuple(_FORMATS[path.name](document)), selections)
    raise ProjectError(
        f'resolution = "locked" needs the project\'s own lock, but it has none of {join_names(_FORMATS)}; '
        "commit one, or remove that setting"
    )
