"""Reads the exceptions in a log, with their frames and the links between them."""

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from dlc_matrix.analysis.structure.frame_formats import (
    RichBox,
    parse_frame,
    parse_marked_source,
    parse_pytest_location,
    remove_links,
)
from dlc_matrix.analysis.structure.frames import Frame
from dlc_matrix.analysis.structure.prefixes import PrefixReader, identify_process, is_below_error

UNKNOWN_TYPE = "An error"

# Past these limits the middle is dropped, so that memory does not grow with the log.
_MAX_EXCEPTIONS, _MAX_FRAMES = 200, 200
_MAX_CHAIN = 50
_MAX_PROCESSES = 1024
_MAX_MESSAGE_LINES = 10
# A traceback is abandoned after this many lines that are not part of one.
_MAX_GAP = 60
_NESTED_WITHIN = 8
_WRAPPED_LENGTH = 70

_TYPE = r"(?:[A-Za-z_][\w<>]*\.){0,12}"
_ERROR_TYPE = rf"{_TYPE}(?:[A-Z_]\w*)?(?:Error|Exception|ExceptionGroup|NotFound|Conflict)(?:\(\w+\))?"
_ERROR_LINE = re.compile(rf"(?P<type>{_ERROR_TYPE}|KeyboardInterrupt|SystemExit)(?::\s*(?P<message>.*))?$")
_ANY_TYPE_LINE = re.compile(rf"(?P<type>{_TYPE}(?:_?[A-Z]\w*[a-z]\w*|(?<=\.)\w+))(?::(?:\s+(?P<message>.*))?)?$")
_ERROR_IN_LINE = re.compile(
    rf"(?:^|[\]):|-] +|\]:?| \()(?P<type>{_ERROR_TYPE}(?<![ \]]Error)):(?:\s+(?P<message>.*))?$"
)
# An exception that a program caught and printed in its own words.
_ERROR_LABEL = re.compile(r"\b(?P<type>Error|Exception)\b[^:]{0,80}:\** +(?P<message>(?![\w.]+$).+)")
_HEADER = re.compile(r"(?:\+ Exception Group |Original |[\w.]+ {2,})?Traceback \(most recent call last\):?$")
_LINK = re.compile(r"(?P<direct>The above exception was the direct cause)|During handling of the above exception")
_GROUP_MEMBER = re.compile(r"\+[-+]{8,} \d+ -{8,}$")
# Python prints these tracebacks and carries on.
_IGNORED = re.compile(r"Exception ignored|--- Logging error ---|Error in atexit|Error processing line \d+ of")
# An exception whose message contains the traceback of another process or of a group's member.
_CONTAINER = re.compile(r"ExceptionGroup|ProcessRaisedException|RayTaskError|^\w+: Caught \w+ (?:in|on) ")
_CRASH = re.compile(r"Fatal Python error: (?P<message>.+)")
_CRASH_FRAME = re.compile(r'File ".*", line \d+ in ')
_PYTEST_ERROR = re.compile(r"\s*E(?: {2,}|$| (?=[\w.]+Error\b))")
_PYTEST_HEADING = re.compile(r"_+ (?!_ ).+ _+$|=+ .+ =+$|-+ Captured .+ -+$")
_PYTEST_SOURCE = re.compile(r" {4,}(?:(?:async )?def \w+\(|@\w|\"\"\")")
_PYTEST_SUMMARY = re.compile(r"(?:FAILED|ERROR) \S+\.py\b.*? - (?=[\w.]+(?::|$)|assert )")
_PYTEST_LINE_STYLE = re.compile(r"(?P<path>\S+\.py):(?P<line>\d{1,9}): (?=[\w.]+(?:Error|Exception): )")
# A traceback that a JSON logger escaped, or that lost its line breaks.
_FLATTENED = re.compile(r'Traceback \(most recent call last\):(?:\\n| +File ")')
_FLATTENED_BREAK = re.compile(rf'\\n| (?= *File "|{_ERROR_TYPE}: |The above exception|During handling|Traceback \()')


