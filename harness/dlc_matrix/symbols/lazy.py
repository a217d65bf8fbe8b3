"""Finds the names that a module serves on demand, through `__getattr__` or an object that replaces the module."""

import ast
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from dlc_matrix.symbols.archives import Archive
from dlc_matrix.symbols.classes import evaluate
from dlc_matrix.symbols.interpreter import Interpreter
from dlc_matrix.symbols.model import MADE_UP_NAME, Doubt, Finding, State
from dlc_matrix.symbols.operations import Container, is_open
from dlc_matrix.symbols.source import FunctionNode, Source, find_listed_exports, get_last_name, list_strings
from dlc_matrix.symbols.values import (
    ABSENT,
    UNKNOWN,
    Class,
    Function,
    Lookup,
    Module,
    RaisedError,
    Scope,
    first_found,
    present,
    unknown,
    unlisted,
)

# transformers' function that collects the `__all__` of every file in a directory when the package is imported.
_COLLECTOR = "define_import_structure"
# A directory with more files than this is skimmed, unless the search asks for a full reading.
_MAX_FILES = 30


@dataclass(frozen=True)
class ExportSearch:
    """Finds the file whose `__all__` has a name, among up to several thousand."""

    is_full: bool = False
    # For each name, the files in which a full reading of any release has found it.
    hints: dict[str, set[str]] = field(default_factory=dict)

    def find(self, archive: Archive, name: str, directory: str) -> tuple[str | None, bool]:
        """Return the file, and whether the directory was only skimmed."""
        paths = [path for path in archive.list_files(directory) if _is_collected(path)]
        is_skimmed = len(paths) > _MAX_FILES
        likely = [path for path in paths if not is_skimmed or self._is_likely(path, name)]
        likely.sort(key=lambda path: (-_count_shared_words(path, name), -len(path.rpartition("/")[0])))
        found = next((path for path in likely if name in find_listed_exports(archive.read(path))), None)
        if found or not (is_skimmed and self.is_full):
            return found, is_skimmed and not found
        exports = archive.list_exports()
        if found := next((path for path in paths if name in exports.get(path, ())), None):
            self.hints.setdefault(name, set()).add(found)
        return found, False

    def _is_likely(self, path: str, name: str) -> bool:
        """BertModel is likely to be in models/bert/."""
        folder = path.split("/")[-2].replace("_", "")
        bare = re.sub(r"^(TF|Flax)", "", name).replace("_", "").lower()
        return path in self.hints.get(name, ()) or bare.startswith(folder)


def _is_collected(path: str) -> bool:
    return path.endswith(".py") and not path.rpartition("/")[2].startswith(("__init__", "convert_", "modular_"))


def _count_shared_words(path: str, name: str) -> int:
    """BertConfig is more likely to be in configuration_bert.py than in modeling_bert.py."""
    return sum(word[:5].lower() in path.rpartition("/")[2] for word in re.findall(r"[A-Z][a-z]{3,}", name))


def find_replacement(source: Source) -> ast.expr | None:
    """Return what the module assigns to `sys.modules[__name__]`, or to its `__class__`."""
    for statement in reversed(source.dynamic):
        node = statement.node
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]).endswith(
            ("modules[__name__]", "modules[__name__].__class__")
        ):
            return node.value
    return None


def find_in_replacement(
    module: Module, replacement: ast.expr, name: str, find_exporter: Callable[[str], tuple[str | None, bool]]
) -> Lookup:
    directory = _find_collected_directory(module)
    arguments = _list_arguments(replacement)
    if directory:  # The collector's own result is not worth tracing.
        arguments = [ast.Name("_import_structure"), *(one for one in arguments if isinstance(one, ast.Dict))]
    values = (_evaluate(module, argument) for argument in arguments if _COLLECTOR not in ast.unparse(argument))
    tables = [value for value in values if isinstance(value, dict)]

    def list_lookups() -> Iterator[Lookup]:
        yield from (_find_in_table(module, table, name) for table in tables)
        if directory:
            path, is_skimmed = find_exporter(directory)
            exporter = path.removesuffix(".py").replace("/", ".") if path else None
            yield (
                _find_listed(module, exporter, name) if exporter else Lookup(Finding(State.ABSENT, skimmed=is_skimmed))
            )
        is_lazy_table = (tables or directory) and "lazy" in get_last_name(replacement).lower()
        kind = _evaluate(module, replacement.func if isinstance(replacement, ast.Call) else replacement)
        yield _find_in_class(module, kind, name, is_lazy_table=bool(is_lazy_table))

    return first_found(list_lookups())


def _list_arguments(node: ast.expr) -> list[ast.expr]:
    return [*node.args, *(keyword.value for keyword in node.keywords)] if isinstance(node, ast.Call) else []


