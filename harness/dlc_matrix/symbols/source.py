"""Parses a module, and indexes its top-level statements by the names that they bind or change.

Function bodies are most of a module and are seldom needed, so each is parsed on first use.
"""

import ast
import bisect
import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from importlib.util import decode_source

from dlc_matrix.symbols.syntax import parse

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef

_STRING_OR_COMMENT = re.compile(
    r'"""[^"\\]*+(?:(?:\\.|"(?!""))[^"\\]*+)*+"""'
    r"|'''[^'\\]*+(?:(?:\\.|'(?!''))[^'\\]*+)*+'''"
    r'|"[^"\\\n]*+(?:\\.[^"\\\n]*+)*+"'
    r"|'[^'\\\n]*+(?:\\.[^'\\\n]*+)*+'"
    r"|#[^\n]*",
    re.S,
)
# A `def` line, and the lines after it that are blank, are indented further or close its parameter list.
_FUNCTION = re.compile(r"^([ \t]*+)(?:async )?def (\w+).*\n(?:\1[ \t)\]].*\n|[ \t]*\n)*+", re.M)
_USES_NAMESPACE = re.compile(r"globals\(\)|locals\(\)|vars\(\)|exec\(|setattr\(|modules\[")
_WRITES_NAMESPACE = re.compile(
    r"globals\(\)(?:\[[^\n]*\] *=[^=]|\.update|\.setdefault| *[,)\n])|setattr\(\s*sys\.modules\[__name__\]"
)


@dataclass(frozen=True)
class Statement:
    node: ast.stmt
    branches: tuple[int, ...] = ()  # The first line of each `if` or `else` block that it is in.
    fallback: bool = False  # It is in an `except` block.
    typing_only: bool = False  # It is under `if TYPE_CHECKING`.

    def runs_whenever(self, other: "Statement") -> bool:
        return other.branches[: len(self.branches)] == self.branches


class Source:
    """Raises SyntaxError if the module cannot be parsed."""

    def __init__(self, content: bytes) -> None:
        self._functions: list[str] = []
        self._expanded: dict[int, FunctionNode] = {}
        try:
            text = decode_source(content) + "\n"
        except (UnicodeError, LookupError) as error:
            raise SyntaxError(str(error)) from None
        self.text = _STRING_OR_COMMENT.sub(_shorten, text)
        self.outline = outline = _FUNCTION.sub(self._set_aside, self.text)
        self._function_text = "".join(self._functions)
        try:
            tree = parse(outline)
        except SyntaxError:  # A line inside some function is indented less than the function.
            self._functions, outline = [], text
            tree = parse(text)
        self.statements = list(flatten(tree.body))
        self.by_name: dict[str, list[Statement]] = {}
        self.stars: list[Statement] = []
        for statement in self.statements:
            for name in list_changed_names(statement.node):
                (self.stars if name == "*" else self.by_name.setdefault(name, [])).append(statement)
        # The statements that may create names through globals() or the like.
        lines = [outline.count("\n", 0, found.start()) + 1 for found in _USES_NAMESPACE.finditer(outline)]
        self.dynamic = [
            statement
            for statement in self.statements
            if isinstance(node := statement.node, ast.Assign | ast.Expr | ast.For)
            and bisect.bisect_left(lines, node.lineno) < bisect.bisect_right(lines, node.end_lineno or 0)
        ]

    def expand(self, node: FunctionNode) -> FunctionNode:
        """Return the function with its parameters and body. Raises SyntaxError if they cannot be parsed."""
        number = self._get_number(node)
        if number is None:
            return node
        if number not in self._expanded:
            text = self._functions[number]
            tree = parse(f"if True:\n{text}" if text[0].isspace() else text)
            function = next(found for found in ast.walk(tree) if isinstance(found, FunctionNode))
            function.decorator_list = node.decorator_list
            self._expanded[number] = function
        return self._expanded[number]

    def get_text(self, node: FunctionNode) -> str:
        number = self._get_number(node)
        return ast.unparse(node) if number is None else self._functions[number]

    def is_changed_by_function(self, name: str) -> bool:
        """Return whether a function adds to the module's container of this name."""
        pattern = rf"{re.escape(name)}(?:\[[^\n]*\] *=[^=]| *\+=|\.(?:append|extend|update|add|setdefault)\()"
        return bool(re.search(pattern, self._function_text))

    def has_function_that_creates(self, name: str) -> bool:
        """Return whether a function other than `__getattr__` may create this global name."""
        if "global" not in self._function_text:
            return False
        declared = re.compile(rf"^\s*global .*\b{re.escape(name)}\b", re.M)
        functions = (one.node for one in self.statements if isinstance(one.node, FunctionNode))
        texts = (self.get_text(node) for node in functions if node.name not in ("__getattr__", "__dir__"))
        return any(declared.search(text) or _WRITES_NAMESPACE.search(text) for text in texts)

    def _set_aside(self, match: re.Match[str]) -> str:
        self._functions.append(match[0])
        return f"{match[1]}def {match[2]}(): {len(self._functions) - 1}j\n"

    def _get_number(self, node: FunctionNode) -> int | None:
        match node.body:
            case [ast.Expr(ast.Constant(complex(imag=number)))] if self._functions:
                return int(number)
        return None


