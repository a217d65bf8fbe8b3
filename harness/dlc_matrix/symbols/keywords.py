"""Finds out whether a function or class takes a keyword: in its signature, its fields, a decorator or `**kwargs`."""

import ast
import re
from collections.abc import Iterator

from dlc_matrix.symbols import classes
from dlc_matrix.symbols.classes import evaluate, list_ancestors, list_definitions, load_member
from dlc_matrix.symbols.interpreter import Interpreter
from dlc_matrix.symbols.model import Doubt, State
from dlc_matrix.symbols.source import FunctionNode, get_last_name, list_strings
from dlc_matrix.symbols.values import (
    ABSENT,
    UNKNOWN,
    Class,
    Foreign,
    Function,
    Instance,
    Lookup,
    Overloads,
    RaisedError,
    Scope,
    first_found,
    present,
    unknown,
    unlisted,
)

# Class decorators and base classes that make a constructor from the annotated fields.
_FIELD_DECORATOR = re.compile(r"\w*dataclass\w*|define|frozen|mutable|attrs|s")
_FIELD_BASES = frozenset({"NamedTuple", "TypedDict", "BaseModel", "BaseSettings", "Struct"})
_MAX_DEPTH = 8


class KeywordSearch:
    def __init__(self, keyword: str) -> None:
        self._keyword = keyword
        self._depth = 0

    def find(self, value: object, name: str) -> Lookup:
        """`name` describes the value in messages."""
        if self._depth >= _MAX_DEPTH:
            return unknown(f"{name} passes **kwargs through too many functions")
        self._depth += 1
        try:
            return self._find(value, name)
        finally:
            self._depth -= 1

    def _find(self, value: object, name: str) -> Lookup:
        if isinstance(value, Instance):
            method = classes.find_member(value.of, "__call__")
            return self.find(method.load(), f"{name}.__call__")
        if isinstance(value, Class):
            return self._find_in_constructor(value, list_ancestors(value))
        if isinstance(value, Overloads):
            return first_found(map(self._find_in_function, value.functions))
        if isinstance(value, Function):
            return self._find_in_function(value)
        if isinstance(value, Foreign):
            return unknown(f"{name} is {value.name}, which belongs to another package")
        return unknown(f"the signature of {name} is not in the source")

    def _find_in_constructor(self, cls: Class, ancestors: list[object]) -> Lookup:
        """`ancestors` is the part of the class's search order that is left."""
        if ancestors[:1] == [cls] and self._is_in_decorator_arguments(cls.node.decorator_list):
            return present()
        for place, owner in enumerate(ancestors):
            if isinstance(owner, Class) and list_definitions(owner, "__init__"):
                return self._doubt_if_foreign(cls, [owner], self.find(load_member(owner, "__init__", cls), owner.name))
            if isinstance(owner, Class) and _has_fields(owner):
                return self._find_field(cls, ancestors[place:])
            if isinstance(owner, Foreign):
                return unknown(f"{cls.name} inherits from {owner.name}, whose source is not available")
            if isinstance(owner, type) and _has_constructor(owner):
                return unknown(f"{cls.name} has the constructor of {owner.__name__}")
        for owner in ancestors:
            if isinstance(owner, Class) and list_definitions(owner, "__new__"):
                return self.find(load_member(owner, "__new__", cls), owner.name)
        if cls.scope.module.is_stub:
            return unknown(f"the stub of {cls.name} has no constructor")
        if decorators := [ast.unparse(node) for node in cls.node.decorator_list]:
            return unlisted(Doubt.PATCHED, f"@{decorators[0]} may give {cls.name} a constructor")
        return ABSENT

    def _find_field(self, cls: Class, ancestors: list[object]) -> Lookup:
        owners = [one for one in ancestors if isinstance(one, Class) and _has_fields(one)]
        for owner in owners:
            for node in list_definitions(owner, self._keyword):
                if isinstance(node, ast.AnnAssign) or get_last_name(getattr(node, "value", node)) in ("ib", "attrib"):
                    return present() if _is_parameter(node) else ABSENT
        for owner in (one for one in ancestors if isinstance(one, Class)):
            if _rewrites_constructor(owner):
                return self._find_in_post_init(cls) or unknown(f"{owner.name} rewrites the constructor of {cls.name}")
        for base in ancestors:
            if isinstance(base, Foreign) and base.name.rpartition(".")[2] not in _FIELD_BASES:
                return classes.doubt_base(cls, base)
        return self._doubt_if_foreign(cls, owners, ABSENT)

    def _find_in_post_init(self, cls: Class) -> Lookup | None:
        """transformers' configurations pass the keywords that are not fields to `__post_init__`."""
        method = classes.find_member(cls, "__post_init__").load()
        lookup = self.find(method, cls.name) if isinstance(method, Function) else ABSENT
        return lookup if lookup.found else None

    def _doubt_if_foreign(self, cls: Class, owners: list[Class], lookup: Lookup) -> Lookup:
        foreign = next((owner for owner in owners if not classes.is_same_package(owner, cls)), None)
        return classes.doubt_base(cls, foreign) if foreign and lookup.state is State.ABSENT else lookup

    def _find_in_function(self, function: Function) -> Lookup:
        node, is_stub = function.expand(), function.scope.module.is_stub
        if self._is_in_signature(node):
            return present(from_stub=is_stub)
        if self._is_in_decorator_arguments(node.decorator_list):
            return present()
        if any(self._is_read_by(evaluate(_get_callee(one), function.scope), 2) for one in node.decorator_list):
            return present()
        for result in (_decorate(function, one) for one in node.decorator_list if not is_stub):
            if isinstance(result, Instance):
                return unknown(f"a decorator turns {function.name} into a {result.of.name}")
            if isinstance(result, Function) and self._is_in_signature(result.expand()):
                return present()
        if node.args.kwarg:
            return self._find_in_kwargs(function, node, node.args.kwarg)
        return (
            unlisted(Doubt.COMPILED, f"{function.name} is known only from a stub", from_stub=True)
            if is_stub
            else ABSENT
        )

    def _is_in_signature(self, node: FunctionNode) -> bool:
        return any(one.arg == self._keyword for one in (*node.args.args, *node.args.kwonlyargs))

    def _is_in_decorator_arguments(self, decorators: list[ast.expr]) -> bool:
        """As in `@deprecate_kwarg("tokenizer", new_name="processing_class")`."""
        for call in (node for node in decorators if isinstance(node, ast.Call)):
            if "doc" not in get_last_name(call).lower():
                names = [*list_strings(call), *(one.arg for one in call.keywords if _is_renaming(call, one))]
                if self._keyword in names:
                    return True
        return False

    def _is_read_by(self, decorator: object, depth: int) -> bool:
        """Return whether a decorator, or a function that it passes its keywords to, takes this one out of them."""
        if not isinstance(decorator, Function) or decorator.scope.module.is_stub:
            return False
        node = decorator.expand()
        if any(self._reads_keyword(node, name) for name in ("kwargs", "new_kwargs", "kwds", "kw")):
            return True
        calls = (one for one in ast.walk(node) if isinstance(one, ast.Call) and isinstance(one.func, ast.Name))
        helpers = (call.func for call in calls if _passes(call, "kwargs"))
        return depth > 1 and any(self._is_read_by(evaluate(one, decorator.scope), depth - 1) for one in helpers)

    def _find_in_kwargs(self, function: Function, node: FunctionNode, parameter: ast.arg) -> Lookup:
        name = parameter.arg
        if self._is_rejected(node, name):
            return ABSENT
        if self._reads_keyword(node, name) or self._is_in_typed_dictionary(parameter, function.scope):
            return present()
        undecided = unknown(f"{function.name} takes **{name}, and its source does not name the keyword")
        calls = [one for one in ast.walk(node) if isinstance(one, ast.Call) and _forwards(one, name)]
        if not calls:
            return ABSENT if _rejects_the_rest(node, name) else undecided
        scope = _make_local_scope(function, node)
        lookup = first_found(self._follow_call(function, call, scope) for call in calls)
        is_kept = lookup.state is State.ABSENT and _has_other_uses(node, name)
        return undecided if is_kept or lookup.state is State.UNKNOWN else lookup

    def _follow_call(self, function: Function, call: ast.Call, scope: Scope) -> Lookup:
        name, receiver = ast.unparse(call.func), function.receiver
        match call.func:
            case ast.Attribute(ast.Call(ast.Name("super")), method) if receiver:
                ancestors = list_ancestors(receiver)
                if function.owner not in ancestors:
                    return self.find(UNKNOWN, name)
                later = ancestors[ancestors.index(function.owner) + 1 :]
                if method == "__init__":
                    return self._find_in_constructor(receiver, later)
                owner = next((one for one in later if isinstance(one, Class) and list_definitions(one, method)), None)
                return self.find(load_member(owner, method, receiver) if owner else UNKNOWN, name)
            case ast.Attribute(ast.Name("self" | "cls"), method) if receiver:
                return self.find(classes.find_member(receiver, method).load(), name)
            case ast.Name("cls") if receiver:
                return self.find(receiver, name)
            case ast.Attribute(target, method) if isinstance(cls := evaluate(target, scope), Class):
                return self.find(classes.find_member(cls, method).load(), name)
        return self.find(evaluate(call.func, scope), name)

    def _reads_keyword(self, function: FunctionNode, name: str) -> bool:
        return any(self._keyword in _list_keys(node, name) for node in ast.walk(function))

    def _is_rejected(self, function: FunctionNode, name: str) -> bool:
        """As in `if "old" in kwargs: raise TypeError(...)`."""
        return any(
            isinstance(node, ast.If)
            and isinstance(node.body[0], ast.Raise)
            and ast.unparse(node.test) == f"{self._keyword!r} in {name}"
            for node in function.body
        )

    def _is_in_typed_dictionary(self, parameter: ast.arg, scope: Scope) -> bool:
        annotation = parameter.annotation
        if not (isinstance(annotation, ast.Subscript) and get_last_name(annotation) == "Unpack"):
            return False
        cls = evaluate(annotation.slice, scope)
        owners = list_ancestors(cls) if isinstance(cls, Class) else []
        return any(isinstance(owner, Class) and list_definitions(owner, self._keyword) for owner in owners)


