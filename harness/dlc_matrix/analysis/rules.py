"""Loads the diagnosis rules. The user's rules take precedence over the built-in ones."""

import re
import string
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from dlc_matrix.errors import MatrixError, UsageError
from dlc_matrix.matrix.document import MAX_FILE_SIZE, Document, InvalidValueError, KeyPath
from dlc_matrix.results.model import BLAMES, Confidence, Diagnosis
from dlc_matrix.util.text import suggest_choice

# One element of a regular expression, and the quantifier after it.
_ELEMENT = re.compile(
    r"(\\(?:x..|u.{4}|U.{8}|N\{.*?\}|\d+|.)|\[\^?\]?(?:\\.|[^\]\\])*\]|.)((?:[*+?]|\{\d*,?\d*\})[?+]?)?", re.S
)
# Comments and verbose mode change the meaning of brackets and spaces.
_COMMENTED = re.compile(r"\(\?(?:#|[a-zA-Z]*x)")
_ONLY_LETTERS = bytes(byte if chr(byte) in string.ascii_lowercase else ord(" ") for byte in range(256))


@dataclass(frozen=True)
class Pattern:
    """A case-insensitive regular expression, with the literal text that lets a search skip most lines."""

    source: str

    @cached_property
    def regex(self) -> re.Pattern[str]:
        return re.compile(self.source, re.IGNORECASE)

    @cached_property
    def literals(self) -> tuple[str, ...]:
        """The lower-case substrings that every match contains, longest first, or `("",)` if none is known."""
        if _COMMENTED.search(self.source):
            return ("",)
        runs, depth = [""], 0
        for element, quantifier in _ELEMENT.findall(self.source):
            if element == "|" and not depth:
                return ("",)
            depth += (element == "(") - (element == ")")
            if not depth and not quantifier and _is_literal(element):
                runs[-1] += element[-1].lower()
            elif runs[-1]:
                runs.append("")
        return tuple(sorted(runs, key=len, reverse=True))

    @cached_property
    def words(self) -> tuple[bytes, ...]:
        return tuple(sorted(_extract_words(" ".join(self.literals)), key=len, reverse=True))


def build_vocabulary(lowered: str) -> bytes:
    """Return the distinct words of a text. Logs are repetitive, so this is much quicker to search than the text."""
    return b" ".join(_extract_words(lowered))


def _extract_words(lowered: str) -> set[bytes]:
    return set(lowered.encode(errors="replace").translate(_ONLY_LETTERS).split())


def _is_literal(element: str) -> bool:
    if len(element) == 2 and element[0] == "\\":
        return element[1] in string.punctuation
    return len(element) == 1 and element.isascii() and element not in ".^$()"


FORMAT = 1
BUILTIN_RULES = Path(__file__).with_name("data") / "rules.toml"
PLACEHOLDER = re.compile(r"\{([A-Za-z_]\w*)\}")

_TEXT_KEYS = ("kind", "blame", "cause", "fix")
_PATTERN_KEYS = ("match", "unless", "after", "raised-in")
_BOOLEAN_KEYS = ("warning", "alone", "last", "fallback")


@dataclass(frozen=True)
class Rule:
    """A `[[rule]]` table. docs/reference/diagnosis.md describes the keys."""

    template: Diagnosis  # has placeholders and no evidence
    match: tuple[Pattern, ...]
    unless: tuple[Pattern, ...] = ()
    after: tuple[Pattern, ...] = ()
    raised_in: tuple[Pattern, ...] = ()
    warning: bool = False
    alone: bool = False
    last: bool = False
    fallback: bool = False
    builtin: bool = False


@dataclass(frozen=True)
class Rules:
    for_logs: tuple[Rule, ...]  # in order of precedence
    for_reasons: Mapping[str, Diagnosis]  # by `reason.code`

    def find_candidates(self, vocabulary: bytes) -> list[int]:
        """Return the positions in `for_logs` of the rules that may match a text with these words."""
        present = [word for word in self._patterns_by_word if word in vocabulary]
        found = (pair for word in present for pair in self._patterns_by_word[word])
        return sorted({rank for rank, pattern in found if all(map(vocabulary.__contains__, pattern.words))})

    @cached_property
    def _patterns_by_word(self) -> dict[bytes, list[tuple[int, Pattern]]]:
        """Each pattern and its rule's position, under the longest word that a match contains."""
        patterns = defaultdict(list)
        for rank, rule in enumerate(self.for_logs):
            for pattern in rule.match:
                patterns[pattern.words[0] if pattern.words else b""].append((rank, pattern))
        return patterns


def load_rules(user_file: Path | None = None) -> Rules:
    builtin = _load_builtin_rules()
    if user_file is None:
        return builtin
    user = _load_file(user_file)
    return Rules(user.for_logs + builtin.for_logs, {**builtin.for_reasons, **user.for_reasons})


@cache
def _load_builtin_rules() -> Rules:
    # Checking the patterns means compiling them all, although a log needs only a few. A test checks these.
    rules = _load_file(BUILTIN_RULES, check_patterns=False)
    return replace(rules, for_logs=tuple(replace(rule, builtin=True) for rule in rules.for_logs))


