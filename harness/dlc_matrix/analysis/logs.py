"""Reads a log in chunks, and separates a program's own output from warnings and from quoted source code."""

import re
from collections.abc import Iterable, Iterator
from enum import Enum, auto
from functools import cached_property

from dlc_matrix.analysis.rules import Pattern, build_vocabulary

_CHUNK_CHARACTERS = 2**19
_CARRIED_LINES, _FRAME_LINES = 200, 12
# Longer lines are searched in overlapping pieces, which bounds the time of any one search.
_MAX_LINE_LENGTH, _OVERLAP = 2000, 500

EVIDENCE_LINES, _EVIDENCE_WIDTH = 3, 300
# A longer session of pytest is searched even if it passed, so that memory does not grow with the log.
_MAX_SESSION_CHARACTERS = 2**22

PASSING_SUMMARY = Pattern(r"^(?:=+ )?\d+ passed(?:, \d+ (?!error)\w+)* in \d")
FAILING_SUMMARY = Pattern(r"^(?:=+ )?(?:\d+ \w+, )*\d+ (?:failed|errors?)(?:, \d+ \w+)* in \d")

_COLOUR = re.compile(r"\x1b\[[0-9;?]{0,40}[A-Za-z]")
_PREFIXES = re.compile(
    r"""(?:
        (?:[^\t]{1,100}\t[^\t]{1,100}\t)?\ufeff?\[?\d{4}-\d\d-\d\dT[\d:.]{8,20}Z\]?(?:\ \d\d[OE][ +]|\ |$)  # CI
      | \[\d\d:\d\d:\d\d\](?:\ |$)
      | \#\d+\ \d+\.\d+(?:\ |$)                                 # BuildKit
      | \[(?:rank|default)\d+\]:\ ? | \[\d+,\d+\]<std\w+>:      # torchrun, mpirun
      | \ +\|(?:\ |$)                                           # an exception group
      | (?:worker|node|algo)-?\d+:(?:\ |$)                      # pdsh
    )*""",
    re.X,
)
_EXCEPTION_PREFIX = re.compile(r"\s*E(?: {3}|$)")
_TEST_ID = re.compile(
    r"(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(?:(?:FAILED|ERROR|RERUN) |[\d.]+s \w+ +)?"
    r"[^\s:]+\.py::[^\s\[]+(?:\[.*?\](?= - | [A-Z]| *$))?(?: - | |$)"
)
# The indented lines below one of these are source code.
_SOURCE_HEADER = re.compile(
    r'File ".*", line \d+(?:, in |$)|\S+:\d+:(?: in \S+| ?)$|_+ .* _+$|(?:_ ){5}|> {3}'
    r"|(?:async )?def \w+\(|@\w|\w+ += |During handling of the above|The above exception was"
)
_FRAME = re.compile(r'File "(.*)", line \d+|(\S+):\d+: in \S+$')
_PYTEST_LOCATION = re.compile(r"(\S+):\d+: \w+$")
_QUOTATION = re.compile(
    r"raise \w|(?:AssertionError: )?assert |except\b|(?:el)?if .*:$|with .*:$|# |[rf]{0,2}[\"'].*[\"'],?\)*$"
    r"|[\w.]+\(.*\)$|\+ |\d+ \| |\u2502 [\u2771 ]+\d+ |-+> \d+ |\d+ {4}"
    r"|#\d+ \[|Step \d+/\d+ :|(?:Expected regex|Regex): "
    r"|(?:\[gw\d+\] (?:\[ *\d+%\] )?)?(?:PASSED|SKIPPED|XFAIL|XPASS)\b"
)
_PYTHON_WARNING = re.compile(r":\d+: \w*Warning:(?: |$)")
_LOGGED_WARNING = re.compile(r"WARNING[\]: ]|^(?:W:|\w*[Ww]arning:|\[W\d*|W\d{4}) ")
_SECTION = re.compile(r"=+ (.*) =+$")


