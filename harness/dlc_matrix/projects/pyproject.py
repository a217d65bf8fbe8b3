"""Reads the standard tables of pyproject.toml, and applies the sources and settings that tools add to them."""

import copy
import dataclasses
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.dependency_groups import resolve_dependency_groups
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from dlc_matrix.host.network import IndexRole
from dlc_matrix.projects import poetry_tables, requirement_files, uv
from dlc_matrix.projects.collector import Collector
from dlc_matrix.projects.files import Table, read_optional_toml, read_toml, reporting_malformed, strings_at, table_at
from dlc_matrix.projects.metadata import read_static_metadata
from dlc_matrix.projects.model import Dependency, Metadata, PackageSource, Source, Undeclared

FILE = "pyproject.toml"
# How hatch and PDM write the project's folder in a requirement.
_PROJECT_FOLDER = re.compile(r"\{root(:uri|:real)?\}|(file:///?)?\$\{PROJECT_ROOT\}")


def find(root: Path) -> Iterator[Source]:
    document = read_optional_toml(root, root / FILE)
    if metadata := read_static_metadata(root, "."):
        for extra, requirements in metadata.requires.items():
            if requirements:
                yield Source(f"{FILE}[{extra}]" if extra else FILE, extra)
    for name in _groups(document):
        yield Source(f"{FILE}:{name}", canonicalize_name(name))


def read(into: Collector, path: Path, selector: str) -> bool:
    """Read the project's own dependencies for "" or "[extras]", and otherwise a dependency group."""
    if path.suffix != ".toml":
        return False
    groups = _groups(read_toml(into.root, path))
    if path.name == FILE and selector[:1] in ("", "["):
        metadata = into.load_metadata(into.name_of(path.parent))
        extras = [canonicalize_name(name) for name in re.findall(r"[\w.-]+", selector)]
        metadata.check_extras(extras)
        into.python = into.python or metadata.python
        add_extras(into, path.parent, metadata, extras)
    elif canonicalize_name(selector) in map(canonicalize_name, groups):
        add_group(into, path, selector)
    else:
        return False
    return True


def _groups(document: Table) -> Table:
    groups = dict(table_at(document, "dependency-groups"))
    if older := strings_at(table_at(document, "tool", "uv"), "dev-dependencies"):
        groups["dev"] = [*groups.get("dev", ()), *older]
    return groups


def add_group(into: Collector, path: Path, group: str) -> None:
    groups = _groups(read_toml(into.root, path))
    names = {canonicalize_name(name): name for name in groups}
    # PDM allows editable paths in a group, which the standard does not, so the library only checks the includes.
    includes = {name: [entry for entry in entries if isinstance(entry, dict)] for name, entries in groups.items()}
    resolve_dependency_groups(includes, group)
    pending = [canonicalize_name(group)]
    for name in pending:
        pending += [canonicalize_name(entry["include-group"]) for entry in includes[names[name]]]
    for name in dict.fromkeys(pending):
        texts = strings_at({name: [entry for entry in groups[names[name]] if not isinstance(entry, dict)]}, name)
        add_requirements(into, path.parent, texts, f"{into.name_of(path)}:{group}", group=name)


def add_extras(into: Collector, folder: Path, metadata: Metadata, extras: Iterable[str]) -> None:
    """Add what a package always needs, and what these extras need."""
    for warning in metadata.warnings:
        into.warn(metadata.origin, warning)
    pending = list(dict.fromkeys(["", *extras]))
    for extra in pending:
        if extra not in metadata.requires:
            into.warn(metadata.origin, f'there is no extra "{extra}"')
        others = []
        for text in metadata.requires.get(extra, ()):
            requirement = _parse(text)
            if not requirement or requirement.name != metadata.name:
                others.append(text)
            elif into.interpreter.matches(requirement.marker):  # as in all = ["project[a,b]"]
                pending += sorted(set(map(canonicalize_name, requirement.extras)).difference(pending))
        add_requirements(into, folder, others, metadata.origin, extra=extra)