def _load_file(path: Path, *, check_patterns: bool = True) -> Rules:
    document = _load_document(path)
    _check_top_level(document)
    for_logs, for_reasons = [], {}
    for location, table in _list_tables(document, "rule"):
        try:
            for_logs.append(_parse_rule(table))
            if check_patterns:
                _check_patterns(for_logs[-1])
        except InvalidValueError as error:
            raise _make_error(document, location, table.get("kind"), error) from None
    for location, table in _list_tables(document, "reason"):
        try:
            _check_keys(table, ("code", *_TEXT_KEYS, "certain"))
            for_reasons[_parse_text(table, "code")] = _parse_diagnosis(table)
        except InvalidValueError as error:
            raise _make_error(document, location, table.get("code"), error) from None
    document.raise_errors()
    return Rules(tuple(for_logs), for_reasons)


def _load_document(path: Path) -> Document:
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
        location = str(error).partition(": not valid TOML")[0]
        raise UsageError(f"{location}: \\ is special in double quotes; put the pattern in single quotes") from None


def _check_top_level(document: Document) -> None:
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


def _list_tables(document: Document, key: str) -> list[tuple[KeyPath, dict[str, Any]]]:
    tables = document.values.get(key, [])
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise UsageError(f"{document.place((key,))}: {key} is not a list of tables; begin each with [[{key}]]")
    return [((key, number), table) for number, table in enumerate(tables)]


def _make_error(document: Document, location: KeyPath, name: object, error: InvalidValueError) -> UsageError:
    label = f'"{name}"' if name and isinstance(name, str) else int(location[1]) + 1
    return UsageError(f"{document.place(location)}: {location[0]} {label}: {error}")


def _parse_rule(table: dict[str, Any]) -> Rule:
    _check_keys(table, (*_TEXT_KEYS, "certain", *_PATTERN_KEYS, *_BOOLEAN_KEYS))
    template = _parse_diagnosis(table)
    match, unless, after, raised_in = (_parse_patterns(table, key) for key in _PATTERN_KEYS)
    warning, alone, last, fallback = (_parse_boolean(table, key) for key in _BOOLEAN_KEYS)
    if not match:
        raise InvalidValueError("match is missing; give a regular expression for a line of the log")
    return Rule(template, match, unless, after, raised_in, warning, alone, last, fallback)


def _check_patterns(rule: Rule) -> None:
    for key, patterns in zip(_PATTERN_KEYS, (rule.match, rule.unless, rule.after, rule.raised_in), strict=True):
        for pattern in patterns:
            _check_pattern(key, pattern)
    for name in PLACEHOLDER.findall(rule.template.cause + rule.template.fix):
        lacking = _find_without_group(name, rule.match)
        if lacking and (not rule.raised_in or _find_without_group(name, rule.raised_in)):
            raise InvalidValueError(
                f"{{{name}}} is not captured by '{lacking[0].source}'; add a group (?P<{name}>...) to it"
            )


def _find_without_group(name: str, patterns: tuple[Pattern, ...]) -> list[Pattern]:
    return [pattern for pattern in patterns if name not in pattern.regex.groupindex]


def _check_keys(table: dict[str, Any], known: tuple[str, ...]) -> None:
    for key in table:
        if key not in known:
            raise InvalidValueError(f'unknown key "{key}"; {suggest_choice(key, known)}')


def _parse_diagnosis(table: dict[str, Any]) -> Diagnosis:
    kind, blame, cause, fix = (_parse_text(table, key) for key in _TEXT_KEYS)
    if blame.lower() not in BLAMES:
        raise InvalidValueError(f'blame cannot be "{blame}"; {suggest_choice(blame, BLAMES)}')
    confidence = Confidence.CERTAIN if _parse_boolean(table, "certain") else Confidence.LIKELY
    return Diagnosis(kind, blame.lower(), cause, fix, confidence=confidence)


def _parse_text(table: dict[str, Any], key: str) -> str:
    value = table.get(key, "")
    if not isinstance(value, str):
        raise InvalidValueError(f"{key} is {value!r}, which is not text; put it in quotes")
    if not value.strip():
        raise InvalidValueError(f'{key} is missing; add {key} = "..."')
    return " ".join(value.split())


def _parse_boolean(table: dict[str, Any], key: str) -> bool:
    value = table.get(key, False)
    if not isinstance(value, bool):
        raise InvalidValueError(f"{key} is {value!r}; write true or false, without quotes")
    return value


def _parse_patterns(table: dict[str, Any], key: str) -> tuple[Pattern, ...]:
    value = table.get(key, [])
    return tuple(_parse_pattern(key, source) for source in (value if isinstance(value, list) else [value]))


def _parse_pattern(key: str, source: object) -> Pattern:
    if not isinstance(source, str):
        raise InvalidValueError(f"{key} contains {source!r}, which is not text; put it in single quotes")
    return Pattern(source)


def _check_pattern(key: str, pattern: Pattern) -> None:
    source = pattern.source
    if "\b" in source:
        raise InvalidValueError(f"{key} has \\b in double quotes, where it is a backspace; use single quotes")
    if "\n" in source or re.search(r"(?<!\\)(?:\\\\)*\\n", re.sub(r"\[\^.*?\]", "", source)):
        raise InvalidValueError(
            f"{key} has a line break, but patterns match one line at a time; use `after` for the earlier line"
        )
    try:
        matches_anything = pattern.regex.search("")
    except (re.error, OverflowError, RecursionError) as error:
        fix = "escape special characters with \\ to match them literally"
        raise InvalidValueError(f"{key} '{source}' is not a regular expression: {error}; {fix}") from None
    if matches_anything:
        raise InvalidValueError(f"{key} '{source}' matches an empty line; give text that the line must contain")
