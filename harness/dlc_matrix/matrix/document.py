"""Loads a TOML file, normalises the spelling of its keys, and collects errors with the line of each."""

import contextlib
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, TypeVar

from dlc_matrix.errors import MatrixError
from dlc_matrix.util.encoding import decode_text

KeyPath = tuple[str | int, ...]

_TOKEN = re.compile(
    r'''
      \s+ | \#[^\n]*
    | (?P<token>
          """(?:\\.|[^\\])*?"{3,5} | \'\'\'.*?\'{3,5} | "(?:\\.|[^"\\])*" | \'[^\']*\'
        | [\[\]{}=,] | [^\s\[\]{}=,\#"\']+
      )
    ''',
    re.VERBOSE | re.DOTALL,
)


def find_line_numbers(document: str) -> dict[KeyPath, int]:
    """Return the line on which each key and list item starts, which tomllib does not record. The TOML must be valid."""
    return _LineScanner(document).scan()


class _LineScanner:
    def __init__(self, document: str) -> None:
        tokens = []
        line = 1
        for match in _TOKEN.finditer(document):
            if match["token"]:
                tokens.append((match["token"], line))
            line += match[0].count("\n")
        self._tokens = tokens[::-1]
        self._lines: dict[KeyPath, int] = {}
        self._last_index: dict[KeyPath, int] = {}

    def scan(self) -> dict[KeyPath, int]:
        table: KeyPath = ()
        while self._tokens:
            if self._accept("["):
                table = self._scan_header()
            else:
                self._scan_pair(table)
        return self._lines

    def _accept(self, token: str) -> bool:
        found = self._tokens[-1][0] == token
        if found:
            self._tokens.pop()
        return found

    def _scan_key(self, end: str) -> list[str]:
        text = ""
        while not self._accept(end):
            text += self._tokens.pop()[0]
        if re.fullmatch(r"[\w.-]+", text):
            return text.split(".")
        parts = []
        level = tomllib.loads(f"{text} = 0")
        while isinstance(level, dict):
            [(part, level)] = level.items()
            parts.append(part)
        return parts

    def _scan_header(self) -> KeyPath:
        line = self._tokens[-1][1]
        is_array = self._accept("[")
        parts = self._scan_key("]")
        path: KeyPath = ()
        for position, part in enumerate(parts, start=1):
            path += (part,)
            self._lines.setdefault(path, line)
            if is_array and position == len(parts):
                self._last_index[path] = self._last_index.get(path, -1) + 1
                self._accept("]")
            if path in self._last_index:
                path += (self._last_index[path],)
                self._lines.setdefault(path, line)
        return path

    def _scan_pair(self, path: KeyPath) -> None:
        line = self._tokens[-1][1]
        for part in self._scan_key("="):
            path += (part,)
            self._lines.setdefault(path, line)
        self._scan_value(path)

    def _scan_value(self, path: KeyPath) -> None:
        token, _ = self._tokens.pop()
        if token == "[":
            index = 0
            while not self._accept("]"):
                self._lines[(*path, index)] = self._tokens[-1][1]
                self._scan_value((*path, index))
                self._accept(",")
                index += 1
        elif token == "{":
            while not self._accept("}"):
                self._scan_pair(path)
                self._accept(",")
        elif re.fullmatch(r"\d{4}-\d\d-\d\d", token) and self._tokens and self._tokens[-1][0][2:3] == ":":
            self._tokens.pop()  # Skip the time of a date-time that is written with a space.


T = TypeVar("T")

MAX_FILE_SIZE = 2**20


class RawFloat(str):
    """An unquoted TOML float, kept as the text that was written so that 3.10 does not become 3.1."""


class InvalidValueError(ValueError):
    """A value is invalid. The message gives the cause and the fix, and the parser adds the file and line."""


