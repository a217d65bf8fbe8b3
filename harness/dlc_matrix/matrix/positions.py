"""The line on which each key and list item of a TOML document starts. tomllib keeps no positions."""

import re
import tomllib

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


def line_numbers(document: str) -> dict[KeyPath, int]:
    """`document` must be valid TOML."""
    return _Scanner(document).scan()


class _Scanner:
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
                table = self._header()
            else:
                self._pair(table)
        return self._lines

    def _accept(self, token: str) -> bool:
        found = self._tokens[-1][0] == token
        if found:
            self._tokens.pop()
        return found

    def _key(self, end: str) -> list[str]:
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

    def _header(self) -> KeyPath:
        line = self._tokens[-1][1]
        repeats = self._accept("[")
        parts = self._key("]")
        path: KeyPath = ()
        for position, part in enumerate(parts, start=1):
            path += (part,)
            self._lines.setdefault(path, line)
            if repeats and position == len(parts):
                self._last_index[path] = self._last_index.get(path, -1) + 1
                self._accept("]")
            if path in self._last_index:
                path += (self._last_index[path],)
                self._lines.setdefault(path, line)
        return path

    def _pair(self, path: KeyPath) -> None:
        line = self._tokens[-1][1]
        for part in self._key("="):
            path += (part,)
            self._lines.setdefault(path, line)
        self._value(path)

    def _value(self, path: KeyPath) -> None:
        token, _ = self._tokens.pop()
        if token == "[":
            index = 0
            while not self._accept("]"):
                self._lines[(*path, index)] = self._tokens[-1][1]
                self._value((*path, index))
                self._accept(",")
                index += 1
        elif token == "{":
            while not self._accept("}"):
                self._pair(path)
                self._accept(",")
        elif re.fullmatch(r"\d{4}-\d\d-\d\d", token) and self._tokens and self._tokens[-1][0][2:3] == ":":
            self._tokens.pop()  # the time of a date that was written with a space
