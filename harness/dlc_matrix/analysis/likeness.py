"""Decides which failed tests are instances of one failure."""

import re
from collections import defaultdict
from difflib import SequenceMatcher
from functools import cache

from dlc_matrix.results.diagnosis import Diagnosis
from dlc_matrix.results.model import Case
from dlc_matrix.util.text import first_line

# Addresses, paths and numbers differ between two instances of one error.
_PARTICULARS = re.compile(r"0x[0-9a-f]+|(?<![\w.])/[\w./-]+|\d[\d.]*(?:e[-+]?\d+)?")
_ASSERTION = re.compile(r"(in \w+: )?(assert\b|AssertionError|Failed\b|exited with|$)")
_EXCEPTION = re.compile(r"(in \w+: )?[\w.]+(?=:)")
# A frame in the code under test, as pytest prints it. The paths of installed packages start with "/" or "..".
_OWN_FRAME = re.compile(r"^(?![/.])(\S+\.py:\d+):(?: |$)", re.MULTILINE)
_SHARE_OF_WORDS = 0.6
_MOST_COMPARISONS = 20


@cache
def gist_of(message: str) -> str:
    return _PARTICULARS.sub("#", first_line(message)[:300])


class Grouper:
    """Gives one key to failures with the same message, or with similar messages from the same line."""

    def __init__(self) -> None:
        self._keys: dict[tuple[str, str], object] = {}
        self._seen: dict[tuple[str, ...], list[tuple[list[str], object]]] = defaultdict(list)

    def key_of(self, case: Case, diagnosis: Diagnosis | None) -> object:
        if diagnosis:
            return diagnosis.kind, gist_of(diagnosis.cause)
        # The assertions of two tests have nothing in common, even if they read the same.
        assertion = bool(_ASSERTION.match(case.message))
        own = (gist_of(case.message), case.id.partition("[")[0] if assertion else "")
        if own not in self._keys:
            self._keys[own] = self._similar(case, own, assertion=assertion)
        return self._keys[own]

    def _similar(self, case: Case, own: tuple[str, str], *, assertion: bool) -> object:
        """A message may hold a random name, which no pattern can tell from a word."""
        gist, test = own
        line = "".join(_OWN_FRAME.findall(case.text)[-1:])
        exception = None if assertion else _EXCEPTION.match(gist)
        earlier = self._seen[exception[0] if exception else "", test, line or case.id.partition("[")[0]]
        words = gist.split()
        for other, key in earlier:
            if (assertion and line) or SequenceMatcher(None, words, other).ratio() >= _SHARE_OF_WORDS:
                return key
        if len(earlier) < _MOST_COMPARISONS:
            earlier.append((words, own))
        return own