def _decorate(function: Function, decorator: ast.expr) -> object:
    """Return what one decorator makes of the function, as far as that can be traced."""
    applied = evaluate(decorator, function.scope)
    try:
        if isinstance(applied, Function):
            return Interpreter(function.scope).call_function(applied, [UNKNOWN], {})
    except RaisedError:
        return UNKNOWN
    return Instance(applied) if isinstance(applied, Class) and list_definitions(applied, "__call__") else UNKNOWN


def _get_callee(decorator: ast.expr) -> ast.expr:
    return decorator.func if isinstance(decorator, ast.Call) else decorator


def _is_renaming(call: ast.Call, keyword: ast.keyword) -> bool:
    """As in `@renamed_args(old="new")`. The options of a decorator that is given a name are not renamings."""
    if not re.search(r"deprecat|renam|alias|legacy", get_last_name(call), re.I):
        return False
    is_name = isinstance(keyword.value, ast.Constant) and str(keyword.value.value).isidentifier()
    return is_name and not call.args and not re.search("name|arg|mode", keyword.arg or "")


def _has_constructor(cls: type) -> bool:
    bases = (base for base in cls.__mro__ if base.__module__ != "typing" and base is not object)
    return any("__init__" in vars(base) or "__new__" in vars(base) for base in bases)