def _evaluate(module: Module, node: ast.expr) -> object:
    return evaluate(node, Scope(module))


def _find_collected_directory(module: Module) -> str | None:
    if f"{_COLLECTOR}(" not in module.source.text:
        return None
    for statement in module.source.statements:
        if isinstance(statement.node, ast.Assign) and not isinstance(statement.node.value, ast.Dict):
            for node in ast.walk(statement.node):
                if isinstance(node, ast.Call) and get_last_name(node) == _COLLECTOR and node.args:
                    below = [text for text in list_strings(node.args[0]) if text != "__file__"]
                    return "/".join([*module.name.split("."), *below])
    return None


def _find_in_table(module: Module, table: dict[object, object], name: str) -> Lookup:
    """The table maps each submodule to the names that it provides."""
    lookups = [
        _find_listed(module, f"{module.name}.{key}", name)
        for key, names in table.items()
        if isinstance(names, Container) and name in names
    ]
    if name in table:
        lookups.append(present())
    # A list made from dir() has the placeholders for names that are listed elsewhere in the table.
    if is_open(table) or any(isinstance(names, Container) and UNKNOWN in names for names in table.values()):
        lookups.append(unlisted(Doubt.LAZY, f"{module.name} computes its table of lazy imports"))
    return first_found(lookups)


def _find_listed(module: Module, origin: str, name: str) -> Lookup:
    """A table can still list a name that its module has lost."""
    try:
        exporter = module.import_module(origin)
    except RaisedError:
        return present()
    lookup = exporter.get_attribute(name) if isinstance(exporter, Module) else present()
    return lookup if lookup.found or lookup.state is State.ABSENT else present()


def _find_in_class(module: Module, kind: object, name: str, *, is_lazy_table: bool) -> Lookup:
    reason = f"{module.name} replaces itself with an object that may provide any name"
    if not isinstance(kind, Class):
        return ABSENT if is_lazy_table else unknown(reason)
    members = {getattr(node, "name", None) or ast.unparse(node).partition(" ")[0]: node for node in kind.node.body}
    if not is_lazy_table and name in members:
        return present()
    getattr_node = members.get("__getattr__")
    if not isinstance(getattr_node, FunctionNode):
        return ABSENT if is_lazy_table else unlisted(Doubt.LAZY, reason)
    if not is_lazy_table:
        return unknown(reason)
    # transformers 5 serves BertTokenizerFast by dropping "Fast".
    endings = re.findall(r"""name\.endswith\(["'](\w+)["']\)""", kind.scope.module.source.get_text(getattr_node))
    ending = next((one for one in endings if name.endswith(one)), None)
    return unknown(f"{module.name} has a special rule for names that end in {ending}") if ending else ABSENT


def ask_getattr(module: Module, name: str, *, has_stub: bool) -> Lookup:
    """Trace the module's `__getattr__` with this name."""
    statement = module.source.by_name["__getattr__"][-1].node
    if isinstance(statement, ast.Assign) and isinstance(call := statement.value, ast.Call):
        if get_last_name(call) == "attach_stub" and has_stub:
            return unlisted(Doubt.LAZY, f"{module.name} loads the names in its stub")
        if get_last_name(call) == "attach" and not isinstance(_evaluate(module, call.func), Function):
            return _find_attached(module, call, name)
    function = module.get_global("__getattr__").load()
    undecided = unknown(f"{module.name} has a __getattr__ that may provide any name")
    if not isinstance(function, Function):
        return undecided
    (value, misses), (made_up, _) = (_call(function, one) for one in (name, MADE_UP_NAME))
    if value is RaisedError:
        return first_found(misses)
    # A function that may answer to any name proves nothing, unless it leads to a definition.
    is_definition = isinstance(value, Class | Function | Module) and type(value) is not type(made_up)
    return present(lambda: value) if made_up is RaisedError or is_definition else undecided


def _call(function: Function, name: str) -> tuple[object, list[Lookup]]:
    """Return the result, and the lookups in other modules that were taken to fail."""
    interpreter = Interpreter(function.scope)
    try:
        return interpreter.call_function(function, [name], {}), interpreter.misses
    except RaisedError:
        return RaisedError, interpreter.misses


def _find_attached(module: Module, call: ast.Call, name: str) -> Lookup:
    """Read the arguments of `lazy_loader.attach(__name__, submodules, submod_attrs)`."""
    values = [_evaluate(module, node) for node in _list_arguments(call)[1:]]
    if not all(isinstance(value, Container | None) for value in values):
        return unknown(f"{module.name} computes its table of lazy imports")
    return first_found(_find_in_table(module, value, name) for value in values if isinstance(value, dict))
