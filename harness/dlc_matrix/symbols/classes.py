"""Finds a member in a class and its bases."""

import ast
import importlib
import re
from collections.abc import Callable, Iterator
from functools import partial

from dlc_matrix.symbols.interpreter import Interpreter
from dlc_matrix.symbols.model import Doubt
from dlc_matrix.symbols.source import FunctionNode, flatten, get_last_name, list_bound_names, list_strings
from dlc_matrix.symbols.values import (
    UNKNOWN,
    Class,
    Foreign,
    Function,
    Lookup,
    RaisedError,
    Scope,
    combine_overloads,
    first_found,
    present,
    unknown,
    unlisted,
)

# The classes of these modules are looked up in the Python that runs this program.
_STANDARD_MODULES = ("builtins", "abc", "collections", "collections.abc", "contextlib", "enum", "typing", "unittest")
_MAX_DEPTH = 30
_SETS_ANY_ATTRIBUTE = re.compile(r"setattr\(\s*(self|cls), *[^\"'\s]|__dict__\.update\(|__dict__\[\w+\] *=[^=]")


def evaluate(node: ast.expr, scope: Scope) -> object:
    try:
        return Interpreter(scope).evaluate(node)
    except RaisedError:
        return UNKNOWN


def list_ancestors(cls: Class, depth: int = 0) -> list[object]:
    """Return the class and its bases in the order in which Python searches them.

    A base is a `Class`, a class of the standard library, or a `Foreign` value that names what cannot be read.
    """
    order: list[object] = [cls]
    for node in cls.node.bases:
        cls.scope.module.count_step()
        base = _resolve_base(cls, node)
        order += list_ancestors(base, depth + 1) if isinstance(base, Class) and depth < _MAX_DEPTH else [base]
    return list(reversed(dict.fromkeys(reversed(order))))


def _resolve_base(cls: Class, node: ast.expr) -> object:
    base = evaluate(node, cls.scope)
    if isinstance(base, Foreign):
        module, _, name = base.name.replace("typing_extensions", "typing").rpartition(".")
        standard = getattr(importlib.import_module(module), name, None) if module in _STANDARD_MODULES else None
        if standard is not None:
            return standard if isinstance(standard, type) else object
        followed = cls.scope.module.follow(base)
        return followed if isinstance(followed, Class) else base
    return base if isinstance(base, Class) and base.node is not cls.node else Foreign(ast.unparse(node))


def find_member(cls: Class, name: str) -> Lookup:
    """Find an attribute of the class or of its instances."""
    if _binds(cls, name) and not name.startswith("__"):
        return _found(cls, partial(load_member, cls, name))  # No base has to be read.
    ancestors = list_ancestors(cls)
    return first_found(_list_lookups(cls, ancestors, name))


def _list_lookups(cls: Class, ancestors: list[object], name: str) -> Iterator[Lookup]:
    classes = [one for one in ancestors if isinstance(one, Class)]
    for owner in classes:
        if _binds(owner, name):
            yield _found(owner, partial(load_member, owner, name, cls))
    if any(hasattr(one, name) for one in (*ancestors, object) if isinstance(one, type)):
        yield present()
    yield from (_found(owner, lambda: UNKNOWN) for owner in classes if _assigns(owner, name))
    for owner in classes:
        if owner.scope.module.is_stub:
            yield unlisted(Doubt.COMPILED, f"{owner.name} is known only from a stub", from_stub=True)
    for owner in classes:
        yield from _list_computed(owner, name)
        if not is_same_package(owner, cls):
            yield doubt_base(cls, owner)
    for base in ancestors:
        if isinstance(base, Foreign):
            yield doubt_base(cls, base)


def doubt_base(cls: Class, base: Class | Foreign) -> Lookup:
    """Return the answer for a name that the class may inherit from a base in another package."""
    why = "whose source is not available" if isinstance(base, Foreign) else "of which only the newest release was read"
    return unlisted(Doubt.FOREIGN, f"{cls.name} inherits from {base.name}, {why}")


