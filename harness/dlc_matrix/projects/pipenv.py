"""Reads a Pipfile."""

from collections.abc import Iterator
from pathlib import Path

from packaging.markers import default_environment
from packaging.utils import canonicalize_name

from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects.collector import Collector, expand_variables
from dlc_matrix.projects.files import Table, read_optional_toml, read_toml, table_at
from dlc_matrix.projects.model import Source
from dlc_matrix.projects.uv import remote_address

FILE = "Pipfile"
_SETTINGS = ("source", "requires", "scripts", "pipenv")


def _categories(document: Table) -> dict[str, Table]:
    names = {"packages": "", "dev-packages": "dev"}
    return {names.get(key, key): table_at(document, key) for key in document if key not in _SETTINGS}


def find(root: Path) -> Iterator[Source]:
    for name, packages in _categories(read_optional_toml(root, root / FILE)).items():
        if packages:
            yield Source(f"{FILE}:{name}" if name else FILE, canonicalize_name(name))


def read(into: Collector, path: Path, selector: str) -> bool:
    if path.name != FILE:
        return False
    document, origin = read_toml(into.root, path), into.name_of(path)
    categories = {"": {}, **_categories(document)}
    name = "dev" if selector == "dev-packages" else selector
    if name not in categories:
        return False
    indexes = {source.get("name"): source["url"] for source in document.get("source", ())}
    # Pipenv searches only its first source, unless a package names another.
    for address in list(indexes.values())[:1]:
        into.add_index(IndexRole.DEFAULT, address, origin)
    for package, value in categories[name].items():
        entry = {"version": value} if isinstance(value, str) else value
        add_table(into, package, entry, path.parent, origin)
        if index := entry.get("index"):
            address = indexes[index] if index in indexes or "://" not in index else index
            into.add_source(canonicalize_name(package), index if index in indexes else package, address, origin)
    requires = table_at(document, "requires")
    if python := requires.get("python_version") or requires.get("python_full_version"):
        into.python = f"=={'.'.join(str(python).split('.')[:2])}.*"
    return True


def add_table(into: Collector, package: str, entry: Table, folder: Path, origin: str) -> None:
    """Add a requirement that is written as a table. pixi writes its PyPI dependencies in the same way."""
    text = package + (f"[{','.join(entry['extras'])}]" if entry.get("extras") else "")
    if location := entry.get("path") or entry.get("file"):
        text += f" @ {location}"
    elif entry.keys() & {"git", "url"}:
        text += f" @ {expand_variables(remote_address(entry))}"
    elif (version := entry.get("version", "*")) != "*":
        text += f"=={version}" if version[:1].isdigit() else version
    markers = [f"{key} {entry[key]}" for key in default_environment() if key in entry]
    if entry.get("markers"):
        markers.append(f"({entry['markers']})")
    if markers:
        text += f" ; {' and '.join(markers)}"
    into.add(text, origin, folder, editable=bool(location and entry.get("editable")))
