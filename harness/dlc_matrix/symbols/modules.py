"""Finds a name in a module: in its statements, its star imports, its submodules, its lazy table or its stub."""

import ast
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from dlc_matrix.symbols import classes, lazy
from dlc_matrix.symbols.archives import Archive
from dlc_matrix.symbols.interpreter import Interpreter
from dlc_matrix.symbols.model import Doubt, Finding, State
from dlc_matrix.symbols.operations import Container, combine, is_open
from dlc_matrix.symbols.source import Source, Statement, get_bound_name, list_bound_names, list_strings, load_source
from dlc_matrix.symbols.values import (
    ABSENT,
    ALL_NAMES,
    UNKNOWN,
    Class,
    Foreign,
    Function,
    Lookup,
    Module,
    Opaque,
    RaisedError,
    Scope,
    TooComplexError,
    combine_overloads,
    first_found,
    present,
    unknown,
    unlisted,
)

_MAX_STEPS = 500_000
_IMPLICIT_NAMES = ("__name__", "__file__", "__doc__", "__path__", "__spec__", "__package__", "__dict__")


class Package:
    """The modules of one release. It keeps what it has worked out, so only one thread may use it."""

    def __init__(
        self, archive: Archive, open_dependency: Callable[[Archive, str], Archive | None], exports: lazy.ExportSearch
    ) -> None:
        self.archive = archive
        self.exports = exports
        self.steps = 0
        self._open_dependency = open_dependency
        self._modules: dict[str, PackageModule | None] = {}
        self._dependencies: dict[str, Package | None] = {}

    def find_module(self, name: str) -> "PackageModule | None":
        if name not in self._modules:
            base, archive = name.replace(".", "/"), self.archive
            code, stub = (
                next(filter(archive.has_file, (f"{base}/__init__{suffix}", base + suffix)), None)
                for suffix in (".py", ".pyi")
            )
            is_compiled = not code and archive.has_compiled_module(base)
            exists = code or is_compiled or archive.has_directory(base) or (stub and "." in name)
            module = PackageModule(self, name, code, stub, is_compiled=is_compiled or bool(stub and not code))
            self._modules[name] = module if exists else None
        return self._modules[name]

    def find_dependency(self, top_level: str) -> "Package | None":
        if top_level not in self._dependencies:
            archive = None if top_level in sys.stdlib_module_names else self._open_dependency(self.archive, top_level)
            self._dependencies[top_level] = Package(archive, self._open_dependency, self.exports) if archive else None
        return self._dependencies[top_level]


