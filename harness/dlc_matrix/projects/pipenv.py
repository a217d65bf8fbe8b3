"""Reads a Pipfile."""

from collections.abc import Iterator
from pathlib import Path

from packaging.markers import default_environment
from packaging.utils import canonicalize_name

from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects.collector import Collector, expand_variables
from dlc_matrix.projects.files import Table, get_table, read_optional_toml, read_toml
from dlc_matrix.projects.model import Source
from dlc_matrix.projects.uv import get_remote_url

FILE = "Pipfile"
_SETTINGS = ("source", "requires", "scripts", "pipenv")


def _get_categories(document: Table) -> dict[str, Table]:
    names = {"packages": "", "dev-packages": "dev"}
    return {names.get(key, key): get_table(document, key) for key in document if key not in _SETTINGS}


def find(root: Path) -> Iterator[Source]:
    for name, packages in _get_categories(read_optional_toml(root, root / FILE)).items():
        if packages:
            yield Source(f"{FILE}:{name}" if name else FILE, canonicalize_name(name))


def read(collector: Collector, path: Path, selector: str) -> bool:
    if path.name != FILE:
        return False
    document, origin = read_toml(collector.root, path), collector.get_name(path)
    categories = {"": {}, **_get_categories(document)}
    name = "dev" if selector == "dev-packages" else selector
    if name not in categories:
        return False
    indexes = {source.get("name"): source["url"] for source in document.get("source", ())}
    # Pipenv searches only its first source, unless a package names another.
    for address in list(indexes.values())[:1]:
        collector.add_index(IndexRole.DEFAULT, address, origin)
    for package, value in categories[name].items():
        entry = {"version": value} if isinstance(value, str) else value
        add_table(collector, package, entry, path.parent, origin)
        if index := entry.get("index"):
            address = indexes[index] if index in indexes or "://" not in index else index
            collector.add_source(canonicalize_name(package), index if index in indexes else package, address, origin)
    requires = get_table(document, "requires")
    if python := requires.get("python_version") or requires.get("python_full_version"):
        collector.python = f"=={'.'.join(str(python).split('.')[:2])}.*"
    return True


def add_table(collector: Collector, package: str, entry: Table, directory: Path, origin: str) -> None:
    """Add a requirement that is written as a table. pixi writes its PyPI dependencies in the same way."""
    text = package + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
    if location := entry.get("path") or entry.get("file"):
        text += f" @ {location}"
    elif entry.keys() & {"git", "url"}:
        text += f" @ {expand_variables(get_remote_url(entry))}"
    elif (version := entry.get("version", "*")) != "*":
        text += f"=={version}" if version[:1].isdigit() else version
    markers = [f"{key} {entry[key]}" for key in default_environment() if key in entry]
    if entry.get("markers"):
        markers.append(f"({entry['markers']})")
    if markers:
        text += f" ; {' and '.join(markers)}"
    collector.add(text, origin, directory, editable=bool(location and entry.get("editable")))
