"""Reads uv's settings: sources, workspaces, indexes, constraints and overrides."""

import os
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.host.indexes import add_login
from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, as_list, read_optional_toml, strings_at, table_at
from dlc_matrix.projects.model import PackageSource, Undeclared

# These change what uv would install. The value is the nearest thing that a matrix has.
_NOT_APPLIED = {
    "exclude-newer": "as-of",
    "exclude-newer-package": "as-of",
    "resolution": "resolution",
    "no-build-isolation": "build-isolation = false for each package",
    "extra-build-dependencies": "build-isolation = false for each package",
    "torch-backend": "cuda",
    **dict.fromkeys(("prerelease", "dependency-metadata", "build-constraint-dependencies", "no-index"), ""),
    **dict.fromkeys(("no-binary", "no-binary-package", "config-settings", "extra-build-variables"), ""),
}
_DEFAULT_INDEX_VARIABLES = ("UV_DEFAULT_INDEX", "UV_INDEX_URL", "PIP_INDEX_URL")


def settings_in(root: Path, folder: Path) -> Table:
    """Return [tool.uv], with the uv.toml beside it taking precedence."""
    table = table_at(read_optional_toml(root, folder / "pyproject.toml"), "tool", "uv")
    own = read_optional_toml(root, folder / "uv.toml")
    return {**table, **own, "index": [*own.get("index", ()), *table.get("index", ())]}


def workspace_root(root: Path, folder: Path) -> Path:
    """Return the root of the workspace that the folder is a member of, or else the folder."""
    for parent in folder.parents:
        if parent.is_relative_to(root) and folder in _members(root, parent):
            return parent
    return folder


def _members(root: Path, folder: Path) -> list[Path]:
    workspace = table_at(settings_in(root, folder), "workspace")

    def matching(key: str) -> set[Path]:
        patterns = [pattern for pattern in map(os.path.normpath, strings_at(workspace, key)) if pattern[0] != "/"]
        return {Path(os.path.normpath(path)) for glob in patterns if glob != "." for path in folder.glob(glob)}

    return [folder, *sorted(matching("members") - matching("exclude"))]


def package_sources(into: Collector, folder: Path) -> Iterator[PackageSource]:
    """Yield the folder's own sources, and those of its workspace for the other packages."""
    top = workspace_root(into.root, folder)
    own, shared = settings_in(into.root, folder), settings_in(into.root, top)
    indexes = {index.get("name"): index for index in [*shared["index"], *own["index"]]}
    entries = {
        canonicalize_name(name): (base, value)
        for base, settings in ((top, shared), (folder, own))
        for name, value in table_at(settings, "sources").items()
    }
    for name, (base, value) in entries.items():
        for entry in as_list(value):
            source = PackageSource(name, entry.get("marker"), entry.get("extra"), entry.get("group"))
            if "index" in entry:
                index = indexes.get(entry["index"], {})
                address = index and add_login(index["url"], entry["index"], os.environ)
                yield source._replace(
                    index_name=entry["index"], address=address or "", flat=index.get("format") == "flat"
                )
            elif "path" in entry:
                path = os.path.normpath(base / entry["path"])
                editable, install = entry.get("editable", False), entry.get("package", True)
                yield source._replace(address=os.path.relpath(path, folder), editable=editable, install=install)
            elif entry.get("workspace"):
                member = _find_member(into.root, top, name)
                yield source._replace(address=os.path.relpath(member, folder) if member else "", editable=True)
            elif "workspace" not in entry:
                yield source._replace(address=remote_address(entry))


def remote_address(entry: Table) -> str:
    """Return the address in a table with `git` or `url`. uv, Poetry, Pipenv and pixi write these alike."""
    if "git" in entry:
        revision = next((entry[key] for key in ("rev", "tag", "branch", "ref") if entry.get(key)), None)
        address = "git+" + entry["git"].removeprefix("git+") + (f"@{revision}" if revision else "")
    elif "url" in entry:
        address = entry["url"]
    else:
        raise Undeclared(f"a source has {', '.join(entry) or 'no keys'}, but needs git, url, path, workspace or index")
    return f"{address}#subdirectory={entry['subdirectory']}" if entry.get("subdirectory") else str(address)


def _find_member(root: Path, top: Path, name: str) -> Path | None:
    for member in _members(root, top):
        project = table_at(read_optional_toml(root, member / "pyproject.toml"), "project")
        if canonicalize_name(project.get("name", "")) == name:
            return member
    return None


def apply_settings(into: Collector, settings: Table, origin: str) -> None:
    """Apply all but the lists of requirements, which need the sources."""
    into.excluded += [canonicalize_name(n) for n in settings.get("exclude-dependencies", ()) if isinstance(n, str)]
    into.unisolated += map(canonicalize_name, strings_at(settings, "no-build-isolation-package"))
    _apply_indexes(into, {**settings, **table_at(settings, "pip")}, origin)
    for key, instead in _NOT_APPLIED.items():
        if settings.get(key):
            into.warn(origin, f"uv's {key} is not applied" + (f"; the matrix can set {instead}" if instead else ""))
    for key in ("override-dependencies", "exclude-dependencies"):
        if not all(isinstance(entry, str) for entry in settings.get(key, ())):
            into.warn(origin, f"the entries of uv's {key} that are limited to one package are not applied")


def _apply_indexes(into: Collector, settings: Table, origin: str) -> None:
    searched = IndexRole.EXTRA if settings.get("index-strategy") == "unsafe-best-match" else IndexRole.FIRST
    indexes = [*settings["index"], *({"url": url} for url in strings_at(settings, "extra-index-url"))]
    indexes += [{"url": url, "format": "flat"} for url in strings_at(settings, "find-links")]
    if "index-url" in settings:
        indexes.append({"url": settings["index-url"], "default": True})
    for index in indexes:
        address = add_login(index["url"], index.get("name", ""), os.environ)
        if index.get("explicit"):
            continue
        if not index.get("default"):
            into.add_index(IndexRole.LINKS if index.get("format") == "flat" else searched, address, origin)
        elif not any(map(os.environ.get, _DEFAULT_INDEX_VARIABLES)):  # uv's variables take precedence over its files
            into.add_index(IndexRole.DEFAULT, address, origin)
    for host in strings_at(settings, "allow-insecure-host"):
        into.indexes[IndexRole.TRUSTED.key(host)] = host