def _has_fields(cls: Class) -> bool:
    if any(_FIELD_DECORATOR.fullmatch(get_last_name(node)) for node in cls.node.decorator_list):
        return True
    for owner in (one for one in list_ancestors(cls) if isinstance(one, Class)):
        if _FIELD_BASES.intersection(map(get_last_name, owner.node.bases)):
            return True
        if owner is not cls and "dataclass(" in _get_subclass_hook(owner):
            return True
    return False


def _get_subclass_hook(cls: Class) -> str:
    hooks = (node for node in list_definitions(cls, "__init_subclass__") if isinstance(node, FunctionNode))
    return "".join(map(cls.scope.module.source.get_text, hooks))


def _rewrites_constructor(cls: Class) -> bool:
    takes_any = any("kwargs" in ast.unparse(node) for node in cls.node.decorator_list)
    return takes_any or bool(re.search(r"\.__init__ *=|accept_kwargs", _get_subclass_hook(cls)))


def _is_parameter(field: ast.stmt) -> bool:
    value = getattr(field, "value", None)
    options = {one.arg: ast.unparse(one.value) for one in value.keywords} if isinstance(value, ast.Call) else {}
    is_class_variable = isinstance(field, ast.AnnAssign) and "ClassVar" in ast.unparse(field.annotation)
    return options.get("init") != "False" and not is_class_variable