class Document:
    """The values of a TOML file and the errors found in them. Keys in the `verbatim` tables are not normalised."""

    def __init__(self, name: str, content: bytes, verbatim: Collection[str] = ()) -> None:
        self.name = name
        self._verbatim = verbatim
        self._text = self._decode(content)
        self._errors: dict[str, int] = {}
        try:
            self.values: dict[str, Any] = self._normalize_keys(tomllib.loads(self._text, parse_float=RawFloat), ())
        except tomllib.TOMLDecodeError as error:
            raise MatrixError([self._explain_syntax_error(str(error))]) from None
        except RecursionError:
            raise MatrixError([f"{name}:1: lists or tables are nested too deeply; flatten them"]) from None

    def place(self, path: KeyPath) -> str:
        """Return the location of a key as "file:line"."""
        return f"{self.name}:{self._find_line(path)}"

    def describe(self, path: KeyPath, message: str) -> str:
        # The name of the section is omitted, because the line number identifies it.
        keys = [part for part in path if isinstance(part, str)]
        return f"{self.place(path)}: {'.'.join(keys[1:] or keys)}: {message}"

    def add_error(self, path: KeyPath, message: str) -> None:
        self._errors[self.describe(path, message)] = self._find_line(path)

    @contextlib.contextmanager
    def collect_errors(self, path: KeyPath) -> Iterator[None]:
        """Record an invalid value in the block as an error at `path`, and continue after the block."""
        try:
            yield
        except InvalidValueError as error:
            self.add_error(path, str(error))

    def parse_items(self, raw: object, path: KeyPath, parse: Callable[[object], T]) -> list[tuple[KeyPath, T]]:
        """Return the valid items of a list with their paths. A single value counts as a list of one item."""
        items = [((*path, n), item) for n, item in enumerate(raw)] if isinstance(raw, list) else [(path, raw)]
        parsed = []
        for item_path, item in items:
            with self.collect_errors(item_path):
                parsed.append((item_path, parse(item)))
        return parsed

    def has_error(self, path: KeyPath) -> bool:
        """Return whether an error has been recorded on this key's line."""
        return self._find_line(path) in self._errors.values()

    def raise_errors(self) -> None:
        if self._errors:
            raise MatrixError(sorted(self._errors, key=self._errors.__getitem__))

    @cached_property
    def _lines(self) -> dict[KeyPath, int]:
        return {_normalize_path(path, self._verbatim): line for path, line in find_line_numbers(self._text).items()}

    def _normalize_keys(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, list):
            return [self._normalize_keys(item, (*path, n)) for n, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        normalized = {}
        for typed, item in value.items():
            if (key := _normalize_key(path, typed, self._verbatim)) in normalized:
                self.add_error((*path, key), f'"{typed}" sets it a second time; keep one of the two')
            normalized[key] = self._normalize_keys(item, (*path, key))
        return normalized

    def _find_line(self, path: KeyPath) -> int:
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def _decode(self, content: bytes) -> str:
        if len(content) > MAX_FILE_SIZE:
            raise MatrixError([f"{self.name}:1: the file is over the limit of 1 MiB; check that it is the right file"])
        try:
            text = decode_text(content, strict=True)
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            raise MatrixError([f"{self.name}:{line}: this is not UTF-8; save the file as UTF-8"]) from None
        if "\0" in text:
            raise MatrixError([f"{self.name}:1: this is not UTF-8; save the file as UTF-8"])
        return re.sub(r"\r\n?", "\n", text)

    def _explain_syntax_error(self, error: str) -> str:
        lines = self._text.split("\n")
        position = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", error)
        number = int(position[1]) if position and position[1] else len(self._text.rstrip().split("\n"))
        line = lines[number - 1].strip()
        cause = error[: position.start()] if position else error
        fix = ""
        if re.search("[\u2018\u2019\u201c\u201d]", line):
            fix = '; use straight quotes (")'
        elif re.search("[\u00a0\u200b\u202f\ufeff]", lines[number - 1]):
            fix = "; the line contains an invisible character, so type it again"
        elif re.search(r"[=\[,]\s*(\d+\.\d+\.\d|(?!true|false)[A-Za-z<>])", line) and "=" in line:
            fix = '; text and versions need quotes, as in torch = "2.8.0"'
        return f"{self.name}:{number}: not valid TOML: {cause}, in `{line}`{fix}"


_ALIASES = {
    "pytorch": "torch",
    "tf": "tensorflow",
    "paddle": "paddlepaddle",
    "py": "python",
    "default": "defaults",
    "overrides": "override",
}


def _normalize_key(parents: KeyPath, key: str, verbatim: Collection[str]) -> str:
    """Return the standard spelling of a key. `parents` must already be normalised."""
    keys = [part for part in parents if isinstance(part, str)]
    group = keys[-1] if keys else None
    if group in verbatim:
        return key
    normalized = key.strip().lower().replace("_", "-")
    if group == "packages":
        return "torch" if normalized == "pytorch" else key
    if group == "indexes":
        return "pytorch" if normalized == "torch" else normalized
    if normalized == "default" and parents:  # Inside a table, this is a key of its own and not a typo for [defaults].
        return normalized
    # Accept the names that GitHub workflows use, such as python-version and cuda-version.
    normalized = normalized.removesuffix("-version")
    return _ALIASES.get(normalized, normalized)


def _normalize_path(path: KeyPath, verbatim: Collection[str]) -> KeyPath:
    normalized: KeyPath = ()
    for part in path:
        normalized = (*normalized, _normalize_key(normalized, part, verbatim) if isinstance(part, str) else part)
    return normalized
