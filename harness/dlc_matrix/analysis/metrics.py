"""Extracts the matrix's `metrics` from the output of the tests."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from functools import cache

from dlc_matrix.matrix.gates import Metric
from dlc_matrix.util.text import strip_colours

_NOT_FINITE = r"(?:tensor\(\[?|['\"])?[-+]?\b(?i:nan|inf(?:inity)?)\b"
# Matches an escape, a character class or the start of a capturing group in a regular expression.
_TOKEN = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(?P<group>\((?:\?P<\w+>|(?!\?)))", re.S)


class PrintedMetrics:
    """Tracks the last value of each metric. The output of a retried test replaces that of its first attempt."""

    def __init__(self, metrics: Sequence[Metric]) -> None:
        self._metrics = metrics
        self._parts: dict[str, dict[str, float]] = {}

    def add(self, part: str, lines: str, replaces: bool) -> None:
        earlier = {} if replaces else self._parts.get(part, {})
        self._parts[part] = earlier | dict(read_metrics(io.StringIO(lines, newline=None), self._metrics))

    @property
    def values(self) -> tuple[tuple[str, float], ...]:
        return tuple({name: value for part in self._parts.values() for name, value in part.items()}.items())


def read_metrics(lines: Iterable[str], metrics: Sequence[Metric]) -> tuple[tuple[str, float], ...]:
    """Return the last value of each metric. A match that is not a number becomes NaN."""
    patterns = [(metric.name, re.compile(_widen_to_nan(metric.regex))) for metric in metrics]
    last = {}
    for line in lines:
        plain = strip_colours(line.rstrip("\r\n"))
        for name, pattern in patterns:
            for found in pattern.finditer(plain):
                if found[1] is not None:
                    last[name] = _parse_number(found[1])
    return tuple(last.items())


@cache
def _widen_to_nan(regex: str) -> str:
    """Make the first group also match NaN and infinity.

    Otherwise a pattern for digits would skip a loss that became NaN, and report the last finite value.
    """
    group = next((token for token in _TOKEN.finditer(regex) if token["group"]), None)
    widened = f"{regex[: group.end()]}{_NOT_FINITE}|{regex[group.end() :]}" if group else regex
    try:
        re.compile(widened)
    except re.error:  # the group is in a look-behind
        return regex
    return widened


def _parse_number(text: str) -> float:
    try:
        return float(text.strip().strip("'\",;}"))
    except ValueError:
        return math.nan