def _is_name(node: ast.AST, name: str) -> bool:
    return isinstance(node, ast.Name) and node.id == name


def _passes(call: ast.Call, name: str) -> bool:
    """Return whether the call takes the dictionary itself as an argument."""
    return any(_is_name(node, name) for node in (*call.args, *(one.value for one in call.keywords if one.arg)))


def _forwards(call: ast.Call, name: str) -> bool:
    return any(one.arg is None and _is_name(one.value, name) for one in call.keywords)


def _list_keys(node: ast.AST, name: str) -> Iterator[object]:
    """Yield the keys that one expression reads from the dictionary of this name."""
    match node:
        case ast.Call(ast.Attribute(target, "pop" | "get" | "setdefault"), [ast.Constant(key), *_]):
            if _is_name(target, name):
                yield key
        case ast.Subscript(target, ast.Constant(key), ast.Load()) | ast.Compare(ast.Constant(key), _, [target]):
            if _is_name(target, name):
                yield key
        case ast.Call() if _passes(node, name):  # As in `deprecate("steps", "1.0", take_from=kwargs)`.
            yield from (one.value for one in node.args if isinstance(one, ast.Constant))


def _has_other_uses(function: FunctionNode, name: str) -> bool:
    """Return whether the dictionary is used other than by a literal key or as `**kwargs`."""
    nodes = list(ast.walk(function))
    forwarded = sum(isinstance(node, ast.Call) and _forwards(node, name) for node in nodes)
    by_key = sum(any(_list_keys(node, name)) for node in nodes)
    stored = sum(
        isinstance(node, ast.Subscript) and _is_name(node.value, name) and not isinstance(node.ctx, ast.Load)
        for node in nodes
    )
    return sum(_is_name(node, name) for node in nodes) > forwarded + by_key + stored


def _rejects_the_rest(function: FunctionNode, name: str) -> bool:
    """As in `if kwargs: raise TypeError(...)`, where each keyword that is accepted has been taken by name."""
    tests = (name, f"len({name}) > 0", f"len({name})", f"len({name}) != 0")
    for place, node in enumerate(function.body):
        if isinstance(node, ast.If) and ast.unparse(node.test) in tests and isinstance(node.body[-1], ast.Raise):
            earlier = [part for statement in function.body[:place] for part in ast.walk(statement)]
            return sum(_is_name(one, name) for one in earlier) == sum(any(_list_keys(one, name)) for one in earlier)
    return False


def _make_local_scope(function: Function, node: FunctionNode) -> Scope:
    """Return the function's scope, with its own imports and with every other local variable unknown."""
    scope = Scope(function.scope.module, function.scope)
    for part in ast.walk(node):
        if isinstance(part, ast.arg):
            scope.variables[part.arg] = UNKNOWN
        elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            scope.variables[part.id] = UNKNOWN
        elif isinstance(part, ast.Import | ast.ImportFrom):
            Interpreter(scope).run_top_level(part)
    return scope