@dataclass(eq=False)
class RaisedException:
    type: str
    lines: list[str]  # as printed; the first has the type
    message_lines: list[str]
    frames: list[Frame] = field(default_factory=list)  # the outermost first
    previous: "RaisedException | None" = None  # the exception before it in its chain
    direct: bool = False  # whether `previous` is its stated cause, and not only what was being handled
    depth: int = 0  # how many links were read before it, which bounds the length of a chain
    from_pytest: bool = False  # whether pytest reported it as the failure of a test
    concurrent: bool = False  # whether it comes from one of several ranks or tasks

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]

    @property
    def headline(self) -> str:
        """The message without the lines after it, unless its first line is a heading or seems to be wrapped."""
        first = self.message_lines[0]
        return self.message if _is_heading(first) or len(self.lines[0]) >= _WRAPPED_LENGTH else first

    @property
    def message(self) -> str:
        """The message on one line. Terminals and rich wrap messages, so the line breaks mean little."""
        return " ".join(filter(None, self.message_lines))


def _is_heading(message: str) -> bool:
    """Return whether the real message is still to come, because this is empty or ends with a colon."""
    return not message or message.endswith(":")


class TracebackReader:
    """Takes a log line by line. `exceptions` has the last exception of each chain."""

    def __init__(self) -> None:
        self.exceptions: list[RaisedException] = []
        self._prefixes = PrefixReader()
        self._processes: dict[str, _ProcessReader] = {}
        self._quiet_lines = _MAX_GAP

    def feed(self, raw: str, is_output: Callable[[], bool]) -> None:
        """Read a line. `is_output` tells whether it is a program's own output, and not a warning or a quotation."""
        if _may_matter(raw):
            self._quiet_lines = 0
        elif self._quiet_lines >= _MAX_GAP:
            return
        else:
            self._quiet_lines += 1
        if "last):" in raw and _FLATTENED.search(raw) and is_output():
            for piece in _FLATTENED_BREAK.split(raw.replace('\\"', '"')):
                self._feed_line(piece, is_output)
        else:
            self._feed_line(raw, is_output)
        if self._quiet_lines >= _MAX_GAP:
            for process in self._processes.values():
                process.pause()

    def finish(self) -> None:
        for process in self._processes.values():
            process.finish()

    def _feed_line(self, raw: str, is_output: Callable[[], bool]) -> None:
        prefix, text = self._prefixes.split(raw)
        name = identify_process(prefix)
        if name not in self._processes:
            if len(self._processes) >= _MAX_PROCESSES:
                del self._processes[next(iter(self._processes))]
            self._processes[name] = _ProcessReader(self.exceptions, concurrent=bool(name))
        self._processes[name].feed(prefix, remove_links(text), is_output)


def _may_matter(line: str) -> bool:
    """A quick test that lets most lines of a long log go unparsed."""
    return (
        "rror" in line
        or (".py:" in line and ".py::" not in line)
        or "File" in line
        or ".py in " in line
        or "FAILED " in line
        or "xception" in line
        or "Traceback" in line
        or "E  " in line
        or ">   " in line
        or " def " in line
        or "\u2502" in line
        or "NotFound" in line
        or "Conflict" in line
    )


