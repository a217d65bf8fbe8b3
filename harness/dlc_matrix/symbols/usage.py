"""Finds the names and keywords that a project's code uses from some modules."""

import ast
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from dlc_matrix.symbols.model import Symbol
from dlc_matrix.symbols.source import FunctionNode, get_bound_name, get_last_name

# A condition that chooses between releases, such as `version.parse(...) >= ...` or `_TORCH_GREATER_EQUAL_2_1`.
_RELEASE_TEST = re.compile(
    r"version|hasattr|getattr|signature|find_spec|greater|less_than|older|newer|at_?least|_[gl][te]_?v?\d|_v?\d+_\d"
    r"|_v\d|TYPE_CHECKING",
    re.I,
)
_CAUGHT = re.compile(r"\b(ImportError|ModuleNotFoundError|AttributeError|TypeError|(Base)?Exception)\b")


@dataclass(frozen=True)
class Use:
    symbol: Symbol
    file: str
    line: int
    is_guarded: bool  # It is behind a check of the version, or a `try`, so the code can do without it.

    @property
    def location(self) -> str:
        return f"{self.file}:{self.line}"


@dataclass(frozen=True)
class _Reference:
    path: str
    is_guarded: bool
    is_instance: bool = False
    is_member: bool = False  # An attribute of an instance. Its own attributes depend on its value.


def find_uses(tree: ast.Module, file: str, modules: Collection[str]) -> list[Use]:
    """`modules` are top-level names. Raises RecursionError if the code is nested very deeply."""
    finder = _Finder(file, modules)
    finder.visit(tree)
    return finder.finish()


