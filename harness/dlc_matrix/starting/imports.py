"""Reads what one Python file imports and which pytest features it uses, without running it."""

import ast
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

# Larger files are generated code or data.
_MAX_FILE_SIZE = 2 * 2**20
# Decorators that never skip what they decorate.
_PLAIN_DECORATORS = frozenset({"fixture", "parametrize", "expand", "classmethod", "staticmethod"})


class ImportKind(IntEnum):
    """How certain it is that an import runs."""

    OPTIONAL = 0  # It is behind a condition, a `try` or a skip.
    DEFERRED = 1  # It is in a function, so only callers of that function need the module.
    REQUIRED = 2  # The file cannot be imported without the module.


@dataclass(frozen=True)
class Import:
    module: str  # The dotted name, with leading dots if the import is relative.
    kind: ImportKind


@dataclass
class Scan:
    imports: list[Import] = field(default_factory=list)
    marks: set[str] = field(default_factory=set)
    # The arguments of its tests and fixtures, and the names that could supply them.
    arguments: set[str] = field(default_factory=set)
    functions: set[str] = field(default_factory=set)


def scan_file(path: Path) -> Scan:
    """A file that cannot be read or parsed gives an empty result. pytest reports it when the tests run."""
    scan = Scan()
    try:
        if path.stat().st_size <= _MAX_FILE_SIZE:
            with warnings.catch_warnings(action="ignore"):
                _scan_block(ast.parse(path.read_bytes()).body, ImportKind.REQUIRED, scan)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return Scan()
    return scan


def _scan_block(statements: Iterable[ast.AST], kind: ImportKind, scan: Scan) -> None:
    for node in statements:
        if isinstance(node, ast.Import):
            scan.imports += [Import(alias.name, kind) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            # Each name may be a submodule.
            base = "." * node.level + (f"{node.module}." if node.module else "")
            scan.imports += [Import(base + alias.name, kind) for alias in node.names]
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            _scan_definition(node, kind, scan)
        elif isinstance(node, ast.Expr | ast.Assign):
            kind = _scan_expression(node.value, kind, scan)
            if isinstance(node, ast.Assign):  # A hook or a fixture can be the result of a call.
                scan.functions.update(target.id for target in node.targets if isinstance(target, ast.Name))
        else:
            inner = [child for child in ast.iter_child_nodes(node) if isinstance(child, ast.stmt | ast.ExceptHandler)]
            _scan_block(inner, ImportKind.OPTIONAL, scan)
            if isinstance(node, ast.If | ast.Try) and any(
                _get_called_name(child) == "skip" for child in ast.walk(node)
            ):
                kind = ImportKind.OPTIONAL


def _scan_definition(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, kind: ImportKind, scan: Scan) -> None:
    decorators = [decorator.func if isinstance(decorator, ast.Call) else decorator for decorator in node.decorator_list]
    scan.marks.update(filter(None, map(_get_mark_name, decorators)))
    scan.functions.add(node.name)
    if not isinstance(node, ast.ClassDef) and node.name.startswith("test"):
        parametrized = " ".join(map(ast.unparse, node.decorator_list))
        scan.arguments.update(argument.arg for argument in node.args.args if argument.arg not in parametrized)
    may_skip = any(_get_last_name(decorator) not in _PLAIN_DECORATORS for decorator in decorators)
    _scan_block(node.body, min(kind, ImportKind.OPTIONAL if may_skip else ImportKind.DEFERRED), scan)


def _scan_expression(value: ast.expr, kind: ImportKind, scan: Scan) -> ImportKind:
    """Return the kind of the imports that follow, which are optional after `pytest.importorskip`."""
    for item in value.elts if isinstance(value, ast.List) else [value]:
        if mark := _get_mark_name(item.func if isinstance(item, ast.Call) else item):
            scan.marks.add(mark)
    if not (isinstance(value, ast.Call) and _get_called_name(value) == "importorskip"):
        return kind
    if value.args and isinstance(value.args[0], ast.Constant):
        scan.imports.append(Import(str(value.args[0].value), ImportKind.OPTIONAL))
    return ImportKind.OPTIONAL


def _get_last_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else None


def _get_called_name(node: ast.AST) -> str | None:
    return _get_last_name(node.func) if isinstance(node, ast.Call) else None


def _get_mark_name(node: ast.AST) -> str | None:
    return node.attr if isinstance(node, ast.Attribute) and _get_last_name(node.value) == "mark" else None
