"""A matrix file as TOML values that know their lines, and the mistakes found in it."""

import codecs
import contextlib
import re
import tomllib
from collections.abc import Callable, Collection, Iterator
from functools import cached_property
from typing import Any, TypeVar

from dlc_matrix.errors import MatrixError
from dlc_matrix.matrix.positions import KeyPath, line_numbers
from dlc_matrix.matrix.spelling import usual_key, usual_path

T = TypeVar("T")

LARGEST = 2**20


class Decimal(str):
    """A bare TOML float as it was typed, since 3.10 must not become 3.1."""


class Invalid(ValueError):
    """A value is wrong. The message names the cause and the fix; the reader adds the place."""


class Document:
    def __init__(self, name: str, content: bytes, verbatim: Collection[str] = ()) -> None:
        self.name = name
        self._verbatim = verbatim
        self._text = self._decode(content)
        self._mistakes: dict[str, int] = {}
        try:
            self.values: dict[str, Any] = self._respelled(tomllib.loads(self._text, parse_float=Decimal), ())
        except tomllib.TOMLDecodeError as error:
            raise MatrixError([self._explain_syntax(str(error))]) from None
        except RecursionError:
            raise MatrixError([f"{name}:1: lists or tables are nested too deeply; flatten them"]) from None

    def place(self, path: KeyPath) -> str:
        return f"{self.name}:{self._line(path)}"

    def describe(self, path: KeyPath, message: str) -> str:
        # The section is left out of the key: the line says which one it is.
        keys = [part for part in path if isinstance(part, str)]
        return f"{self.place(path)}: {'.'.join(keys[1:] or keys)}: {message}"

    def mistake(self, path: KeyPath, message: str) -> None:
        self._mistakes[self.describe(path, message)] = self._line(path)

    @contextlib.contextmanager
    def collect_errors(self, path: KeyPath) -> Iterator[None]:
        """Record an invalid value in the block as an error at `path`, and continue after the block."""
        try:
            yield
        except Invalid as error:
            self.mistake(path, str(error))

    def parse_items(self, raw: object, path: KeyPath, parse: Callable[[object], T]) -> list[tuple[KeyPath, T]]:
        """Return the valid items of a list with their paths. A single value counts as a list of one item."""
        items = [((*path, n), item) for n, item in enumerate(raw)] if isinstance(raw, list) else [(path, raw)]
        parsed = []
        for item_path, item in items:
            with self.collect_errors(item_path):
                parsed.append((item_path, parse(item)))
        return parsed

    def has_mistake(self, path: KeyPath) -> bool:
        return self._line(path) in self._mistakes.values()

    def raise_mistakes(self) -> None:
        if self._mistakes:
            raise MatrixError(sorted(self._mistakes, key=self._mistakes.__getitem__))

    @cached_property
    def _lines(self) -> dict[KeyPath, int]:
        return {usual_path(path, self._verbatim): line for path, line in line_numbers(self._text).items()}

    def _respelled(self, value: Any, path: KeyPath) -> Any:
        if isinstance(value, list):
            return [self._respelled(item, (*path, n)) for n, item in enumerate(value)]
        if not isinstance(value, dict):
            return value
        usual = {}
        for typed, item in value.items():
            if (key := usual_key(path, typed, self._verbatim)) in usual:
                self.mistake((*path, key), f'"{typed}" sets it a second time; keep one of the two')
            usual[key] = self._respelled(item, (*path, key))
        return usual

    def _line(self, path: KeyPath) -> int:
        while path and path not in self._lines:
            path = path[:-1]
        return self._lines.get(path, 1)

    def _decode(self, content: bytes) -> str:
        if len(content) > LARGEST:
            raise MatrixError([f"{self.name}:1: the file is over the limit of 1 MiB; is it the matrix?"])
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        try:
            text = content.decode("utf-16" if utf16 else "utf-8-sig")
        except UnicodeDecodeError as error:
            line = content.count(b"\n", 0, error.start) + 1
            raise MatrixError([f"{self.name}:{line}: this is not UTF-8; save the file as UTF-8"]) from None
        if "\0" in text:
            raise MatrixError([f"{self.name}:1: this is not UTF-8; save the file as UTF-8"])
        return re.sub(r"\r\n?", "\n", text)

    def _explain_syntax(self, error: str) -> str:
        lines = self._text.split("\n")
        position = re.search(r" \(at (?:line (\d+), column \d+|end of document)\)", error)
        number = int(position[1]) if position and position[1] else len(self._text.rstrip().split("\n"))
        line = lines[number - 1].strip()
        cause = error[: position.start()] if position else error
        fix = ""
        if re.search("[\u2018\u2019\u201c\u201d]", line):
            fix = '; use straight quotes (")'
        elif re.search("[\u00a0\u200b\u202f\ufeff]", lines[number - 1]):
            fix = "; the line holds an invisible character, so type it again"
        elif re.search(r"[=\[,]\s*(\d+\.\d+\.\d|(?!true|false)[A-Za-z<>])", line) and "=" in line:
            fix = '; text and versions need quotes, as in torch = "2.8.0"'
        return f"{self.name}:{number}: not valid TOML: {cause}, in `{line}`{fix}"