class LineKind(Enum):
    OUTPUT = auto()
    WARNING = auto()
    QUOTED = auto()  # source code, a shell trace or a test id, which may contain an error's text without being one


class LogChunk:
    """A few thousand lines of a log.

    The first `repeated` lines are the end of the previous chunk. The first `context` of them are not searched again.
    """

    def __init__(self, raw: list[str], context: int, repeated: int) -> None:
        self.raw = raw
        self.new_line_numbers = range(repeated, len(raw))
        self._context = context
        self._lowered = "\n".join(raw).lower()
        self.vocabulary = build_vocabulary(self._lowered)
        self._line_numbers: dict[Pattern, list[int]] = {}

    def find(self, pattern: Pattern, *, warnings: bool) -> Iterator[tuple[int, re.Match[str]]]:
        """Yield the line number and match for each matching line of output, and of warnings if `warnings` is set."""
        kinds = (LineKind.OUTPUT, LineKind.WARNING) if warnings else (LineKind.OUTPUT,)
        for number, match in self._find_all(pattern):
            if number >= self._context and self._line_kinds[number] in kinds:
                yield number, match

    def find_line_numbers(self, pattern: Pattern) -> list[int]:
        """Return the numbers of all matching lines, whatever their kind."""
        if pattern not in self._line_numbers:
            self._line_numbers[pattern] = [number for number, _ in self._find_all(pattern)]
        return self._line_numbers[pattern]

    def is_output(self, number: int) -> bool:
        return self._line_kinds[number] is LineKind.OUTPUT

    def get_text(self, number: int) -> str:
        """Return a line without its prefixes and indentation."""
        return _parse_line(self.raw[number])[0].lstrip()

    @cached_property
    def last_line_number(self) -> int | None:
        return next((number for number in reversed(range(len(self.raw))) if self.get_text(number)), None)

    def find_raising_file(self, number: int) -> str:
        """Return the file that raised the error on this line. Python prints it above the error, and pytest below."""
        for above in reversed(range(max(0, number - _FRAME_LINES), number)):
            if frame := _FRAME.match(self.get_text(above)):
                return frame[1] or frame[2]
            if strip_prefixes(self.raw[above]).startswith(">"):
                break
        for text, raised in map(_parse_line, self.raw[number + 1 : number + _FRAME_LINES]):
            if text and not raised:
                return location[1] if (location := _PYTEST_LOCATION.match(text)) else ""
        return ""

    @cached_property
    def _line_kinds(self) -> list[LineKind]:
        # Classifying takes a pass over the whole chunk, so it is deferred until a line matches.
        return list(_classify_lines(self.raw))

    def _find_all(self, pattern: Pattern) -> Iterator[tuple[int, re.Match[str]]]:
        for word in pattern.words:
            if word not in self.vocabulary:
                return
        number = start = 0
        while (at := self._lowered.find(pattern.literals[0], start)) >= 0:
            number += self._lowered.count("\n", start, at)
            if match := pattern.regex.search(self.get_text(number)):
                yield number, match
            if not (start := self._lowered.find("\n", at) + 1):
                return
            number += 1


def read_chunks(lines: Iterable[str]) -> Iterator[LogChunk]:
    carried: list[str] = []
    for text in _join_lines(_skip_passed_sessions(lines)):
        raw = _COLOUR.sub("", text).splitlines()
        if max(map(len, raw), default=0) > _MAX_LINE_LENGTH:
            raw = [piece for line in raw for piece in _split_long_line(line)]
        # The last lines are searched again, since what follows them may complete a rule.
        chunk = LogChunk(carried + raw, max(0, len(carried) - _FRAME_LINES), len(carried))
        yield chunk
        carried = chunk.raw[-_CARRIED_LINES:]