class PackageModule(Module):
    def __init__(self, package: Package, name: str, path: str | None, stub: str | None, *, is_compiled: bool) -> None:
        self.name = name
        self.is_stub = bool(path and path.endswith(".pyi"))
        self._package = package
        self._path = path
        self._is_compiled = is_compiled
        self._stub = PackageModule(package, name, stub, None, is_compiled=False) if stub else None
        self._source: Source | None = None
        self._written_names: dict[object, object] | None = None
        self._values: dict[tuple[str, bool], object] = {}
        self._active: set[tuple[str, str]] = set()

    @property
    def source(self) -> Source:
        # On Python 3.11, cached_property would make the threads wait for each other's downloads.
        if self._source is None:
            try:
                self._source = load_source(self._package.archive.read(self._path) if self._path else b"")
            except SyntaxError as error:
                raise SyntaxError(f"{self._path}: {error.msg}") from None
        return self._source

    def count_step(self) -> None:
        self._package.steps += 1
        if self._package.steps > _MAX_STEPS:
            raise TooComplexError

    def import_module(self, name: str) -> Module | Foreign | Opaque:
        if level := len(name) - len(name.lstrip(".")):
            name = f"{self._get_parent(level)}.{name[level:]}".strip(".")
        if module := self._package.find_module(name):
            return module
        parent = name
        while parent := parent.rpartition(".")[0]:
            if module := self._package.find_module(parent):
                if module._is_compiled or "modules[" in module.source.text:
                    return UNKNOWN  # It may register submodules that have no file.
                raise RaisedError("ModuleNotFoundError")
        return Foreign(name)

    def _get_parent(self, level: int) -> str:
        """Return the package that a relative import with this many dots starts from."""
        is_package = not self._path or self._path.rpartition("/")[2].startswith("__init__.")
        parts = self.name.split(".")
        return ".".join(parts[: len(parts) - level + is_package])

    def follow(self, value: Foreign) -> object:
        top_level, *rest = value.name.split(".")
        dependency = self._package.find_dependency(top_level)
        found: object = dependency and dependency.find_module(top_level)
        for name in rest:
            if isinstance(found, PackageModule):
                found = found.find_submodule(name) or found.get_attribute(name).load()
            else:
                return UNKNOWN
        return found or UNKNOWN

    def find_member(self, cls: Class, name: str) -> Lookup:
        return self._guard(cls.node.name, name, partial(classes.find_member, cls))

    def find_submodule(self, name: str) -> "PackageModule | None":
        return self._package.find_module(f"{self.name}.{name}")

    def get_global(self, name: str, line: int | None = None) -> Lookup:
        statements = [one for one in self.source.by_name.get(name, ()) if not one.typing_only]
        earlier = [one for one in statements if line and one.node.lineno < line]
        is_bound_again = any(name in list_bound_names(one.node) for one in statements[len(earlier) :])
        if earlier and is_bound_again:
            return present(partial(self._trace, name, [one for one in earlier if not one.fallback] or earlier))
        return self._guard("global", name, self._find_bound)

    def get_attribute(self, name: str) -> Lookup:
        submodule = self.find_submodule(name)
        if submodule and (name not in self.source.by_name or (name, False) in self._values):
            return present(partial(self._values.get, (name, False), submodule))
        lookup = self._guard("attribute", name, self._find_attribute)
        return present(lambda: submodule) if submodule and not lookup.found else lookup

    def _guard(self, kind: str, name: str, find: Callable[[str], Lookup]) -> Lookup:
        """Modules may import each other. The way back to a lookup that is in progress adds nothing to it."""
        if (kind, name) in self._active:
            return ABSENT
        self.count_step()
        self._active.add((kind, name))
        try:
            return find(name)
        finally:
            self._active.remove((kind, name))

    def _find_attribute(self, name: str) -> Lookup:
        if name in _IMPLICIT_NAMES:
            return present()
        kept = self._find_kept(name)
        lookup = kept if kept.found else first_found([kept, served := self._find_served(name)])
        if lookup.found and self._stub:
            return Lookup(lookup.finding, partial(self._load_or_use_stub, lookup, name))
        if lookup.found or lookup.state is State.ABSENT:
            return lookup
        declared = self._find_declared(name)
        if declared.found:
            return present(declared.load, from_stub=True)
        if declared.finding.from_stub and served.state is not State.UNKNOWN:
            return Lookup(replace(lookup.finding, state=State.UNLISTED, from_stub=True))
        return lookup

    def _load_or_use_stub(self, lookup: Lookup, name: str) -> object:
        value = lookup.load()
        return self._find_declared(name).load() if value is UNKNOWN else value

    def _find_kept(self, name: str) -> Lookup:
        """Find a name that the module still has when its last statement has run."""
        statements = [one for one in self.source.by_name.get(name, ()) if not one.typing_only]
        last = statements[-1] if statements else None
        if last and isinstance(last.node, ast.Delete) and not last.fallback:
            is_deleted = any(name in list_bound_names(target) for target in last.node.targets)
            if is_deleted:
                return ABSENT
        return self.get_global(name)

    def _find_bound(self, name: str) -> Lookup:
        if self._is_compiled:
            return unlisted(Doubt.COMPILED, f"{self.name} is compiled")
        if self._binds(name, typing_only=False):
            return present(partial(self._compute, name, typing_only=False))
        return first_found(self._list_indirect_lookups(name))

    def _list_indirect_lookups(self, name: str) -> Iterator[Lookup]:
        yield from self._follow_stars(name, typing_only=False)
        if name in self._written:
            yield present(lambda: self._written[name])
        if is_open(self._written) or self.source.has_function_that_creates(name):
            reason = f"{self.name} creates names when it is imported"
            is_mentioned = re.search(rf"""["']{name}["']|\bglobal .*\b{name}\b""", self.source.text)
            yield unknown(reason) if is_mentioned else unlisted(Doubt.GLOBALS, reason)

    def _binds(self, name: str, *, typing_only: bool) -> bool:
        for statement in self.source.by_name.get(name, ()):
            node = statement.node
            is_annotation = isinstance(node, ast.AnnAssign) and node.value is None
            if (statement.typing_only or is_annotation) and not self.is_stub:
                if typing_only and name in list_bound_names(node):
                    return True
            elif not typing_only and name in list_bound_names(node):
                return True
        return False

    def _follow_stars(self, name: str, *, typing_only: bool) -> Iterator[Lookup]:
        for statement in reversed(self.source.stars):
            if statement.typing_only is not typing_only or not isinstance(node := statement.node, ast.ImportFrom):
                continue
            origin = "." * node.level + (node.module or "")
            try:
                module: object = self.import_module(origin)
            except RaisedError:
                module = UNKNOWN
            if isinstance(module, Foreign) and not self._package.archive.is_for_python3:
                module = self._package.find_module(f"{self._get_parent(1)}.{origin}") or module
            if isinstance(module, Foreign):
                exporter = self.follow(module)
                lookup = exporter._find_exported(name) if isinstance(exporter, PackageModule) else ABSENT
                yield (
                    lookup
                    if lookup.found
                    else unlisted(Doubt.FOREIGN, f"{self.name} imports * from {origin}, in another package")
                )
            elif isinstance(module, PackageModule):
                yield module._guard("export", name, module._find_exported)
            else:
                yield unlisted(Doubt.COMPILED, f"{self.name} imports * from {origin}, which has no source")

    def _find_exported(self, name: str) -> Lookup:
        """Look a name up as `from module import *` does."""
        has_list = self._binds("__all__", typing_only=False)
        listed = self._compute("__all__", typing_only=False) if has_list else [ALL_NAMES]
        listed = listed if isinstance(listed, Container) else [UNKNOWN]
        if name in listed:
            return present(lambda: self.get_attribute(name).load())
        if name.startswith("_") or not is_open(listed):
            return ABSENT
        lookup = self.get_attribute(name)
        if lookup.found and ALL_NAMES not in listed and not self._is_likely_exported(name):
            return unknown(f"{self.name} computes its __all__")
        return lookup

    def _is_likely_exported(self, name: str) -> bool:
        """A computed `__all__` is taken to have the star imports, and the definitions if code collects them."""
        if name not in self.source.by_name:
            return not self.find_submodule(name)
        assignments = (one.node for one in self.source.dynamic if isinstance(one.node, ast.Assign))
        definitions = (one.node for one in self.source.by_name.get(name, ()))
        is_collected = any(map(list_bound_names, assignments)) or self.source.is_changed_by_function("__all__")
        return is_collected and any(
            isinstance(node, ast.Assign | ast.ClassDef | ast.FunctionDef) for node in definitions
        )

    def _find_served(self, name: str) -> Lookup:
        """Find a name that the module provides only when it is asked for."""
        if self.is_stub:
            return unknown(f"the stub of {self.name} is incomplete") if "__getattr__" in self.source.by_name else ABSENT
        return first_found(self._list_lazy_lookups(name))

    def _list_lazy_lookups(self, name: str) -> Iterator[Lookup]:
        if replacement := lazy.find_replacement(self.source):
            exporters = partial(self._package.exports.find, self._package.archive, name)
            yield lazy.find_in_replacement(self, replacement, name, exporters)
        if self._binds("__getattr__", typing_only=False):
            yield lazy.ask_getattr(self, name, has_stub=self._stub is not None)
        if "modules[" in self.source.text and self._mentions_submodule(name):
            yield unknown(f"{self.name} registers modules that have no file")

    def _mentions_submodule(self, name: str) -> bool:
        nodes = (one.node for one in self.source.statements if isinstance(one.node, ast.Expr | ast.For | ast.Assign))
        return f".{name}" in self.source.text and any(
            text in (f".{name}", f"{self.name}.{name}") for node in nodes for text in list_strings(node)
        )

    def _find_declared(self, name: str) -> Lookup:
        """Find a name that the module declares for type checkers. A miss in a complete stub has `from_stub` set."""
        if self._binds(name, typing_only=True):
            return present(partial(self._compute, name, typing_only=True))
        lookups: Iterable[Lookup] = ()
        if self._stub:
            lookups = [self._stub._find_in_stub(name)]
        elif not lazy.find_replacement(self.source):
            lookups = list(self._follow_stars(name, typing_only=True))
        lookup = first_found(lookups)
        is_complete = bool(lookups) and (lookup.state is State.ABSENT or lookup.finding.from_stub)
        return lookup if lookup.found else Lookup(Finding(State.ABSENT, from_stub=is_complete))

    def _find_in_stub(self, name: str) -> Lookup:
        """A stub exports an imported name only with `as` or in `__all__`."""
        for statement in self.source.by_name.get(name, ()):
            node = statement.node
            if not isinstance(node, ast.Import | ast.ImportFrom) or any(one.asname == name for one in node.names):
                break
        else:
            exports = self._compute("__all__", typing_only=False)
            if name in self.source.by_name and not (isinstance(exports, Container) and name in exports):
                return ABSENT
        return self.get_attribute(name)

    @property
    def _written(self) -> dict[object, object]:
        """The names that the module creates through `globals()`, `setattr` or `exec`."""
        if self._written_names is not None:
            return self._written_names
        written = self._written_names = {}
        replacement = lazy.find_replacement(self.source)
        for statement in self.source.dynamic:
            if statement.typing_only or statement.fallback or getattr(statement.node, "value", ()) is replacement:
                continue
            if not Interpreter(Scope(self), written).run_top_level(statement.node):
                written[UNKNOWN] = UNKNOWN
        return written

    def _compute(self, name: str, *, typing_only: bool) -> object:
        """Work out a global's value from the statements that bind or change it."""
        key = (name, typing_only)
        if key not in self._values:
            # While this is in progress, `from . import name` means the submodule.
            self._values[key] = self.find_submodule(name) or UNKNOWN
            statements = self.source.by_name.get(name, [])
            chosen = [one for one in statements if self.is_stub or one.typing_only is typing_only]
            # Optional dependencies are taken to be installed, so `except ImportError` blocks do not run.
            try:
                value = self._trace(name, [one for one in chosen if not one.fallback] or chosen)
            finally:
                del self._values[key]
            if isinstance(value, list | dict) and (
                self.source.is_changed_by_function(name) or (not value and len(statements) == 1 and name != "__all__")
            ):
                value = _make_open(value)
            self._values[key] = value
        return self._values[key]

    def _trace(self, name: str, statements: list[Statement]) -> object:
        interpreter = Interpreter(Scope(self))
        values: list[object] = []
        previous: Statement | None = None
        for statement in statements:
            node = statement.node
            if isinstance(node, ast.Delete):
                continue
            value = self._run(interpreter, node, name)
            if value is UNKNOWN and values and _wraps(node, name):
                value = values[-1]
            if previous and name in list_bound_names(node) and not statement.runs_whenever(previous):
                is_other_branch = not previous.runs_whenever(statement) and not self.is_stub
                if isinstance(values[-1], Container) and value is not values[-1]:
                    value = combine(ast.BitOr(), values[-1], value)
                elif is_other_branch and isinstance(values[-1], Class | Function):
                    value = values[-1]  # The first branch has the real thing, and the others have placeholders.
            interpreter.scope.variables[name] = value
            values.append(value)
            previous = statement if name in list_bound_names(node) else previous
        return combine_overloads(values) if values else UNKNOWN

    def _run(self, interpreter: Interpreter, node: ast.stmt, name: str) -> object:
        """Return the value of `name` after one statement."""
        variables = interpreter.scope.variables
        if isinstance(node, ast.Import | ast.ImportFrom):
            alias = next(alias for alias in node.names if get_bound_name(alias) == name)
            try:
                return interpreter.import_name(node, alias)
            except RaisedError:
                return UNKNOWN
        if interpreter.run_top_level(node):
            return variables.get(name, UNKNOWN)
        value = variables.get(name)
        return _make_open(value) if isinstance(value, list | dict) else UNKNOWN


def _wraps(node: ast.stmt, name: str) -> bool:
    """As in `read_csv = add_docstring(text)(read_csv)`."""
    match node:
        case ast.Assign(value=ast.Call(args=[ast.Name(argument), *_])):
            return argument == name
    return False


def _make_open(container: list[object] | dict[object, object]) -> object:
    return {**container, UNKNOWN: UNKNOWN} if isinstance(container, dict) else [*container, UNKNOWN]
