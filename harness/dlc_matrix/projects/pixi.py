"""Reads pixi's dependencies and features, from pixi.toml and pyproject.toml."""

from collections.abc import Iterator
from pathlib import Path

from packaging.utils import canonicalize_name

from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects import conda, pipenv, pyproject
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, get_strings, get_table, read_optional_toml
from dlc_matrix.projects.model import Source

FILE = "pixi.toml"
_DEFAULT = "default"


def _read_features(root: Path, path: Path) -> dict[str, Table]:
    document = read_optional_toml(root, path)
    manifest = document if path.name == FILE else get_table(document, "tool", "pixi")
    features = {_DEFAULT: manifest, **get_table(manifest, "feature")}
    keys = {"dependencies", "pypi-dependencies", "target"}
    return {name: feature for name, feature in features.items() if feature.keys() & keys}


def find(root: Path) -> Iterator[Source]:
    for file in (FILE, pyproject.FILE):
        for name in _read_features(root, root / file):
            entry = FILE if (file, name) == (FILE, _DEFAULT) else f"{file}:{name}"
            yield Source(entry, "" if name == _DEFAULT else canonicalize_name(name))


def read(collector: Collector, path: Path, selector: str) -> bool:
    feature = (
        _read_features(collector.root, path).get(selector or _DEFAULT) if path.name in (FILE, pyproject.FILE) else None
    )
    if feature is None:
        return False
    origin = collector.get_name(path) + (f":{selector}" if selector else "")
    targets = ("unix", "linux", "linux-64" if collector.interpreter.platform == "x86_64" else "linux-aarch64")
    tables = [feature, *(get_table(feature, "target", target) for target in targets)]

    def merged(*keys: str) -> Table:
        return {name: value for table in tables for name, value in get_table(table, *keys).items()}

    def entries(key: str) -> dict[str, Table]:
        return {name: {"version": value} if isinstance(value, str) else value for name, value in merged(key).items()}

    specs = [
        f"{name} {entry.get('version', '*')} {entry.get('build', '')}"
        for name, entry in entries("dependencies").items()
    ]
    conda.add_specs(collector, specs, origin)
    for name, entry in entries("pypi-dependencies").items():
        pipenv.add_table(collector, name, entry, path.parent, origin)
        if "index" in entry:
            collector.add_source(canonicalize_name(name), name, entry["index"], origin)
    options = get_table(feature, "pypi-options")
    if "index-url" in options:
        collector.add_index(IndexRole.DEFAULT, options["index-url"], origin)
    for address in get_strings(options, "extra-index-urls"):
        collector.add_index(IndexRole.FIRST, address, origin)
    for key in sorted(options.keys() - {"index-url", "extra-index-urls"}):
        collector.warn(origin, f"pixi's {key} is not applied")
    return True
