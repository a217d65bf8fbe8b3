"""Which values count as secrets, and the forms in which they get printed. The harness uses this outside cells too."""

import json
import re
from typing import Set
from urllib.parse import quote

MASK = "****"
SECRET_NAME = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CRED", re.I)
_SHORTEST, _SHORTEST_IF_NOT_NAMED_SO, _SHORTEST_HALF = 4, 8, 10
_SWITCHES = ("true", "false", "none", "auto")


def forms_of_variable(name: str, value: str) -> Set[str]:
    """A short value such as "1" or "true" is left alone: masking it would ruin the log."""
    if not SECRET_NAME.search(name):
        return forms_of(value) if len(value) >= _SHORTEST_IF_NOT_NAMED_SO else set()
    if value.lower() in _SWITCHES:
        return set()
    # pytest shortens a long value to its start, or to its two ends around one "...".
    parts = {form for n in range(6, min(len(value), 60)) for form in (value[:n] + "..", "." + value[-n:])}
    # Long output is cut at any place. A path or an address shares its start with much that is no secret.
    half = len(value) // 2
    if half >= _SHORTEST_HALF and not re.match(r"/|\w+://", value):
        parts |= {value[:half], value[half:]}
    return forms_of(value).union(parts, (repr(part)[1:-1] for part in parts))


def forms_of(value: str) -> Set[str]:
    """The value as it is, and as repr, JSON, a URL or one of pytest's ids spells it."""
    # A traceback indents each line of a key.
    lines = [line for line in value.splitlines() if len(line) >= _SHORTEST_IF_NOT_NAMED_SO]
    return {
        form
        for text in [value, *lines]
        if len(text) >= _SHORTEST
        for form in (
            text,
            repr(text)[1:-1],
            json.dumps(text)[1:-1],
            quote(text, safe="", errors="surrogateescape"),
            text.encode("unicode_escape").decode("ascii"),
        )
    }
