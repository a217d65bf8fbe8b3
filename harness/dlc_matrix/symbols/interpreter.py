"""Traces the statements that build a table of names, and the functions that serve names from one.

This reads syntax trees and runs nothing of a package. Where a condition is unknown, both branches are traced.
"""

import ast
import contextlib
from collections.abc import Callable, Iterable
from typing import Any

from dlc_matrix.symbols import operations
from dlc_matrix.symbols.expressions import Evaluator
from dlc_matrix.symbols.operations import Container, is_true, list_items
from dlc_matrix.symbols.source import FunctionNode, get_bound_name, get_last_name
from dlc_matrix.symbols.values import UNKNOWN, Class, Function, RaisedError, Scope

_MAX_CALL_DEPTH = 4
_BASE_EXCEPTIONS = {"KeyError": "LookupError", "ModuleNotFoundError": "ImportError"}


class _ReturnError(Exception):
    """Leaves the function that is being traced."""


class _JumpError(Exception):
    """Leaves one round of a loop."""


class Interpreter(Evaluator):
    def __init__(self, scope: Scope, written: dict[object, object] | None = None, depth: int = 0) -> None:
        super().__init__(scope, written)
        self._depth = depth
        self._results: list[object] = []  # The value of each `return` that may be reached.

    def call_function(self, function: Function, arguments: list[object], keywords: dict[str, object]) -> object:
        """Return the function's result. Raises RaisedError only if the function raises on every path."""
        if self._depth >= _MAX_CALL_DEPTH or function.scope.module.is_stub or function.owner:
            return UNKNOWN
        node, module = function.expand(), function.scope.module
        scope = Scope(module, function.scope, _bind_parameters(node, arguments, keywords))
        inner = Interpreter(scope, self.written if module is self.module else None, self._depth + 1)
        inner.misses = self.misses
        try:
            inner.run(node.body)
            inner._results.append(None)
        except _ReturnError:
            pass
        except _JumpError:
            return UNKNOWN
        except RaisedError:
            if not inner._results:
                raise
            return UNKNOWN
        return inner._results[0] if len(inner._results) == 1 else UNKNOWN

    def run(self, statements: Iterable[ast.stmt]) -> None:
        for node in statements:
            self.module.count_step()
            if method := _METHODS.get(type(node)):
                method(self, node)

    def run_top_level(self, node: ast.stmt) -> bool:
        """Run one statement of a module, and return whether it could be traced to its end."""
        self.line = node.lineno
        return self._attempt([node]) is None

    def import_name(self, node: ast.Import | ast.ImportFrom, alias: ast.alias) -> object:
        if isinstance(node, ast.Import):
            return self.module.import_module(alias.name if alias.asname else get_bound_name(alias))
        return self.get_attribute(self.module.import_module("." * node.level + (node.module or "")), alias.name)

    def _attempt(self, statements: list[ast.stmt]) -> Exception | None:
        """Run a block that may not be reached, and return what ended it early."""
        try:
            self.run(statements)
        except (RaisedError, _ReturnError, _JumpError) as ending:
            return ending
        return None

    def _if(self, node: ast.If | ast.While) -> None:
        truth = is_true(self.evaluate(node.test)) if isinstance(node, ast.If) else None
        if truth is not None:
            self.run(node.body if truth else node.orelse)
            return
        before = dict(self.scope.variables)
        first = self._attempt(node.body)
        after_first, self.scope.variables = self.scope.variables, before
        second = self._attempt(node.orelse)
        if first and second:
            raise second if isinstance(first, RaisedError) else first
        if second:
            self.scope.variables = after_first
        elif not first:
            for name, value in after_first.items():
                before[name] = _merge(before.get(name, value), value)

    def _for(self, node: ast.For) -> None:
        items = list_items(self.evaluate(node.iter))
        for item in items:
            self.module.count_step()
            self.assign(node.target, item)
            if operations.is_open([item]):
                self._attempt(node.body)
            else:
                with contextlib.suppress(_JumpError):
                    self.run(node.body)
        self._attempt(node.orelse)

    def _try(self, node: ast.Try) -> None:
        try:
            self.run(node.body)
        except RaisedError as error:
            handler = next((handler for handler in node.handlers if _catches(handler, error.kind)), None)
            if handler is None:
                raise
            self.run(handler.body)
        else:
            self.run(node.orelse)
        self.run(node.finalbody)

    def _with(self, node: ast.With) -> None:
        if any(get_last_name(item.context_expr) == "suppress" for item in node.items):
            with contextlib.suppress(RaisedError):
                self.run(node.body)
        else:
            self.run(node.body)

    def _match(self, node: ast.Match) -> None:
        subject = self.evaluate(node.subject)
        for case in node.cases:
            matches = None if case.guard else self._matches(case.pattern, subject)
            if matches:
                self.run(case.body)
                return
            if matches is None:
                self._attempt(case.body)

    def _matches(self, pattern: ast.pattern, subject: object) -> bool | None:
        if isinstance(pattern, ast.MatchAs) and pattern.pattern is None:
            return True
        choices = pattern.patterns if isinstance(pattern, ast.MatchOr) else [pattern]
        values = [self.evaluate(one.value) if isinstance(one, ast.MatchValue) else UNKNOWN for one in choices]
        return operations.contains(values, subject)

    def _return(self, node: ast.Return) -> None:
        self._results.append(self.evaluate(node.value) if node.value else None)
        raise _ReturnError

    def _raise(self, node: ast.Raise) -> None:
        raise RaisedError(get_last_name(node.exc) if node.exc else "")

    def _jump(self, _: ast.Break | ast.Continue) -> None:
        raise _JumpError

    def _expression(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        value = self.evaluate(node.value) if node.value else UNKNOWN
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            self.assign(target, value)

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        self.assign(node.target, operations.combine(node.op, self.evaluate(node.target), self.evaluate(node.value)))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            self.scope.variables[get_bound_name(alias)] = self.import_name(node, alias)

    def _definition(self, node: FunctionNode | ast.ClassDef) -> None:
        value = Class(node, self.scope) if isinstance(node, ast.ClassDef) else Function(node, self.scope)
        self.scope.variables[node.name] = value


def _merge(one: object, other: object) -> object:
    """Return the value of a variable after two branches."""
    if one is other:
        return one
    if isinstance(one, Container) and isinstance(other, Container):
        return operations.combine(ast.BitOr(), one, other)
    return UNKNOWN


def _catches(handler: ast.ExceptHandler, kind: str) -> bool:
    if handler.type is None:
        return True
    caught = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return any(get_last_name(one) in (kind, _BASE_EXCEPTIONS.get(kind), "Exception", "BaseException") for one in caught)


def _bind_parameters(node: FunctionNode, arguments: list[object], keywords: dict[str, object]) -> dict[str, object]:
    parameters = node.args
    positional = [*parameters.posonlyargs, *parameters.args]
    variables: dict[str, object] = {one.arg: UNKNOWN for one in ast.walk(parameters) if isinstance(one, ast.arg)}
    defaults = [
        *zip(reversed(positional), reversed(parameters.defaults), strict=False),
        *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
    ]
    variables.update({one.arg: default.value for one, default in defaults if isinstance(default, ast.Constant)})
    variables.update({one.arg: value for one, value in zip(positional, arguments, strict=False)})
    return variables | keywords


_METHODS: dict[type[ast.stmt], Callable[[Interpreter, Any], None]] = {
    **dict.fromkeys((ast.If, ast.While), Interpreter._if),
    ast.For: Interpreter._for,
    ast.Try: Interpreter._try,
    ast.With: Interpreter._with,
    ast.Match: Interpreter._match,
    ast.Return: Interpreter._return,
    ast.Raise: Interpreter._raise,
    **dict.fromkeys((ast.Break, ast.Continue), Interpreter._jump),
    ast.Expr: Interpreter._expression,
    **dict.fromkeys((ast.Assign, ast.AnnAssign), Interpreter._assignment),
    ast.AugAssign: Interpreter._augmented_assignment,
    **dict.fromkeys((ast.Import, ast.ImportFrom), Interpreter._import),
    **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef), Interpreter._definition),
}
