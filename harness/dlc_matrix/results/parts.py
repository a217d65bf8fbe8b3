"""Checks that the parts of a split cell add up to the whole cell."""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence

from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.events import TestRunState
from dlc_matrix.results.model import PARTS_DEVIATION, PartResult, Reason, Split, Status
from dlc_matrix.results.verdict import Verdict
from dlc_matrix.util.text import join_names, pluralize


def summarize_part(index: int, events: TestRunState, seconds: float, *, finished: bool) -> PartResult:
    """A part may collect more than once, as with `workers = "per-gpu"`, and must then get the same tests each time."""
    if not events.divisions:
        return PartResult(index, finished, seconds)
    first = events.divisions[0]
    tests = sorted(test for part in first for test in part)
    division = _hash([first, *(other for other in events.divisions if other != first)])
    return PartResult(index, finished, seconds, len(first[index - 1]), len(tests), _hash(tests), division)


def name_parts(indexes: Iterable[int]) -> str:
    numbers = list(map(str, sorted(indexes)))
    return f"part{'s' if len(numbers) > 1 else ''} {join_names(numbers)}"


def describe_share(split: Split) -> Deviation:
    own = name_parts(part.index for part in split.parts)
    return Deviation(PARTS_DEVIATION, f"all {split.count} parts", f"{own}; the others belong to other shards")


def check_agreement(parts: Sequence[PartResult], find_example: Callable[[int, int], str | None]) -> Verdict | None:
    """Return a failure unless all parts divided the same tests in the same way, which gives each test to one part.

    `find_example` returns a test that only one of two parts collected, if it knows one.
    """
    first = parts[0]
    for other in parts:
        pair = f"parts {first.index} and {other.index}"
        if other.collection is None:
            message = f"part {other.index} ended before it had collected the tests; see log.txt"
        elif other.collection != first.collection:
            example = find_example(first.index, other.index)
            counts = f" ({first.collected} and {other.collected})" if first.collected != other.collected else ""
            message = (
                f"{pair} collected different tests{counts}{f', such as {example}' if example else ''}; "
                "give the tests ids that are the same in every process, or set split = 1"
            )
        elif other.division != first.division:
            message = (
                f"{pair} divided {pluralize(first.collected, 'test')} differently, so some may not have run; "
                "give every shard the same --durations"
            )
        else:
            continue
        return Status.FAILED, Reason(ReasonCode.PARTS_DIFFER, message)
    return None


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
