"""Wording and naming helpers."""

import difflib
import hashlib
import json
from collections.abc import Iterable


def digest(*parts: object, length: int = 16) -> str:
    """A name for JSON-like values that is the same on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


def find_nearest(typed: str, choices: Iterable[str], *, cutoff: float = 0.6) -> str | None:
    matches = difflib.get_close_matches(typed.lower().replace("_", "-"), list(choices), n=1, cutoff=cutoff)
    return matches[0] if matches else None


def suggest_choice(typed: str, choices: Iterable[str], *, most: int = 60) -> str:
    """The nearest valid choice, or the choices themselves when none is near."""
    known = list(choices)
    if match := find_nearest(typed, known):
        return f'did you mean "{match}"?'
    return "choose from " + ", ".join(known[:most]) + (", ..." if len(known) > most else "")


def pluralize(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def join_names(items: Iterable[str]) -> str:
    *first, last = items
    return f"{', '.join(first)} and {last}" if first else last


def format_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours}h{minutes:02}m"
    return f"{minutes}m{rest:02}s" if minutes else f"{rest}s"


def first_line(text: str) -> str:
    return text.strip().partition("\n")[0]