@lru_cache(maxsize=200)
def load_source(content: bytes) -> Source:
    """Neighbouring releases share most of their files."""
    return Source(content)


def _shorten(match: re.Match[str]) -> str:
    """Drop comments and put each string on one line, so that indentation alone shows where a function ends."""
    text = match[0]
    if text[0] == "#":
        return ""
    if "\n" not in text:
        return text
    # A string of bare words may be a list of names that is about to be split.
    words = text.strip("\"'")
    return f'"{" ".join(words.split())}"' if re.fullmatch(r"[\w\s]*", words) else '"..."'


def flatten(body: Iterable[ast.stmt], context: Statement | None = None) -> Iterator[Statement]:
    """Yield the statements of a module or class in order, including those inside `if`, `try` and `with`."""
    for node in body:
        here = replace(context, node=node) if context else Statement(node)
        if isinstance(node, ast.If):
            yield from _flatten_if(node, here)
        elif isinstance(node, ast.Try):
            yield from flatten([*node.body, *node.orelse], here)
            for handler in node.handlers:
                yield from flatten(handler.body, replace(here, fallback=True))
            yield from flatten(node.finalbody, here)
        elif isinstance(node, ast.With):
            yield from flatten(node.body, here)
        else:
            yield here


def _flatten_if(node: ast.If, here: Statement) -> Iterator[Statement]:
    test, body, other = node.test, node.body, node.orelse
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        test, body, other = test.operand, other, body
    if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.Or):
        test = test.values[0]  # As in `if TYPE_CHECKING or SLOW_IMPORT`.
    match test:
        case ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]):
            yield from flatten(other, here)
        case _ if get_last_name(test).endswith("TYPE_CHECKING") or getattr(test, "value", None) is False:
            yield from flatten(body, replace(here, typing_only=True))
            yield from flatten(other, here)
        case _:
            for block in filter(None, (body, other)):
                yield from flatten(block, replace(here, branches=(*here.branches, block[0].lineno)))


def get_last_name(node: ast.AST) -> str:
    """Return "c" for `a.b.c`, `a.b.c(...)` or `a.b.c[...]`, or an empty string if there is no such name."""
    while isinstance(node, ast.Call | ast.Subscript):
        node = node.func if isinstance(node, ast.Call) else node.value
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def get_bound_name(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def list_bound_names(node: ast.AST) -> list[str]:
    """Return the names that a statement or an assignment's target binds. A star import gives "*"."""
    match node:
        case ast.Import() | ast.ImportFrom():
            return [get_bound_name(alias) for alias in node.names]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return [node.name]
        case ast.Name():
            return [node.id]
        case ast.Assign(targets=parts) | ast.Tuple(elts=parts) | ast.List(elts=parts):
            return [name for part in parts for name in list_bound_names(part)]
        case ast.AnnAssign(target=part) | ast.Starred(value=part):
            return list_bound_names(part)
        case ast.For():
            return [name for part in (node.target, *_list_inner(node)) for name in list_bound_names(part)]
    return []


def list_changed_names(node: ast.stmt) -> Iterable[str]:
    """Return the names that a statement binds or deletes, and those whose value it changes in place."""
    targets: list[ast.expr] = []
    match node:
        case ast.Assign() | ast.Delete():
            targets = node.targets
        case ast.AugAssign(target=target) | ast.Expr(ast.Call(ast.Attribute(value=target))):
            targets = [target]
        case ast.For():
            inner = (name for part in _list_inner(node) for name in list_changed_names(part))
            return dict.fromkeys([*list_bound_names(node.target), *inner])
    return dict.fromkeys([*list_bound_names(node), *(name for one in targets for name in _list_roots(one))])


def _list_inner(loop: ast.For) -> list[ast.stmt]:
    return [statement.node for statement in flatten(loop.body)]


def _list_roots(node: ast.expr) -> list[str]:
    while isinstance(node, ast.Subscript):
        node = node.value
    return list_bound_names(node)


def list_strings(node: ast.AST) -> list[str]:
    return [part.value for part in ast.walk(node) if isinstance(part, ast.Constant) and isinstance(part.value, str)]


def find_listed_exports(content: bytes) -> list[str]:
    """Return the names in a file's literal `__all__`, which is much faster than parsing the file."""
    start = content.rfind(b"\n__all__")
    if start < 0 and not content.startswith(b"__all__"):
        return []
    with contextlib.suppress(ValueError):
        listed = re.sub(rb"#.*", b"", content[start + 1 : content.index(b"]", start + 1)])
        return [name.decode() for name in re.findall(rb"""["'](\w+)["']""", listed)]
    return []
