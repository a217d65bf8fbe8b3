"""Helpers for formatting messages and deriving names."""

import csv
import difflib
import hashlib
import io
import json
import re
from collections.abc import Iterable

_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Characters that XML 1.0 forbids, and terminal control characters.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def digest(*parts: object, length: int = 16) -> str:
    """Hash JSON-compatible values. The result is part of image tags and stored files, so it must never change."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


def format_csv(fields: Iterable[str]) -> str:
    """Docker and Apptainer parse the values of options such as `--mount` as one CSV record."""
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow(fields)
    return line.getvalue()


def find_nearest(typed: str, choices: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(typed.lower().replace("_", "-"), list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest_choice(typed: str, choices: Iterable[str], *, limit: int = 60) -> str:
    """Suggest the nearest valid choice, or list the choices if none is close."""
    known = list(choices)
    if match := find_nearest(typed, known):
        return f'did you mean "{match}"?'
    if len(known) > limit:
        known = [*known[:limit], "..."]
    return f"choose from {', '.join(known)}"


def pluralize(count: int, noun: str) -> str:
    """Return, for example, "1 cell" or "2 cells"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def join_names(items: Iterable[str]) -> str:
    """Return, for example, "a, b and c"."""
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def abbreviate_names(items: Iterable[str], limit: int = 5) -> str:
    """Return, for example, "a, b and 3 more". Each name appears once."""
    names = list(dict.fromkeys(items))
    if len(names) > limit:
        names = [*names[:limit], f"{len(names) - limit} more"]
    return join_names(names)


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def strip_colours(text: str) -> str:
    return _COLOURS.sub("", text)


def make_printable(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: f"#x{ord(found[0]):02X}", strip_colours(text))


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
