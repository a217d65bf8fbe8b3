"""Reads uv's settings: sources, workspaces, indexes, constraints and overrides."""

import os
from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.host.indexes import add_login
from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, as_list, get_strings, get_table, read_optional_toml
from dlc_matrix.projects.model import PackageSource, ProjectError

# These uv settings affect what is installed, but cells ignore them. Each maps to the closest matrix setting, if any.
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


def read_settings(root: Path, directory: Path) -> Table:
    """Return [tool.uv], with the uv.toml beside it taking precedence."""
    table = get_table(read_optional_toml(root, directory / "pyproject.toml"), "tool", "uv")
    own = read_optional_toml(root, directory / "uv.toml")
    return {**table, **own, "index": [*own.get("index", ()), *table.get("index", ())]}


def find_workspace_root(root: Path, directory: Path) -> Path:
    """Return the root of the workspace that the directory belongs to, or else the directory itself."""
    for parent in directory.parents:
        if parent.is_relative_to(root) and directory in _list_members(root, parent):
            return parent
    return directory


def _list_members(root: Path, directory: Path) -> list[Path]:
    workspace = get_table(read_settings(root, directory), "workspace")

    def matching(key: str) -> set[Path]:
        patterns = [pattern for pattern in map(os.path.normpath, get_strings(workspace, key)) if pattern[0] != "/"]
        return {Path(os.path.normpath(path)) for glob in patterns if glob != "." for path in directory.glob(glob)}

    return [directory, *sorted(matching("members") - matching("exclude"))]


def list_package_sources(collector: Collector, directory: Path) -> Iterator[PackageSource]:
    """Yield the directory's own sources, and those of its workspace for the other packages."""
    top = find_workspace_root(collector.root, directory)
    own, shared = read_settings(collector.root, directory), read_settings(collector.root, top)
    indexes = {index.get("name"): index for index in [*shared["index"], *own["index"]]}
    entries = {
        canonicalize_name(name): (base, value)
        for base, settings in ((top, shared), (directory, own))
        for name, value in get_table(settings, "sources").items()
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
                yield source._replace(address=os.path.relpath(path, directory), editable=editable, install=install)
            elif entry.get("workspace"):
                member = _find_member(collector.root, top, name)
                yield source._replace(address=os.path.relpath(member, directory) if member else "", editable=True)
            elif "workspace" not in entry:
                yield source._replace(address=get_remote_url(entry))


def get_remote_url(entry: Table) -> str:
    """Return the address in a table with `git` or `url`. uv, Poetry, Pipenv and pixi write these alike."""
    if "git" in entry:
        revision = next((entry[key] for key in ("rev", "tag", "branch", "ref") if entry.get(key)), None)
        address = "git+" + entry["git"].removeprefix("git+") + (f"@{revision}" if revision else "")
    elif "url" in entry:
        address = entry["url"]
    else:
        raise ProjectError(
            f"a source has {', '.join(entry) or 'no keys'}, but needs git, url, path, workspace or index"
        )
    return f"{address}#subdirectory={entry['subdirectory']}" if entry.get("subdirectory") else str(address)


def _find_member(root: Path, top: Path, name: str) -> Path | None:
    for member in _list_members(root, top):
        project = get_table(read_optional_toml(root, member / "pyproject.toml"), "project")
        if canonicalize_name(project.get("name", "")) == name:
            return member
    return None


def apply_settings(collector: Collector, settings: Table, origin: str) -> None:
    """Apply every setting except constraints and overrides, which the caller resolves against the sources."""
    collector.excluded += [
        canonicalize_name(name) for name in settings.get("exclude-dependencies", ()) if isinstance(name, str)
    ]
    collector.unisolated += map(canonicalize_name, get_strings(settings, "no-build-isolation-package"))
    _apply_indexes(collector, {**settings, **get_table(settings, "pip")}, origin)
    for key, instead in _NOT_APPLIED.items():
        if settings.get(key):
            collector.warn(
                origin, f"uv's {key} is not applied" + (f"; the matrix can set {instead}" if instead else "")
            )
    for key in ("override-dependencies", "exclude-dependencies"):
        if not all(isinstance(entry, str) for entry in settings.get(key, ())):
            collector.warn(origin, f"the entries of uv's {key} that are limited to one package are not applied")


def _apply_indexes(collector: Collector, settings: Table, origin: str) -> None:
    searched = IndexRole.EXTRA if settings.get("index-strategy") == "unsafe-best-match" else IndexRole.FIRST
    indexes = [*settings["index"], *({"url": url} for url in get_strings(settings, "extra-index-url"))]
    indexes += [{"url": url, "format": "flat"} for url in get_strings(settings, "find-links")]
    if "index-url" in settings:
        indexes.append({"url": settings["index-url"], "default": True})
    for index in indexes:
        address = add_login(index["url"], index.get("name", ""), os.environ)
        if index.get("explicit"):
            continue
        if not index.get("default"):
            collector.add_index(IndexRole.LINKS if index.get("format") == "flat" else searched, address, origin)
        # uv's environment variables take precedence over its files.
        elif not any(map(os.environ.get, _DEFAULT_INDEX_VARIABLES)):
            collector.add_index(IndexRole.DEFAULT, address, origin)
    for host in get_strings(settings, "allow-insecure-host"):
        collector.indexes[IndexRole.TRUSTED.key(host)] = host
