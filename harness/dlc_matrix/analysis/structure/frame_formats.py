"""Recognises a frame as Python, pytest, IPython, rich or faulthandler prints it."""

import re
from dataclasses import replace

from dlc_matrix.analysis.structure.frames import Frame

_FORMATS = tuple(
    map(
        re.compile,
        (
            # Python and faulthandler.
            r'File ?"(?P<path>[^"]+)", line (?P<line>\d{1,9})(?:,? in (?P<function>\S+)(?: +(?P<source>.+))?)?$',
            # pytest's short style.
            r"(?P<path>(?:[A-Z]:)?[^\s:][^:]*\.py[xi]?|<[^>]+>):(?P<line>\d{1,9}): in (?P<function>\S+)$",
            # IPython 8 and later.
            r"File (?P<path>.+?):(?P<line>\d{1,9})(?:, in (?:[\w.<>]+\.)?(?P<function>[\w<>]+).*)?$",
            r"(?P<path>(?:Cell|Input) In ?\[\d+\]),(?: line (?P<line>\d{1,9}))?",
            # IPython 7, which Colab uses.
            r"(?P<path>(?:[A-Z]:|[/~.])[^:]*\.py|<ipython-input[^>]+>)"
            r" in (?P<function>[\w<>]+)(?: line: \d+>)?(?:\(.*)?$",
        ),
    )
)
_MARKDOWN_LINK = re.compile(r"\[([^\[\]]*)\]\((?:https?|file|vscode)[^()]*\)")
_PYTEST_LOCATION = re.compile(r"(?P<path>(?:[A-Z]:)?[^\s:]+\.py[xi]?):(?P<line>\d{1,9}):(?: (?P<type>\w+))?$")
_MAX_HEADING_LENGTH, _MAX_RICH_FRAMES = 1000, 200
_RICH_TOP = re.compile(r"[\u256d\u250c+][\u2500-]+ Traceback \(most recent call last\)")
_RICH_BOTTOM = re.compile(r"[\u2570\u2514+][\u2500-]{8}")
# A numbered line of source code, or the box of local variables.
_RICH_SOURCE = re.compile(r"(?:[\u2771>] *)?\d+(?: |$)|[\u256d\u2570\u2502\u250c\u2514]")
_RICH_FRAME = re.compile(r"(?:in )?(?P<path>.+?):(?P<line>\d{1,9}) ?in ?(?P<function>\S*)$")
# IPython and rich print several lines of source code, and point at the one that failed.
_MARKED_SOURCE = re.compile(r"(?:-+>|\u2771|>) *(?P<line>\d{1,9})\b[ \u2502|]*(?P<source>.*)")


def remove_links(text: str) -> str:
    """Notebooks make links of paths and line numbers, which are copied with the text."""
    return _MARKDOWN_LINK.sub(r"\1", text) if "](" in text else text


def parse_frame(text: str) -> Frame | None:
    return next((_make_frame(match) for pattern in _FORMATS if (match := pattern.match(text))), None)


def parse_pytest_location(text: str) -> tuple[Frame, bool] | None:
    """Parse the line below a frame in pytest's long style. Also return whether it names the exception."""
    match = _PYTEST_LOCATION.match(text)
    return (_make_frame(match), bool(match["type"])) if match else None


def parse_marked_source(text: str) -> tuple[int, str] | None:
    return (int(match["line"]), match["source"]) if (match := _MARKED_SOURCE.match(text)) else None


class RichBox:
    """Reads the frames in the box that rich draws around a traceback. It wraps their headings at any character."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self._heading = ""

    @staticmethod
    def starts_at(text: str) -> bool:
        return bool(_RICH_TOP.match(text))

    def feed(self, text: str) -> bool:
        """Read a line. Return False if it is past the end of the box."""
        inside = text[1:].rstrip("\u2502|").strip() if text.startswith(("\u2502", "|")) else None
        complete = _RICH_FRAME.match(self._heading)
        wrapped_number = inside and re.search(r"\.py:\d*$", self._heading)
        if inside and (wrapped_number or not _RICH_SOURCE.match(inside)) and not (complete and "/" in inside):
            self._heading = self._heading[-_MAX_HEADING_LENGTH:] + inside
            return True
        if not text:
            return True
        if complete:
            self.frames = [*self.frames[-_MAX_RICH_FRAMES:], _make_frame(complete)]
        self._heading = inside if inside and not _RICH_SOURCE.match(inside) else ""
        if inside and self.frames and (marked := parse_marked_source(inside)):
            self.frames[-1] = replace(self.frames[-1], source=marked[1])
        return inside is not None or bool(_RICH_BOTTOM.match(text))


def _make_frame(match: re.Match[str]) -> Frame:
    found = match.groupdict("")
    path = re.sub(r"\\+", "/", found["path"])
    line = int(found["line"]) if found.get("line") else None
    return Frame(path, line, found.get("function", ""), found.get("source", ""))
