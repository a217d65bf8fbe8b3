"""Parses source that was written for an older or a newer Python than the one that runs this program."""

import ast
import re
import threading
import warnings

_GENERIC = re.compile(r"^([ \t]*(?:async def|def|class|type) \w+)\[", re.M)
# Each rewrite keeps the names that the source defines, and the number of its lines.
_REWRITES = (
    (re.compile(r"^([ \t]*)type (\w+ *=)", re.M), r"\1\2"),
    (re.compile(r"^([ \t]*)lazy (?=import |from )", re.M), r"\1"),
    (re.compile(r"^([ \t]*except) ([\w.]+|\(.*\))(?:, *[\w.]+)+ *:", re.M), r"\1 \2:"),
    (re.compile(r"^([ \t]*)(?:print|exec) +(?:>> *)?(?=[^(=\s])", re.M), r"\1_ = "),
    (re.compile(r"^([ \t]*raise [\w.]+), *", re.M), r"\1; "),
    (re.compile(r"\b(\d+|0x[\da-fA-F]+)L\b"), r"\1"),
)
# Python 3.11 can fail when two threads build syntax trees at once, and the warning filters are global.
_LOCK = threading.Lock()


def parse(text: str) -> ast.Module:
    """Raises SyntaxError if the text cannot be parsed even after rewriting."""
    try:
        return _parse(text)
    except SyntaxError:
        text = _remove_type_parameters(text)
        for pattern, replacement in _REWRITES:
            text = pattern.sub(replacement, text)
        return _parse(text)


def _parse(text: str) -> ast.Module:
    with _LOCK, warnings.catch_warnings(action="ignore"):
        try:
            return ast.parse(text)
        except (ValueError, RecursionError, MemoryError) as error:
            raise SyntaxError(str(error)) from None


def _remove_type_parameters(text: str) -> str:
    parts, position = [], 0
    while found := _GENERIC.search(text, position):
        parts.append(text[position : found.end(1)])
        depth, position = 0, len(text)
        for bracket in re.compile(r"[][]").finditer(text, found.end(1)):
            depth += 1 if bracket[0] == "[" else -1
            if depth == 0:
                position = bracket.end()
                break
        parts.append(" \\\n" * text.count("\n", found.end(1), position))
    return "".join([*parts, text[position:]])
