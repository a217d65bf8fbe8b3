"""Finds the exception at the end of a traceback, as Python or pytest prints it."""

import re
from dataclasses import dataclass

_FRAME = re.compile(r'E?\s*File "(?P<path>.+)", line (?P<line>\d+)|(?P<short_path>\S+):(?P<short_line>\d+): in \S+$')


@dataclass(frozen=True)
class ExceptionSummary:
    exception: str  # its type and the first line of its message
    # The last frame that has a relative path, such as "conftest.py:3". It is empty if there is no such frame.
    location: str

    def __str__(self) -> str:
        return f"{self.exception} (at {self.location})" if self.location else self.exception


def find_last_exception(text: str) -> ExceptionSummary | None:
    lines = text.splitlines()
    frames = [(number, frame) for number, line in enumerate(lines) if (frame := _FRAME.match(line))]
    if not frames:
        return None
    number, frame = frames[-1]
    following = lines[number + 1 :]
    if frame["short_path"] or lines[number].startswith("E"):
        following = [line for line in following if line.startswith("E ")]
    if frame["path"]:
        # The source lines of a frame are indented further than the frame, and the exception is indented less.
        depth = _indentation(lines[number])
        start = next((n for n, line in enumerate(following) if _content(line) and _indentation(line) < depth), None)
        following = [] if start is None else following[start:]
    message = [content for line in following if (content := _content(line))]
    if not message:
        return None
    places = [(found["path"] or found["short_path"], found["line"] or found["short_line"]) for _, found in frames]
    in_project = [f"{path}:{line}" for path, line in places if not path.startswith(("/", "..", "<"))]
    # Some messages begin with a blank line, or with a heading.
    return ExceptionSummary(
        " ".join(message[:2]) if message[0].endswith(":") else message[0], in_project[-1] if in_project else ""
    )


def _content(line: str) -> str:
    return line.removeprefix("E ").strip()


def _indentation(line: str) -> int:
    return len(line.rstrip()) - len(_content(line))
