"""Faults that pass. What is simply not there, such as a host with no address, is not waited for."""

import re
from collections.abc import Callable
from typing import TypeVar

from dlc_matrix.errors import HostProblem
from dlc_matrix.support.cancellation import Cancellation
from dlc_matrix.support.text import first_line

T = TypeVar("T")

PAUSES = (1, 4, 12)
_PASSING = re.compile(
    r"connection (reset|closed|aborted)|unexpected eof|broken pipe|timed out|i/o timeout|handshake timeout"
    r"|too ?many ?requests|bad gateway|service unavailable|gateway time-?out|internal server error \(|resource busy",
    re.I,
)


def with_retries(
    work: Callable[[], T],
    cancellation: Cancellation,
    say: Callable[[str], None],
    allowed: Callable[[], bool] = lambda: True,
) -> T:
    for pause in PAUSES:
        try:
            return work()
        except HostProblem as problem:
            if not (_PASSING.search(problem.message) and allowed()):
                raise
            say(f"trying again in {pause}s: {first_line(problem.message)}")
        cancellation.sleep(pause)
    return work()
