"""Separates a log line from the prefix that a launcher or logger gave it, and tells which process wrote it."""

import re

from dlc_matrix.analysis.logs import strip_prefixes

_MAX_PREFIX_LENGTH = 300
_MAX_LEARNT = 4
# Whatever comes before one of these on a line is a prefix, and the next lines will have a similar one.
_ANCHOR = re.compile(
    r'(?:\+ Exception Group |Original )?Traceback \(most recent call last\):?\s*$|File "[^"]+", line \d+, in \S+$'
)
_PROCESS = re.compile(r"(?:rank|default|pid=|worker-?|node-?|algo-?|\[\d+,) ?\d+|^ *\d+: ")
_QUOTE_MARKS = re.compile(r'^ *[`*">]+ ?(?=Traceback|File)')
_NUMBER = re.compile(r"\d+")
_LEVEL_BELOW_ERROR = re.compile(r"\b(?:warn(?:ing)?|\w+Warning|info|debug)\b|(?:^|[ \[])[WI]\d{4}\b| [WI] \S", re.I)


class PrefixReader:
    """Knows the common prefixes, and learns any other from the first line of a traceback that has it."""

    def __init__(self) -> None:
        self._learnt: list[re.Pattern[str]] = []

    def split(self, raw: str) -> tuple[str, str]:
        """Return the line's prefix and the rest of it."""
        raw = raw.rstrip()
        text = strip_prefixes(raw)
        for pattern in self._learnt:
            if match := pattern.match(text):
                text = strip_prefixes(text[match.end() :])
                break
        if ("Traceback" in text or 'File "' in text) and (anchor := _ANCHOR.search(text)):
            before = text[: anchor.start()].rstrip()
            # IPython starts the heading with the exception's type.
            is_type = before.strip().isidentifier() and text[len(before) :].startswith("   ")
            if not is_type and before.strip(' >`*"') not in ("", "E") and len(before) <= _MAX_PREFIX_LENGTH:
                self._learn(before)
                text = text[len(before) :].removeprefix(" ")
        # Text that was copied from a bug report may still have the marks that quoted it.
        return raw[: len(raw) - len(text)], _QUOTE_MARKS.sub("", text)

    def _learn(self, prefix: str) -> None:
        pattern = re.compile(r"\d+".join(map(re.escape, _NUMBER.split(prefix))) + " ?")
        self._learnt = [pattern, *self._learnt[: _MAX_LEARNT - 1]]


def identify_process(prefix: str) -> str:
    """Return the rank or process id in a prefix. The lines of several processes are often interleaved."""
    return " ".join(_PROCESS.findall(prefix))


def is_below_error(prefix: str) -> bool:
    """Return whether the text before an error shows that it was logged as a warning or as information."""
    return bool(_LEVEL_BELOW_ERROR.search(prefix))