class _ProcessReader:
    """Reads the lines of one process."""

    def __init__(self, exceptions: list[RaisedException], *, concurrent: bool) -> None:
        self._exceptions = exceptions
        self._concurrent = concurrent
        self._reset()

    def _reset(self) -> None:
        self._frames: list[Frame] = []
        self._frame_indent = 0
        self._in_traceback = self._ignored = self._in_group = self._frames_follow_last = False
        self._last: RaisedException | None = None
        self._lines_since_last = self._gap = 0
        self._in_message = False
        self._link: re.Match[str] | None = None  # the line that links the last exception to the next
        self._container: RaisedException | None = None  # the exception that the next one is the cause of
        self._last_container: RaisedException | None = None  # the exception that the last one is the cause of
        self._crash: RaisedException | None = None
        self._rich_box: RichBox | None = None
        self._pytest_error: RaisedException | None = None  # the exception of the current block of "E" lines
        self._pytest_source = ""
        self._in_pytest_source = False

    def pause(self) -> None:
        """Note that lines were skipped. Only pytest's listing of a long function can continue after that."""
        if not self._in_pytest_source:
            self.finish()
            self._reset()

    def finish(self) -> None:
        """Some programs print the message first and the frames after it, so that no exception ends the traceback."""
        last = self._last
        if self._in_traceback and last and not last.frames and self._frames_follow_last:
            last.frames = self._frames

    def feed(self, prefix: str, line: str, is_output: Callable[[], bool]) -> None:
        self._lines_since_last += 1
        if marked := _PYTEST_ERROR.match(line):
            self._read_pytest_error(line[marked.end() :])
        elif not (self._read_rich(line.strip()) or self._read_pytest(line) or self._read_crash(line.strip())):
            self._read_line(prefix, line, is_output)

    def _read_line(self, prefix: str, line: str, is_output: Callable[[], bool]) -> None:
        text = line.strip()
        indent = len(line) - len(line.lstrip())
        if self._read_marker(prefix, text):
            return
        if frame := parse_frame(text):
            self._add_frame(frame, indent)
        elif self._in_traceback:
            self._read_traceback_line(text, indent)
        elif not self._read_lone_error(prefix, text, is_output):
            self._extend_message(text)

    def _read_marker(self, prefix: str, text: str) -> bool:
        if _HEADER.match(text):
            self._frames = []
            self._start_traceback()
            self._ignored = self._ignored or is_below_error(prefix)
        elif link := _LINK.match(text):
            self._link, self._in_message = link, False
        elif _GROUP_MEMBER.match(text):
            self._in_group = True
            self._start_traceback()
        elif _IGNORED.match(text):
            self._ignored, self._in_message = True, False
        else:
            return False
        return True

    def _start_traceback(self) -> None:
        last = self._last
        if not self._in_traceback:
            self._frames_follow_last = self._lines_since_last <= _NESTED_WITHIN
        if last and not self._link and not self._in_traceback and self._frames_follow_last:
            self._container = last if last is self._pytest_error or _CONTAINER.search(last.lines[0]) else None
        self._in_traceback, self._in_message, self._gap = True, False, 0

    def _add_frame(self, frame: Frame, indent: int) -> None:
        self._start_traceback()
        self._frames.append(frame)
        self._frame_indent = indent
        if len(self._frames) > _MAX_FRAMES:
            del self._frames[_MAX_FRAMES // 2]

    def _read_traceback_line(self, text: str, indent: int) -> None:
        # Text that was pasted into a bug report has often lost its indentation.
        is_source = indent > self._frame_indent and (self._frame_indent or self._has_no_source())
        match = None if is_source else _ERROR_LINE.match(text)
        if not match and indent <= max(0, self._frame_indent - 1) and self._frames:
            match = _ANY_TYPE_LINE.match(text)
        if match:
            self._add_exception(match["type"], match["message"], text)
        elif self._frames and (marked := parse_marked_source(text)):
            self._frames[-1] = replace(self._frames[-1], line=marked[0], source=marked[1])
        elif self._has_no_source() and not text[:1].isdigit():
            self._frames[-1] = replace(self._frames[-1], source=text)
        else:
            self._gap += 1
            if self._gap > _MAX_GAP:
                self.finish()
                self._reset()

    def _has_no_source(self) -> bool:
        return bool(self._frames) and not self._frames[-1].source

    def _read_lone_error(self, prefix: str, text: str, is_output: Callable[[], bool]) -> bool:
        """Read an exception that was printed without its traceback."""
        if self._in_message and self._last and (self._pytest_error or _is_heading(self._last.message)):
            return False
        match = (_ERROR_IN_LINE.search(text) or _ERROR_LABEL.search(text)) if ":" in text else None
        if not match or is_below_error(prefix + text[: match.start("type")]) or not is_output():
            return False
        type_ = UNKNOWN_TYPE if match.re is _ERROR_LABEL or match["type"] == "Error" else match["type"]
        self._add_exception(type_, match["message"], text[match.start("type") :])
        return True

    def _extend_message(self, text: str) -> None:
        if not (self._in_message and self._last):
            return
        ended = not text and not _is_heading(self._last.message)
        if ended or len(self._last.lines) >= _MAX_MESSAGE_LINES:
            self._in_message = False
        elif text:
            self._last.lines.append(text)
            self._last.message_lines.append(text)

    def _add_exception(self, type_: str, message: str | None, line: str) -> RaisedException:
        raised = RaisedException(type_, [line], [message or ""], self._frames)
        raised.concurrent = self._concurrent or self._in_group
        if self._link and self._last and self._last.depth < _MAX_CHAIN:
            raised.previous, raised.direct, raised.depth = self._last, bool(self._link["direct"]), self._last.depth + 1
            # It takes the place of the exception before it, which has none if it was ignored.
            if self._last in self._exceptions:
                self._exceptions[self._exceptions.index(self._last)] = raised
            elif self._last_container:
                self._last_container.previous = raised
        elif self._container and not self._container.previous and self._container.depth < _MAX_CHAIN:
            self._container.previous, self._container.direct = raised, True
            self._last_container, raised.depth = self._container, self._container.depth + 1
        else:
            self._last_container = None
            self._exceptions += [] if self._ignored else [raised]
        if len(self._exceptions) > _MAX_EXCEPTIONS:
            del self._exceptions[_MAX_EXCEPTIONS // 2]
        self._frames, self._link, self._container = [], None, None
        self._in_traceback = self._ignored = False
        self._last, self._lines_since_last, self._in_message = raised, 0, True
        return raised

    def _read_pytest(self, line: str) -> bool:
        """Read a line of pytest's report other than an "E" line. Return False if it is not one."""
        text = line.strip()
        if self._pytest_error and text:
            self._in_message = self._in_traceback = False
            self._frames, self._last = [], self._pytest_error
        if _PYTEST_HEADING.match(text):
            self._reset()
        elif located := parse_pytest_location(text):
            frame = replace(located[0], source=self._pytest_source)
            if self._pytest_error:
                self._pytest_error.frames[:] = [*(known for known in self._pytest_error.frames if known.path), frame]
            else:
                self._add_frame(frame, 0)
            self._pytest_error, self._pytest_source, self._in_pytest_source = None, "", False
        elif line.startswith(">   "):
            self._pytest_source, self._in_pytest_source = text[1:].strip(), True
        elif not self._read_pytest_summary(text):
            return self._skip_pytest_source(line)
        return True

    def _skip_pytest_source(self, line: str) -> bool:
        """pytest lists the failing function, whose docstring may quote a traceback."""
        if line and not line.startswith(" "):
            self._in_pytest_source = False
            # --showlocals prints variables between the exception and its location.
            if not re.match(r"\S+ += ", line):
                self._pytest_error = None
        elif not self._has_no_source() and _PYTEST_SOURCE.match(line):
            self._in_pytest_source = not self._in_traceback or not self._frame_indent
        return self._in_pytest_source

    def _read_pytest_summary(self, text: str) -> bool:
        if not (match := _PYTEST_SUMMARY.match(text) or _PYTEST_LINE_STYLE.match(text)):
            return False
        self._reset()
        if match.re is _PYTEST_LINE_STYLE:
            self._frames = [Frame(match["path"], int(match["line"]))]
        # pytest cuts the line at the terminal's width, perhaps in the middle of a name.
        error = text[match.end() :].rpartition(" ")[0] if text.endswith("...") else text[match.end() :]
        reported = [raised for raised in self._exceptions if raised.lines[0].startswith(error)]
        for raised in reported:
            raised.from_pytest = True
        if not reported:
            self._add_test_failure(error)
        self._in_message = False
        return True

    def _read_pytest_error(self, line: str) -> None:
        self._in_pytest_source = False
        text = line.strip()
        if self._pytest_error:
            self._read_line("", line, lambda: False)
        elif frame := parse_frame(text):
            # A syntax error starts with the place of the error.
            self._add_frame(frame, 2)
        elif text and (not self._frame_indent or not self._frames or _ANY_TYPE_LINE.match(text)):
            if self._pytest_source:
                # The frame's path comes after the exception, and an excerpt may end before it.
                self._frames.append(Frame("", source=self._pytest_source))
            self._pytest_error = self._add_test_failure(text)

    def _add_test_failure(self, text: str) -> RaisedException:
        if match := _ERROR_LINE.match(text) or _ANY_TYPE_LINE.match(text):
            raised = self._add_exception(match["type"], match["message"], text)
        else:
            raised = self._add_exception(
                "FixtureLookupError" if text.startswith("fixture ") else "AssertionError", text, text
            )
        raised.from_pytest = True
        return raised

    def _read_rich(self, text: str) -> bool:
        if RichBox.starts_at(text):
            self._rich_box = RichBox()
            self._start_traceback()
        elif self._rich_box and not self._rich_box.feed(text):
            # A logger may indent the box, and the exception below it, by any amount.
            self._frames, self._rich_box, self._frame_indent = self._rich_box.frames, None, sys.maxsize
        return self._rich_box is not None

    def _read_crash(self, text: str) -> bool:
        """Read faulthandler's report, which lists the frames of each thread with the innermost first."""
        if "Fatal Python" in text and (crash := _CRASH.search(text)):
            self._reset()
            self._crash = self._add_exception("Fatal Python error", crash["message"], crash[0])
            self._in_message = False
        elif text.startswith(("Thread 0x", "Current thread 0x")):
            crashed = text.startswith("Current") and self._last and self._last.type == "Fatal Python error"
            self._crash = self._last if crashed else None
        elif _CRASH_FRAME.match(text):
            if self._crash and len(self._crash.frames) < _MAX_FRAMES and (frame := parse_frame(text)):
                self._crash.frames.insert(0, frame)
        else:
            return False
        return True