def _skip_passed_sessions(lines: Iterable[str]) -> Iterator[str]:
    """Leave out what is between pytest's header and a summary that has no failure. Any error there was handled."""
    session: list[str] = []
    size = 0
    for line in lines:
        if "= test session starts =" in line[:_MAX_LINE_LENGTH]:
            yield from session
            session, size = [line], 0
        elif not session:
            yield line
        else:
            session.append(line)
            size += len(line) + 50
            summary = strip_prefixes(_COLOUR.sub("", line[:_MAX_LINE_LENGTH])) if " in " in line else ""
            if PASSING_SUMMARY.regex.match(summary):
                session = []
                yield line
            elif size > _MAX_SESSION_CHARACTERS or FAILING_SUMMARY.regex.match(summary):
                yield from session
                session = []
    yield from session


def shorten_line(text: str, start: int = 0) -> str:
    """Shorten a line of evidence so that the text at `start` stays visible, and blank out control characters."""
    if len(text) > _EVIDENCE_WIDTH and start > _EVIDENCE_WIDTH // 3:
        text = "..." + text[start - _EVIDENCE_WIDTH // 6 :]
    if len(text) > _EVIDENCE_WIDTH:
        text = text[: _EVIDENCE_WIDTH - 3] + "..."
    return blank_unprintable(text)


def blank_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _join_lines(lines: Iterable[str]) -> Iterator[str]:
    pending: list[str] = []
    size = 0
    for line in lines:
        pending.append(line.rstrip("\r\n"))
        size += len(line) + 1
        if size >= _CHUNK_CHARACTERS:
            yield "\n".join(pending)
            pending, size = [], 0
    if pending:
        yield "\n".join(pending)


def _split_long_line(line: str) -> list[str]:
    starts = range(0, max(1, len(line) - _OVERLAP), _MAX_LINE_LENGTH - _OVERLAP)
    return [line[start : start + _MAX_LINE_LENGTH] for start in starts]


def strip_prefixes(raw: str) -> str:
    prefixes = _PREFIXES.match(raw)
    return raw[prefixes.end() if prefixes else 0 :].rstrip()


def _parse_line(raw: str) -> tuple[str, bool]:
    """Return a line without its prefixes, and whether pytest marked it with "E" as part of an exception."""
    line = strip_prefixes(raw)
    if raised := _EXCEPTION_PREFIX.match(line):
        line = line[raised.end() :]
        # A subprocess's output, quoted in the exception, has prefixes of its own.
        return (inner if (inner := strip_prefixes(line.lstrip())) != line.lstrip() else line), True
    if ".py::" in line and (test := _TEST_ID.match(line.lstrip())):
        return line.lstrip()[test.end() :], False
    return line, False


def _classify_lines(raw: list[str]) -> Iterator[LineKind]:
    # A line that is indented deeper than `depth` inherits the kind of the line that opened the block.
    inherited, depth = LineKind.OUTPUT, 0
    in_warnings_summary = was_raised = False
    for line, raised in map(_parse_line, raw):
        text = line.lstrip()
        indent = len(line) - len(text)
        if not text or (inherited is not LineKind.OUTPUT and indent > depth and raised == was_raised):
            yield inherited
            continue
        inherited, depth, was_raised = LineKind.OUTPUT, indent, raised
        if section := _SECTION.match(text):
            in_warnings_summary = section[1].startswith("warnings summary")
        if _SOURCE_HEADER.match(text):
            inherited = LineKind.QUOTED
        elif (in_warnings_summary and indent) or _PYTHON_WARNING.search(text):
            inherited = LineKind.WARNING
        yield inherited if inherited is not LineKind.OUTPUT else _classify_line(text, raised=raised)


def _classify_line(text: str, *, raised: bool) -> LineKind:
    if _QUOTATION.match(text):
        return LineKind.QUOTED
    raised_as_error = raised and text.partition(":")[0].endswith("Warning")
    return LineKind.WARNING if _LOGGED_WARNING.search(text) and not raised_as_error else LineKind.OUTPUT