class _Finder(ast.NodeVisitor):
    def __init__(self, file: str, modules: Collection[str]) -> None:
        self._file = file
        self._modules = modules
        self._names: dict[str, _Reference] = {}
        self._base: _Reference | None = None  # What `super()` refers to.
        self._is_guarded = False
        self._uses: list[Use] = []
        self._assigned: set[str] = set()
        self._has_lazy_annotations = False

    def finish(self) -> list[Use]:
        """An attribute that the project sets for itself says nothing about the package."""
        return [use for use in self._uses if use.symbol.path not in self._assigned]

    def visit_Import(self, node: ast.Import) -> None:
        for alias in node.names:
            path = alias.name if alias.asname else get_bound_name(alias)
            self._import(get_bound_name(alias), path, alias.name, alias)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> None:
        self._has_lazy_annotations |= node.module == "__future__" and any(a.name == "annotations" for a in node.names)
        for alias in node.names:
            path = f"{'.' * node.level}{node.module}.{alias.name}".removesuffix(".*")
            self._import(get_bound_name(alias), path, path, alias)

    def _import(self, name: str, path: str, imported: str, node: ast.alias) -> None:
        if path.partition(".")[0] in self._modules:
            # `import torch` in a `try` allows for torch not being installed, and says nothing of its release.
            self._names[name] = _Reference(path, self._is_guarded and "." in path)
            self._record(_Reference(imported, is_guarded=False), node.lineno)
        else:
            self._names.pop(name, None)

    def visit_Attribute(self, node: ast.Attribute) -> None:
        if reference := self._resolve(node):
            if isinstance(node.ctx, ast.Load):
                self._record(reference, node.lineno)
            else:
                self._assigned.add(reference.path)
        self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> None:
        reference = self._resolve(node.func)
        match node.func:
            case ast.Attribute(ast.Call(ast.Name("super")), "__init__"):
                reference = self._base
        if reference and not reference.is_instance:
            for keyword in node.keywords:
                if keyword.arg:
                    self._record(reference, node.lineno, keyword.arg)
        self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> None:
        if not isinstance(node.ctx, ast.Load):
            self._names.pop(node.id, None)

    def visit_Assign(self, node: ast.Assign) -> None:
        self.visit(node.value)
        reference = self._resolve(node.value)
        for target in node.targets:
            self.visit(target)
            if reference and isinstance(target, ast.Name):
                self._names[target.id] = replace(reference, is_guarded=reference.is_guarded or self._is_guarded)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> None:
        for part in filter(None, (node.value, node.target)):
            self.visit(part)

    def visit_arg(self, node: ast.arg) -> None:
        if node.annotation and not self._has_lazy_annotations:
            self.visit(node.annotation)

    def visit_FunctionDef(self, node: FunctionNode | ast.Lambda) -> None:
        names, was_guarded = dict(self._names), self._is_guarded
        self.visit(node.args)
        for parameter in ast.walk(node.args):
            if isinstance(parameter, ast.arg):
                self._names.pop(parameter.arg, None)
        if isinstance(node, ast.Lambda):
            self.visit(node.body)
        else:
            self._visit_definition(node)
        self._names, self._is_guarded = names, was_guarded

    visit_AsyncFunctionDef = visit_Lambda = visit_FunctionDef  # noqa: N815

    def visit_ClassDef(self, node: ast.ClassDef) -> None:
        names, was_guarded, outer_base = dict(self._names), self._is_guarded, self._base
        self._visit_all(node.bases)
        self._base = self._resolve(node.bases[0]) if len(node.bases) == 1 else None
        self._visit_definition(node)
        names.pop(node.name, None)
        self._names, self._is_guarded, self._base = names, was_guarded, outer_base

    def _visit_definition(self, node: FunctionNode | ast.ClassDef) -> None:
        self._visit_all(node.decorator_list)
        self._is_guarded |= any(map(_tests_release, node.decorator_list))
        self._visit_all(node.body)

    def visit_If(self, node: ast.If | ast.IfExp) -> None:
        is_test = _tests_release(node.test)
        self._visit_all(ast.iter_child_nodes(node), guarded=is_test)
        # After `if version < ...: return`, the rest of the function is for the other releases.
        if is_test and isinstance(node, ast.If) and _leaves(node.body[-1]):
            self._is_guarded = True

    visit_IfExp = visit_If  # noqa: N815

    def visit_BoolOp(self, node: ast.BoolOp) -> None:
        self._visit_all(node.values, guarded=_tests_release(node.values[0]))

    def visit_Try(self, node: ast.Try) -> None:
        is_caught = any(
            (not handler.type or _CAUGHT.search(ast.unparse(handler.type)))
            and not isinstance(handler.body[-1], ast.Raise)
            for handler in node.handlers
        )
        self._visit_all([*node.body, *node.orelse], guarded=is_caught)
        self._visit_all(node.handlers, guarded=True)
        self._visit_all(node.finalbody)

    def visit_With(self, node: ast.With) -> None:
        self._visit_all(node.items)
        contexts = [item.context_expr for item in node.items]
        catching = (one for one in contexts if get_last_name(one) in ("suppress", "raises", "assertRaises"))
        self._visit_all(node.body, guarded=any(_CAUGHT.search(ast.unparse(one)) for one in catching))

    def _visit_all(self, nodes: Iterable[ast.AST], *, guarded: bool = False) -> None:
        was_guarded = self._is_guarded
        self._is_guarded |= guarded
        for node in nodes:
            self.visit(node)
        self._is_guarded = was_guarded

    def _resolve(self, node: ast.expr) -> _Reference | None:
        if isinstance(node, ast.Name):
            return self._names.get(node.id)
        if isinstance(node, ast.Attribute) and (owner := self._resolve(node.value)) and not owner.is_member:
            return _Reference(f"{owner.path}.{node.attr}", owner.is_guarded, is_member=owner.is_instance)
        if isinstance(node, ast.Call) and (callee := self._resolve(node.func)):
            is_class = callee.path.rpartition(".")[2][:1].isupper() and not callee.is_instance
            return _Reference(callee.path, callee.is_guarded, is_instance=True) if is_class else None
        return None

    def _record(self, reference: _Reference, line: int, keyword: str | None = None) -> None:
        is_guarded = self._is_guarded or reference.is_guarded
        self._uses.append(Use(Symbol(reference.path, keyword), self._file, line, is_guarded))


def _tests_release(node: ast.expr) -> bool:
    names = (get_last_name(part) for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    return any(map(_RELEASE_TEST.search, names))


def _leaves(node: ast.stmt) -> bool:
    is_skip = isinstance(node, ast.Expr) and get_last_name(node.value) in ("skip", "skipTest")
    return is_skip or isinstance(node, ast.Return | ast.Continue)
