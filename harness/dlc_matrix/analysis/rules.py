"""Reads the rules of diagnosis: the user's own, then the shipped ones."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from dlc_matrix.analysis.patterns import Pattern
from dlc_matrix.errors import MatrixError, UsageError
from dlc_matrix.matrix.document import MAX_FILE_SIZE, Document, InvalidValueError, KeyPath
from dlc_matrix.results.diagnosis import BLAMES, Diagnosis
from dlc_matrix.util.text import suggest_choice

FORMAT = 1
SHIPPED = Path(__file__).with_name("data") / "rules.toml"
PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")

_TEXTS = ("kind", "blame", "cause", "fix")
_PATTERNS = ("match", "unless", "after", "raised-in")
_SWITCHES = ("warning", "alone", "last")


@dataclass(frozen=True)
class Rule:
    advice: Diagnosis  # with placeholders, and without evidence
    match: tuple[Pattern, ...]
    unless: tuple[Pattern, ...] = ()
    after: tuple[Pattern, ...] = ()
    raised_in: tuple[Pattern, ...] = ()
    warning: bool = False
    alone: bool = False
    last: bool = False


@dataclass(frozen=True)
class Rules:
    for_logs: tuple[Rule, ...]  # the first that a log shows wins
    for_reasons: Mapping[str, Diagnosis]  # by `reason.code`


def load_rules(own: Path | None = None) -> Rules:
    shipped = _shipped()
    if own is None:
        return shipped
    theirs = _read(own)
    return Rules(theirs.for_logs + shipped.for_logs, {**shipped.for_reasons, **theirs.for_reasons})


@cache
def _shipped() -> Rules:
    return _read(SHIPPED)


def _read(path: Path) -> Rules:
    document = _document(path)
    _check_top(document)
    for_logs, for_reasons = [], {}
    for place, table in _tables(document, "rule"):
        try:
            for_logs.append(_rule(table))
        except InvalidValueError as error:
            raise _refusal(document, place, table.get("kind"), error) from None
    for place, table in _tables(document, "reason"):
        try:
            _check_keys(table, ("code", *_TEXTS))
            for_reasons[_text(table, "code")] = _advice(table)
        except InvalidValueError as error:
            raise _refusal(document, place, table.get("code"), error) from None
    document.raise_errors()
    return Rules(tuple(for_logs), for_reasons)


def _document(path: Path) -> Document:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the rules: {error.strerror}; check the path") from None
    if len(content) > MAX_FILE_SIZE:
        raise UsageError(f"{path}: the file is over the limit of 1 MiB; is it the rules file?")
    try:
        return Document(str(path), content)
    except MatrixError as error:
        if "Unescaped '\\'" not in str(error):
            raise
        place = str(error).partition(": not valid TOML")[0]
        raise UsageError(f"{place}: \\ is special in double quotes; put the pattern in single quotes") from None


def _check_top(document: Document) -> None:
    found = document.values.get("format")
    if found is None:
        raise UsageError(f"{document.name}:1: format is missing; begin the file with `format = {FORMAT}`")
    if found != FORMAT:
        fix = "upgrade dlc-matrix" if isinstance(found, int) and found > FORMAT else f"write `format = {FORMAT}`"
        raise UsageError(f"{document.place(('format',))}: this release reads format {FORMAT}, not {found!r}; {fix}")
    known = ("format", "rule", "reason")
    for key in document.values:
        if key not in known:
            raise UsageError(f'{document.place((key,))}: unknown key "{key}"; {suggest_choice(key, known)}')


def _tables(document: Document, key: str) -> list[tuple[KeyPath, dict[str, Any]]]:
    tables = document.values.get(key, [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{document.place((key,))}: {key} is not a list of tables; begin each with [[{key}]]")
    return [((key, number), table) for number, table in enumerate(tables)]


def _refusal(document: Document, place: KeyPath, name: object, error: InvalidValueError) -> UsageError:
    which = f'"{name}"' if name and isinstance(name, str) else int(place[1]) + 1
    return UsageError(f"{document.place(place)}: {place[0]} {which}: {error}")


def _rule(table: dict[str, Any]) -> Rule:
    _check_keys(table, (*_TEXTS, *_PATTERNS, *_SWITCHES))
    advice = _advice(table)
    match, unless, after, raised_in = (_patterns(table, key) for key in _PATTERNS)
    warning, alone, last = (_switch(table, key) for key in _SWITCHES)
    if not match:
        raise InvalidValueError("match is missing; give a regular expression for a line of the log")
    for name in PLACEHOLDER.findall(advice.cause + advice.fix):
        if (lacking := _without_group(name, match)) and (not raised_in or _without_group(name, raised_in)):
            raise InvalidValueError(
                f"{{{name}}} is not captured by '{lacking[0].source}'; add a group (?P<{name}>...) to it"
            )
    return Rule(advice, match, unless, after, raised_in, warning, alone, last)


def _without_group(name: str, patterns: tuple[Pattern, ...]) -> list[Pattern]:
    return [pattern for pattern in patterns if name not in pattern.regex.groupindex]


def _check_keys(table: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in table:
        if key not in known:
            raise InvalidValueError(f'unknown key "{key}"; {suggest_choice(key, known)}')


def _advice(table: dict[str, Any]) -> Diagnosis:
    kind, blame, cause, fix = (_text(table, key) for key in _TEXTS)
    if blame.lower() not in BLAMES:
        raise InvalidValueError(f'blame cannot be "{blame}"; {suggest_choice(blame, BLAMES)}')
    return Diagnosis(kind, blame.lower(), cause, fix)


def _text(table: dict[str, Any], key: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise InvalidValueError(f"{key} is {value!r}, which is not text; put it in quotes")
    if not value.strip():
        raise InvalidValueError(f'{key} is missing; add {key} = "..."')
    return " ".join(value.split())


def _switch(table: dict[str, Any], key: str) -> bool:
    value = table.get(key, False)
    if not isinstance(value, bool):
        raise InvalidValueError(f"{key} is {value!r}; write true or false, without quotes")
    return value


def _patterns(table: dict[str, Any], key: str) -> tuple[Pattern, ...]:
    value = table.get(key, [])
    return tuple(_pattern(key, source) for source in (value if isinstance(value, list) else [value]))


def _pattern(key: str, source: object) -> Pattern:
    if not isinstance(source, str):
        raise InvalidValueError(f"{key} holds {source!r}, which is not text; put it in single quotes")
    if "\b" in source:
        raise InvalidValueError(f"{key} has \\b in double quotes, where it is a backspace; use single quotes")
    if "\n" in source or re.search(r"(?<!\\)(?:\\\\)*\\n", re.sub(r"\[\^.*?\]", "", source)):
        raise InvalidValueError(
            f"{key} has a line break, but it sees one line at a time; put the earlier line in after"
        )
    pattern = Pattern(source)
    try:
        matches_anything = pattern.regex.search("")
    except (re.error, OverflowError, RecursionError) as error:
        fix = "put \\ before a sign that is meant as it stands"
        raise InvalidValueError(f"{key} '{source}' is not a regular expression: {error}; {fix}") from None
    if matches_anything:
        raise InvalidValueError(f"{key} '{source}' matches an empty line; give text that the line must hold")
    return pattern
