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
from dlc_matrix.projects.files import Table, get_strings, get_table, read_optional_toml, read_toml, report_malformed
from dlc_matrix.projects.metadata import read_static_metadata
from dlc_matrix.projects.model import Dependency, Metadata, PackageSource, ProjectError, Source

FILE = "pyproject.toml"
# How hatch and PDM refer to the project's directory in a requirement.
_PROJECT_FOLDER = re.compile(r"\{root(:uri|:real)?\}|(file:///?)?\$\{PROJECT_ROOT\}")


def find(root: Path) -> Iterator[Source]:
    document = read_optional_toml(root, root / FILE)
    if metadata := read_static_metadata(root, "."):
        for extra, requirements in metadata.requires.items():
            if requirements:
                yield Source(f"{FILE}[{extra}]" if extra else FILE, extra)
    for name in _get_groups(document):
        yield Source(f"{FILE}:{name}", canonicalize_name(name))


def read(collector: Collector, path: Path, selector: str) -> bool:
    """Read the project's own dependencies for "" or "[extras]", and otherwise a dependency group."""
    if path.suffix != ".toml":
        return False
    groups = _get_groups(read_toml(collector.root, path))
    if path.name == FILE and selector[:1] in ("", "["):
        metadata = collector.load_metadata(collector.get_name(path.parent))
        extras = [canonicalize_name(name) for name in re.findall(r"[\w.-]+", selector)]
        metadata.check_extras(extras)
        collector.python = collector.python or metadata.python
        add_extras(collector, path.parent, metadata, extras)
    elif canonicalize_name(selector) in map(canonicalize_name, groups):
        add_group(collector, path, selector)
    else:
        return False
    return True


def _get_groups(document: Table) -> Table:
    groups = dict(get_table(document, "dependency-groups"))
    if older := get_strings(get_table(document, "tool", "uv"), "dev-dependencies"):
        groups["dev"] = [*groups.get("dev", ()), *older]
    return groups


def add_group(collector: Collector, path: Path, group: str) -> None:
    groups = _get_groups(read_toml(collector.root, path))
    names = {canonicalize_name(name): name for name in groups}
    # PDM allows editable paths in a group, which the standard does not, so the library only checks the includes.
    includes = {name: [entry for entry in entries if isinstance(entry, dict)] for name, entries in groups.items()}
    resolve_dependency_groups(includes, group)
    pending = [canonicalize_name(group)]
    for name in pending:
        pending += [canonicalize_name(entry["include-group"]) for entry in includes[names[name]]]
    for name in dict.fromkeys(pending):
        texts = get_strings({name: [entry for entry in groups[names[name]] if not isinstance(entry, dict)]}, name)
        add_requirements(collector, path.parent, texts, f"{collector.get_name(path)}:{group}", group=name)


def add_extras(collector: Collector, directory: Path, metadata: Metadata, extras: Iterable[str]) -> None:
    """Add what a package always needs, and what these extras need."""
    for warning in metadata.warnings:
        collector.warn(metadata.origin, warning)
    pending = list(dict.fromkeys(["", *extras]))
    for extra in pending:
        if extra not in metadata.requires:
            collector.warn(metadata.origin, f'there is no extra "{extra}"')
        others = []
        for text in metadata.requires.get(extra, ()):
            requirement = _parse(text)
            if not requirement or requirement.name != metadata.name:
                others.append(text)
            # An extra may include others, as in all = ["project[a,b]"].
            elif collector.interpreter.matches(requirement.marker):
                pending += sorted(set(map(canonicalize_name, requirement.extras)).difference(pending))
        add_requirements(collector, directory, others, metadata.origin, extra=extra)


def add_requirements(
    collector: Collector, directory: Path, texts: Iterable[str], origin: str, *, extra: str = "", group: str = ""
) -> None:
    """Add requirements of the project in `directory`, each from the source that the project gives for it."""
    document = read_optional_toml(collector.root, directory / FILE)
    own_name = canonicalize_name(get_table(document, "project").get("name", ""))
    sources = [
        source
        for source in (
            *uv.list_package_sources(collector, directory),
            *poetry_tables.list_package_sources(get_table(document, "tool", "poetry")),
        )
        if canonicalize_name(source.extra or extra) == extra
        and canonicalize_name(source.group or group) == group
        and collector.interpreter.matches(source.marker, extra=extra)
    ]
    for written in texts:
        text = _PROJECT_FOLDER.sub("file:.", written)
        requirement = _parse(text)
        if requirement is None:
            requirement_files.read_line(collector, text, origin, directory / FILE)
        elif requirement.name == own_name:
            if collector.interpreter.matches(requirement.marker):
                collector.add_local(directory, requirement.extras, origin, install=False)
        elif source := next((source for source in sources if source.package == requirement.name), None):
            _add_from_source(collector, directory, requirement, source, origin)
        else:
            collector.add(text, origin, directory)


