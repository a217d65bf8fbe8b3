"""Evaluates expressions as far as constants allow. Anything else gives UNKNOWN."""

import ast
import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any

from dlc_matrix.symbols import operations
from dlc_matrix.symbols.model import State
from dlc_matrix.symbols.operations import Container, as_dictionary, as_key, is_true, limit_size, list_items
from dlc_matrix.symbols.values import (
    ALL_NAMES,
    UNKNOWN,
    Class,
    Foreign,
    Function,
    Instance,
    Lookup,
    Module,
    Namespace,
    Overloads,
    RaisedError,
    Scope,
)

_COLLECTORS = frozenset(f"builtins.{name}" for name in ("list", "tuple", "set", "frozenset", "sorted", "reversed"))


class Evaluator(ABC):
    def __init__(self, scope: Scope, written: dict[object, object] | None = None) -> None:
        self.scope = scope
        self.module = scope.module
        self.misses: list[Lookup] = []  # The unlisted names for which `getattr` was taken to fail.
        self.line: int | None = None  # The line of the top-level statement that is being traced.
        # What the code has stored in `globals()`. An unknown key means that the names cannot all be listed.
        self.written = {} if written is None else written

    @abstractmethod
    def call_function(self, function: Function, arguments: list[object], keywords: dict[str, object]) -> object: ...

    def evaluate(self, node: ast.expr) -> object:
        if isinstance(node, ast.Constant):
            return node.value
        self.module.count_step()
        method = _METHODS.get(type(node))
        return method(self, node) if method else UNKNOWN

    def assign(self, target: ast.expr, value: object) -> None:
        if isinstance(target, ast.Name):
            self.scope.variables[target.id] = value
        elif isinstance(target, ast.Tuple | ast.List):
            items = list_items(value)
            for place, part in enumerate(target.elts):
                self.assign(part, items[place] if len(items) == len(target.elts) else UNKNOWN)
        elif isinstance(target, ast.Subscript):
            container = self.evaluate(target.value)
            if isinstance(container, Namespace | dict):
                key = as_key(self.evaluate(target.slice))
                (container.written if isinstance(container, Namespace) else container)[key] = value

    def get_attribute(self, target: object, name: object) -> object:
        if not isinstance(name, str):
            return UNKNOWN
        if isinstance(target, Foreign):
            return Foreign(f"{target.name}.{name}")
        if isinstance(target, Class | Instance):
            cls = target.of if isinstance(target, Instance) else target
            member = cls.scope.module.find_member(cls, name).load()
            return member if isinstance(member, Class | Function | Overloads) else UNKNOWN
        if not isinstance(target, Module):
            return UNKNOWN
        if name in ("__name__", "__dict__"):
            return target.name if name == "__name__" else self._get_namespace(target)
        lookup = target.get_attribute(name)
        if lookup.state is State.ABSENT:
            raise RaisedError("AttributeError")
        return lookup.load()

    def _get_namespace(self, module: Module) -> Namespace:
        return Namespace(module, self.written if module is self.module else {})

    def _name(self, node: ast.Name) -> object:
        scope: Scope | None = self.scope
        while scope:
            if node.id in scope.variables:
                return scope.variables[node.id]
            scope = scope.parent
        if node.id == "__name__":
            return self.module.name
        if node.id in vars(builtins) and node.id not in self.module.source.by_name:
            return Foreign(f"builtins.{node.id}")
        # Importing a submodule also makes it a global of its package.
        submodule = None if node.id in self.module.source.by_name else self.module.find_submodule(node.id)
        return submodule or self.module.get_global(node.id, self.line).load()

    def _attribute(self, node: ast.Attribute) -> object:
        return self.get_attribute(self.evaluate(node.value), node.attr)

    def _subscript(self, node: ast.Subscript) -> object:
        container = self.evaluate(node.value)
        if isinstance(container, Class | Foreign) and container != Foreign("sys.modules"):
            return container  # A generic class with its parameters.
        key = self.evaluate(node.slice)
        if isinstance(container, Foreign):
            if key == self.module.name:
                return self.module
            return self.module.import_module(key) if isinstance(key, str) else UNKNOWN
        return operations.get_item(container, key)

    def _sequence(self, node: ast.List | ast.Tuple | ast.Set) -> object:
        items = self._evaluate_all(node.elts)
        return limit_size(tuple(items) if isinstance(node, ast.Tuple) else items)

    def _evaluate_all(self, nodes: list[ast.expr]) -> list[object]:
        items: list[object] = []
        for node in nodes:
            if isinstance(node, ast.Constant):  # Tables have thousands of these.
                items.append(node.value)
            elif isinstance(node, ast.Starred):
                items += list_items(self.evaluate(node.value))
            else:
                items.append(self._evaluate_item(node))
        return items

    def _evaluate_item(self, node: ast.expr) -> object:
        """An item that cannot be worked out must not hide the rest of its table."""
        try:
            return self.evaluate(node)
        except RaisedError:
            return UNKNOWN

    def _dictionary(self, node: ast.Dict) -> object:
        result: dict[object, object] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            if key is None:
                result.update(as_dictionary(self.evaluate(value)))
            else:
                result[as_key(self.evaluate(key))] = self._evaluate_item(value)
        return result

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp) -> object:
        outer, self.scope = self.scope, Scope(self.module, self.scope)
        try:
            rounds = self._iterate(node.generators)
            if isinstance(node, ast.DictComp):
                return {as_key(self.evaluate(node.key)): self._evaluate_item(node.value) for _ in rounds}
            return [self._evaluate_item(node.elt) for _ in rounds]
        finally:
            self.scope = outer

    def _iterate(self, generators: list[ast.comprehension]) -> Iterator[None]:
        if not generators:
            yield
            return
        for item in list_items(self.evaluate(generators[0].iter)):
            self.module.count_step()
            self.assign(generators[0].target, item)
            if all(is_true(self.evaluate(test)) is not False for test in generators[0].ifs):
                yield from self._iterate(generators[1:])

    def _formatted_string(self, node: ast.JoinedStr) -> object:
        parts = [self.evaluate(part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values]
        texts = [part for part in parts if isinstance(part, str)]
        return limit_size("".join(texts)) if len(texts) == len(parts) else UNKNOWN

    def _binary(self, node: ast.BinOp) -> object:
        return operations.combine(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _unary(self, node: ast.UnaryOp) -> object:
        value = self.evaluate(node.operand)
        if isinstance(node.op, ast.USub) and isinstance(value, int):
            return -value
        truth = is_true(value) if isinstance(node.op, ast.Not) else None
        return UNKNOWN if truth is None else not truth

    def _boolean(self, node: ast.BoolOp) -> object:
        decisive, is_certain = isinstance(node.op, ast.Or), True
        value: object = UNKNOWN
        for part in node.values:
            value = self.evaluate(part)
            if is_true(value) is decisive:
                return value if is_certain else decisive
            is_certain = is_certain and is_true(value) is not None
        return value if is_certain else UNKNOWN

    def _comparison(self, node: ast.Compare) -> object:
        if len(node.ops) > 1:
            return UNKNOWN
        return operations.compare(node.ops[0], self.evaluate(node.left), self.evaluate(node.comparators[0]))

    def _conditional(self, node: ast.IfExp) -> object:
        truth = is_true(self.evaluate(node.test))
        return UNKNOWN if truth is None else self.evaluate(node.body if truth else node.orelse)

    def _named(self, node: ast.NamedExpr) -> object:
        self.assign(node.target, value := self.evaluate(node.value))
        return value

    def _call(self, node: ast.Call) -> object:
        if isinstance(node.func, ast.Attribute):
            target = self.evaluate(node.func.value)
            if isinstance(target, Container | str | Namespace):
                return operations.call_method(target, node.func.attr, *self._evaluate_arguments(node))
            callee = self.get_attribute(target, node.func.attr)
        else:
            callee = self.evaluate(node.func)
        if isinstance(callee, Function):
            return self.call_function(callee, *self._evaluate_arguments(node))
        if isinstance(callee, Foreign) and callee.name.startswith(("builtins.", "importlib.")):
            return self._call_builtin(callee.name, *self._evaluate_arguments(node))
        if any(ast.unparse(one) in ("globals()", "locals()") for one in node.args if isinstance(one, ast.Call)):
            self.written[UNKNOWN] = UNKNOWN
        return Instance(callee) if isinstance(callee, Class) else UNKNOWN

    def _evaluate_arguments(self, node: ast.Call) -> tuple[list[object], dict[str, object]]:
        keywords = {keyword.arg: self._evaluate_item(keyword.value) for keyword in node.keywords if keyword.arg}
        return self._evaluate_all(node.args), keywords

    def _call_builtin(self, name: str, arguments: list[object], keywords: dict[str, object]) -> object:
        if name in _COLLECTORS:
            return list_items(arguments[0]) if arguments else []
        match name.partition(".")[2], arguments:
            case "dict", _:
                return {**as_dictionary(arguments[0] if arguments else {}), **as_dictionary(keywords)}
            case "globals" | "locals" | "vars", []:
                return self._get_namespace(self.module)
            case "dir", _:
                return [ALL_NAMES]
            case "getattr" | "hasattr" as function, [target, attribute, *default]:
                return self._call_getattr(target, attribute, default, is_test=function == "hasattr")
            case "setattr", [target, attribute, value] if target is self.module:
                self.written[as_key(attribute)] = value
            case "exec", _:
                self.written[UNKNOWN] = UNKNOWN
            case "import_module", [str(module), *rest]:
                package = next(iter(rest), keywords.get("package"))
                is_sibling = module.startswith(".") and not module.startswith("..") and isinstance(package, str)
                return self.module.import_module(f"{package}{module}".rstrip(".") if is_sibling else module)
        return UNKNOWN

    def _call_getattr(self, target: object, name: object, default: list[object], *, is_test: bool) -> object:
        if not (isinstance(target, Module) and isinstance(name, str)):
            return UNKNOWN
        lookup = target.get_attribute(name)
        if lookup.state in (State.ABSENT, State.UNLISTED):
            self.misses.append(lookup)
            if not (is_test or default):
                raise RaisedError("AttributeError")
            return False if is_test else default[0]
        return True if is_test and lookup.found else lookup.load()


_METHODS: dict[type[ast.expr], Callable[[Evaluator, Any], object]] = {
    ast.Name: Evaluator._name,
    ast.Attribute: Evaluator._attribute,
    ast.Subscript: Evaluator._subscript,
    **dict.fromkeys((ast.List, ast.Tuple, ast.Set), Evaluator._sequence),
    ast.Dict: Evaluator._dictionary,
    **dict.fromkeys((ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp), Evaluator._comprehension),
    ast.JoinedStr: Evaluator._formatted_string,
    ast.BinOp: Evaluator._binary,
    ast.UnaryOp: Evaluator._unary,
    ast.BoolOp: Evaluator._boolean,
    ast.Compare: Evaluator._comparison,
    ast.IfExp: Evaluator._conditional,
    ast.NamedExpr: Evaluator._named,
    ast.Call: Evaluator._call,
}
