"""Decides which values are secrets, and lists the forms in which they may be printed. The host uses this too."""

import json
import re
from typing import Set
from urllib.parse import quote

MASK = "****"
SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CRED", re.I)
_MIN_LENGTH, _MIN_LENGTH_WITHOUT_SECRET_NAME, _MIN_HALF_LENGTH = 4, 8, 10
_FLAG_VALUES = ("true", "false", "none", "auto")


def list_variable_forms(name: str, value: str) -> Set[str]:
    """Return the strings to mask for a variable. Values such as "1" or "true" are too common to mask."""
    if not SECRET_NAME.search(name):
        return list_forms(value) if len(value) >= _MIN_LENGTH_WITHOUT_SECRET_NAME else set()
    if value.lower() in _FLAG_VALUES:
        return set()
    # pytest shortens a long value to its start, or to its two ends around one "...".
    parts = {form for n in range(6, min(len(value), 60)) for form in (value[:n] + "..", "." + value[-n:])}
    # Truncated output may contain half of a value. Paths and URLs are exempt, because their start is rarely secret.
    half = len(value) // 2
    if half >= _MIN_HALF_LENGTH and not re.match(r"/|\w+://", value):
        parts |= {value[:half], value[half:]}
    return list_forms(value).union(parts, (repr(part)[1:-1] for part in parts))


def list_forms(value: str) -> Set[str]:
    """Return the value as it appears in plain text, a repr, JSON, a URL and a pytest id."""
    # A traceback indents each line of a key.
    lines = [line for line in value.splitlines() if len(line) >= _MIN_LENGTH_WITHOUT_SECRET_NAME]
    return {
        form
        for text in [value, *lines]
        if len(text) >= _MIN_LENGTH
        for form in (
            text,
            repr(text)[1:-1],
            json.dumps(text)[1:-1],
            quote(text, safe="", errors="surrogateescape"),
            text.encode("unicode_escape").decode("ascii"),
        )
    }
