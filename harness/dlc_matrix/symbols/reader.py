"""Finds a symbol in one release."""

from dlc_matrix.symbols import classes
from dlc_matrix.symbols.keywords import KeywordSearch
from dlc_matrix.symbols.model import Doubt, Finding, State, Symbol
from dlc_matrix.symbols.modules import Package, PackageModule
from dlc_matrix.symbols.values import (
    ABSENT,
    Class,
    Foreign,
    Instance,
    Lookup,
    Module,
    TooComplexError,
    first_found,
    present,
    unknown,
    unlisted,
)


def find_symbol(package: Package, symbol: Symbol) -> Finding:
    """Raises UnreadableError if the archive is damaged, and HostError if it cannot be downloaded."""
    package.steps = 0
    try:
        return _find(package, symbol).finding
    except SyntaxError as error:
        return Finding(State.UNKNOWN, f"this Python cannot parse the source ({error.msg})")
    except (TooComplexError, RecursionError):
        return Finding(State.UNKNOWN, "the source takes too many steps to follow")


def _find(package: Package, symbol: Symbol) -> Lookup:
    top_level, *rest = symbol.path.split(".")
    module = package.find_module(top_level)
    if module is None:
        return ABSENT if package.archive.is_wheel else unknown(f"the source archive has no {top_level}")
    lookup = _descend(present(lambda: module), top_level, rest, symbol.keyword)
    if lookup.state is State.ABSENT and _may_be_served_by_hook(package, module, rest):
        return first_found([lookup, unlisted(Doubt.LAZY, f"{top_level} installs an import hook")])
    return lookup


def _may_be_served_by_hook(package: Package, module: PackageModule, rest: list[str]) -> bool:
    """An entry in `sys.meta_path` can provide modules that have no file."""
    parent = module.name
    for name in rest:
        if not package.find_module(f"{parent}.{name}"):
            is_in_package = package.archive.has_directory(parent.replace(".", "/"))
            is_plausible = name.islower() and is_in_package and "meta_path" in module.source.text
            return is_plausible and not (package.find_module(parent) or module).get_attribute(name).found
        parent += f".{name}"
    return False


def _descend(lookup: Lookup, path: str, rest: list[str], keyword: str | None) -> Lookup:
    """Follow the rest of a dotted path from what `lookup` found at `path`."""
    if not lookup.found or not (rest or keyword):
        return lookup
    value = lookup.load()
    if isinstance(value, Foreign):
        return unknown(f"{path} is {value.name}, which belongs to another package")
    if not rest:
        return KeywordSearch(keyword or "").find(value, path)
    name, inner = rest[0], f"{path}.{rest[0]}"
    if isinstance(value, Class | Instance):
        member = classes.find_member(value.of if isinstance(value, Instance) else value, name)
        return _descend(member, inner, rest[1:], keyword)
    if not isinstance(value, PackageModule):
        return unknown(f"the attributes of {path} are not in the source")
    submodule = value.find_submodule(name)
    if submodule is None or (keyword and len(rest) == 1):
        return _descend(value.get_attribute(name), inner, rest[1:], keyword)
    # A file can be imported by its path, whatever its package has under that name.
    in_file = _descend(present(lambda: submodule), inner, rest[1:], keyword)
    if in_file.found or (attribute := value.get_attribute(name).load()) is submodule:
        return in_file
    in_attribute = _descend(present(lambda: attribute), inner, rest[1:], keyword)
    return first_found([in_file, in_attribute]) if isinstance(attribute, Class | Instance | Module) else in_file