def is_same_package(one: Class, other: Class) -> bool:
    return one.name.partition(".")[0] == other.name.partition(".")[0]


def _found(owner: Class, load: Callable[[], object]) -> Lookup:
    return present(load, from_stub=owner.scope.module.is_stub)


def list_definitions(cls: Class, name: str) -> list[ast.stmt]:
    return [statement.node for statement in flatten(cls.node.body) if name in list_bound_names(statement.node)]


def _binds(cls: Class, name: str) -> bool:
    return bool(list_definitions(cls, name))


def load_member(owner: Class, name: str, subclass: Class | None = None) -> object:
    """Return the value that `owner`'s body gives to a name. `subclass` is the class through which it was reached."""
    values: list[object] = []
    for node in list_definitions(owner, name):
        if isinstance(node, FunctionNode):
            values.append(Function(node, owner.scope, owner, subclass or owner))
        elif isinstance(node, ast.ClassDef):
            values.append(Class(node, owner.scope))
        elif isinstance(node, ast.Assign):
            methods = {one.name: one for one in owner.node.body if isinstance(one, FunctionNode)}
            variables: dict[str, object] = {
                key: Function(method, owner.scope, owner, subclass or owner) for key, method in methods.items()
            }
            values.append(evaluate(node.value, Scope(owner.scope.module, owner.scope, variables)))
    return combine_overloads(values) if values else UNKNOWN


def _list_methods(cls: Class) -> list[FunctionNode]:
    return [statement.node for statement in flatten(cls.node.body) if isinstance(statement.node, FunctionNode)]


def _assigns(cls: Class, name: str) -> bool:
    """Return whether a method, `__slots__` or the rest of the class's module sets the attribute."""
    source = cls.scope.module.source
    if name not in source.text:
        return False
    if any(name in list_strings(node) for node in list_definitions(cls, "__slots__")):
        return True
    by_call = rf"""(?:setattr\(\s*(?:self|cls|{cls.node.name}),|\.(?:register_\w+|add_module)\()\s*["']{name}["']"""
    if re.search(rf"\b{cls.node.name}\.{name} *=[^=]", source.text):
        return True
    for method in _list_methods(cls):
        if name in (text := source.get_text(method)):
            if re.search(by_call, text):
                return True
            for node in ast.walk(source.expand(method)):
                match node:
                    case ast.Attribute(ast.Name("self" | "cls"), attribute, ast.Store()) if attribute == name:
                        return True
    return False


def _list_computed(cls: Class, name: str) -> Iterator[Lookup]:
    """Yield each way in which the class can have attributes that its source does not define."""
    source = cls.scope.module.source
    methods = {method.name: source.get_text(method) for method in _list_methods(cls)}
    serving = "".join(methods.get(method, "") for method in ("__getattr__", "__getattribute__"))
    sets_any = any(map(_SETS_ANY_ATTRIBUTE.search, methods.values()))
    reason = f"{cls.name} computes attributes when it runs"
    tables = (node for node in cls.node.body if isinstance(node, ast.Assign | ast.AnnAssign))
    is_in_table = (serving or sets_any) and any(name in list_strings(node) for node in tables)
    if is_in_table or re.search(rf"""["']{name}["']""", serving):
        yield unknown(reason)
    if serving:
        yield unlisted(Doubt.LAZY, reason)
    if sets_any:
        yield unlisted(Doubt.SETATTR, reason)
    if any(get_last_name(one.value) != "ABCMeta" for one in cls.node.keywords if one.arg == "metaclass"):
        yield unlisted(Doubt.SETATTR, f"{cls.name} has a metaclass")
    # As in `add_operators(DataFrame)`, or `setattr(DataFrame, name, method)` in a loop.
    calls = re.findall(rf"^ *([\w.]+)\(\s*{cls.node.name} *[,)]", source.outline, re.M)
    if patcher := next((call for call in calls if not call.endswith("register")), None):
        yield unlisted(Doubt.PATCHED, f"{patcher}() may add attributes to {cls.name}")