def add_requirements(
    into: Collector, folder: Path, texts: Iterable[str], origin: str, *, extra: str = "", group: str = ""
) -> None:
    """Add requirements of the project in `folder`, each from the source that the project gives for it."""
    document = read_optional_toml(into.root, folder / FILE)
    own_name = canonicalize_name(table_at(document, "project").get("name", ""))
    sources = [
        source
        for source in (
            *uv.package_sources(into, folder),
            *poetry_tables.package_sources(table_at(document, "tool", "poetry")),
        )
        if canonicalize_name(source.extra or extra) == extra
        and canonicalize_name(source.group or group) == group
        and into.interpreter.matches(source.marker, extra=extra)
    ]
    for written in texts:
        text = _PROJECT_FOLDER.sub("file:.", written)
        requirement = _parse(text)
        if requirement is None:
            requirement_files.read_line(into, text, origin, folder / FILE)
        elif requirement.name == own_name:
            if into.interpreter.matches(requirement.marker):
                into.add_local(folder, requirement.extras, origin, install=False)
        elif source := next((source for source in sources if source.package == requirement.name), None):
            _add_from_source(into, folder, requirement, source, origin)
        else:
            into.add(text, origin, folder)


def _parse(text: str) -> Requirement | None:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def _add_from_source(
    into: Collector, folder: Path, requirement: Requirement, source: PackageSource, origin: str
) -> None:
    name = requirement.name
    if not into.interpreter.matches(requirement.marker):
        return
    if not source.address:
        missing = f'the index "{source.index_name}", which is not defined; define it'
        if not source.index_name:
            missing = "a workspace that has no such member beside the matrix file; move the matrix to its root"
        raise Undeclared(f"{origin}: {name} comes from {missing}")
    if source.index_name:
        into.add(str(requirement), origin, folder)
        if source.flat:
            into.add_index(IndexRole.LINKS, source.address, origin)
            into.warn(origin, f'{name} may come from the default index as well as from "{source.index_name}"')
        else:
            into.add_source(name, source.index_name, source.address, origin)
        return
    redirected = copy.copy(requirement)
    redirected.specifier, redirected.url, redirected.marker = SpecifierSet(), source.address, None
    count = len(into.local)
    into.add(str(redirected), origin, folder, editable=source.editable)
    into.local[count:] = [package._replace(install=source.install) for package in into.local[count:]]


def apply_settings(into: Collector, folder: Path) -> None:
    """Apply the indexes, constraints and overrides that uv, Poetry and PDM use for a whole installation."""
    top = uv.workspace_root(into.root, folder)
    origin = into.name_of(top / "uv.toml" if (top / "uv.toml").is_file() else top / FILE)
    with reporting_malformed(origin):
        settings = uv.settings_in(into.root, top)
        uv.apply_settings(into, settings, origin)
        constraints = _resolve_apart(into, top, strings_at(settings, "constraint-dependencies"), origin)
        into.dependencies += [dependency._replace(constraint=True) for dependency in constraints]
        overrides = [entry for entry in settings.get("override-dependencies", ()) if isinstance(entry, str)]
        into.overrides += _resolve_apart(into, top, overrides, origin)
    origin = into.name_of(folder / FILE)
    with reporting_malformed(origin):
        tools = table_at(read_optional_toml(into.root, folder / FILE), "tool")
        poetry_tables.apply_settings(into, table_at(tools, "poetry"), origin)
        _apply_pdm_settings(into, folder, table_at(tools, "pdm"), origin)


def _resolve_apart(into: Collector, folder: Path, texts: list[str], origin: str) -> list[Dependency]:
    """Apply the sources to requirements that do not ask for their packages."""
    apart = dataclasses.replace(into, dependencies=[])
    add_requirements(apart, folder, texts, origin)
    return apart.dependencies


def _apply_pdm_settings(into: Collector, folder: Path, pdm: Table, origin: str) -> None:
    resolution = table_at(pdm, "resolution")
    overrides = []
    for name, value in table_at(resolution, "overrides").items():
        operator = " @ " if "://" in value else "==" if value[:1].isdigit() else ""
        overrides.append(f"{name}{operator}{value}")
    into.overrides += _resolve_apart(into, folder, overrides, origin)
    into.excluded += map(canonicalize_name, strings_at(resolution, "excludes"))
    for source in pdm.get("source", ()):
        name, address = source["name"], source.get("url")
        if not address:
            into.warn(origin, f'the source "{name}" is not used, because its URL is in PDM\'s own configuration')
            continue
        searched = IndexRole.FIRST if resolution.get("respect-source-order") else IndexRole.EXTRA
        role = IndexRole.DEFAULT if name == "pypi" else searched
        into.add_index(IndexRole.LINKS if source.get("type") == "find_links" else role, address, origin)
        for dependency in into.dependencies if source.get("type") != "find_links" else ():
            package = dependency.requirement.name
            if any(fnmatchcase(package, pattern.lower()) for pattern in strings_at(source, "include_packages")):
                into.add_source(package, name, address, origin)
        if source.get("exclude_packages"):
            into.warn(origin, f'exclude_packages of the source "{name}" is not applied')