def _parse(text: str) -> Requirement | None:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        return None
    requirement.name = canonicalize_name(requirement.name)
    return requirement


def _add_from_source(
    collector: Collector, directory: Path, requirement: Requirement, source: PackageSource, origin: str
) -> None:
    name = requirement.name
    if not collector.interpreter.matches(requirement.marker):
        return
    if not source.address:
        missing = f'the index "{source.index_name}", which is not defined; define it'
        if not source.index_name:
            missing = "a workspace that has no such member beside the matrix file; move the matrix to its root"
        raise ProjectError(f"{origin}: {name} comes from {missing}")
    if source.index_name:
        collector.add(str(requirement), origin, directory)
        if source.flat:
            collector.add_index(IndexRole.LINKS, source.address, origin)
            collector.warn(origin, f'{name} may come from the default index as well as from "{source.index_name}"')
        else:
            collector.add_source(name, source.index_name, source.address, origin)
        return
    redirected = copy.copy(requirement)
    redirected.specifier, redirected.url, redirected.marker = SpecifierSet(), source.address, None
    count = len(collector.local)
    collector.add(str(redirected), origin, directory, editable=source.editable)
    collector.local[count:] = [package._replace(install=source.install) for package in collector.local[count:]]


def apply_settings(collector: Collector, directory: Path) -> None:
    """Apply the indexes, constraints and overrides that uv, Poetry and PDM use for a whole installation."""
    top = uv.find_workspace_root(collector.root, directory)
    origin = collector.get_name(top / "uv.toml" if (top / "uv.toml").is_file() else top / FILE)
    with report_malformed(origin):
        settings = uv.read_settings(collector.root, top)
        uv.apply_settings(collector, settings, origin)
        constraints = _resolve_sources(collector, top, get_strings(settings, "constraint-dependencies"), origin)
        collector.dependencies += [dependency._replace(constraint=True) for dependency in constraints]
        overrides = [entry for entry in settings.get("override-dependencies", ()) if isinstance(entry, str)]
        collector.overrides += _resolve_sources(collector, top, overrides, origin)
    origin = collector.get_name(directory / FILE)
    with report_malformed(origin):
        tools = get_table(read_optional_toml(collector.root, directory / FILE), "tool")
        poetry_tables.apply_settings(collector, get_table(tools, "poetry"), origin)
        _apply_pdm_settings(collector, directory, get_table(tools, "pdm"), origin)


def _resolve_sources(collector: Collector, directory: Path, texts: list[str], origin: str) -> list[Dependency]:
    """Return constraints or overrides with the project's sources applied, without adding them as dependencies."""
    separate = dataclasses.replace(collector, dependencies=[])
    add_requirements(separate, directory, texts, origin)
    return separate.dependencies


def _apply_pdm_settings(collector: Collector, directory: Path, pdm: Table, origin: str) -> None:
    resolution = get_table(pdm, "resolution")
    overrides = []
    for name, value in get_table(resolution, "overrides").items():
        if "://" in value:
            overrides.append(f"{name} @ {value}")
        else:
            overrides.append(f"{name}=={value}" if value[:1].isdigit() else name + value)
    collector.overrides += _resolve_sources(collector, directory, overrides, origin)
    collector.excluded += map(canonicalize_name, get_strings(resolution, "excludes"))
    for source in pdm.get("source", ()):
        name, address = source["name"], source.get("url")
        if not address:
            collector.warn(origin, f'the source "{name}" is not used, because its URL is in PDM\'s own configuration')
            continue
        searched = IndexRole.FIRST if resolution.get("respect-source-order") else IndexRole.EXTRA
        role = IndexRole.DEFAULT if name == "pypi" else searched
        collector.add_index(IndexRole.LINKS if source.get("type") == "find_links" else role, address, origin)
        for dependency in collector.dependencies if source.get("type") != "find_links" else ():
            package = dependency.requirement.name
            if any(fnmatchcase(package, pattern.lower()) for pattern in get_strings(source, "include_packages")):
                collector.add_source(package, name, address, origin)
        if source.get("exclude_packages"):
            collector.warn(origin, f'exclude_packages of the source "{name}" is not applied')
