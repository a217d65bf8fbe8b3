"""The size of the pairwise cover, beside that of two all-pairs libraries, and the time that it takes to plan."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator, Sequence

from benchmarks.engine import Bench
from benchmarks.measures import Folder, Row, medians

_LEVELS = [(3, 3, 3, 3), (5, 4, 3, 3), (6, 5, 4, 3, 2), (4, 4, 4, 4, 4, 4)]
_LARGE_LEVELS = (20, 10, 10, 10)
# The libraries do not have to include the all-oldest and the all-newest cell.
_CORNERS = 2


def cover(bench: Bench) -> Iterator[Row]:
    # Only this part needs them, and neither has type annotations.
    from allpairspy import AllPairs  # type: ignore[import-not-found,import-untyped,unused-ignore]
    from covertable import Controller  # type: ignore[import-not-found,import-untyped,unused-ignore]

    folder = Folder(bench.scratch / "cover")
    for levels in _LEVELS:
        values = [list(range(count)) for count in levels]
        controller = Controller(values)
        ours = _count(_plan(folder, levels), levels)
        covertable = _count(controller.optimize(list(controller.make_async())), levels)
        allpairspy = _count(AllPairs(values), levels)
        best = min(covertable, allpairspy)
        yield Row(
            f"Cells that cover {'x'.join(map(str, levels))}",
            f"{ours}; covertable {covertable}, allpairspy {allpairspy}",
            f"{ours - best:+} cells",
            f"at most +{_CORNERS}",
            ours <= best + _CORNERS,
        )
    cells = _count(_plan(folder, _LARGE_LEVELS), _LARGE_LEVELS)
    pairs, everything = medians(lambda: folder.harness("plan"), lambda: folder.harness("plan", "--cover=all"), rounds=3)
    figures = f"{pairs:.3g} s for {cells} cells; without the cover {everything:.3g} s"
    yield Row(f"`plan` of a cover of {math.prod(_LARGE_LEVELS):,} cells", figures, "", "under 10 s", pairs < 10)


def _plan(folder: Folder, levels: Sequence[int]) -> list[list[str]]:
    axes = "".join(f"env.A{axis} = {list(range(count))}\n" for axis, count in enumerate(levels))
    folder.write("matrix.toml", f'[[matrix]]\ncover = "pairs"\n{axes}')
    return [list(cell["axes"].values()) for cell in json.loads(folder.harness("plan", "--json"))["cells"]]


def _count(rows: Iterable[Sequence[object]], levels: Sequence[int]) -> int:
    """Return the number of rows, after checking that they have every pair."""
    rows = list(rows)
    for first, second in itertools.combinations(range(len(levels)), 2):
        if len({(row[first], row[second]) for row in rows}) != levels[first] * levels[second]:
            raise SystemExit(f"error: a cover of {levels} lacks a pair")
    return len(rows)
