"""Finds a few rows of a table that contain every pair of values that any of its rows contains.

The usual all-pairs libraries generate rows from lists of values. Here the possible rows are already known, some are
required, and rows should share image layers, so this is a set cover problem: a greedy choice, which a local search then
improves. The search is limited by a count of steps and uses only integers and `Random.random`, whose sequence Python
guarantees, so every machine finds the same rows.
"""

import heapq
import itertools
import random
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence

Row = tuple[Hashable, ...]

# The search gives up on one improvement after this many moves, and on all of them after this many comparisons.
_MAX_MOVES = 600
_MAX_WORK = 3_000_000
# A row that was just changed stays as it is for this many moves, or the search would undo its last move.
_TABU_MOVES = 2
_RANDOM_CANDIDATES = 2


def cover_pairs(rows: Sequence[Row], required: Collection[int] = (), layers: Sequence[Hashable] = ()) -> list[int]:
    """Return the sorted indexes of the chosen rows, which include the `required` ones.

    `layers` gives each row's image layer. Among covers of the same size, one with fewer layers is preferred.
    """
    if not rows:
        return []
    table = _Table(_drop_dependent_columns(rows), layers or [None] * len(rows))
    search = _Search(table, frozenset(required))
    return sorted(search.reduce_layers(search.reduce_rows(_choose_greedily(table, required))))


def _number(values: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(value, len(numbers)) for value in values]


def _drop_dependent_columns(rows: Sequence[Row]) -> list[tuple[int, ...]]:
    """Number the values, and omit each column that follows from another, because its pairs come with the other's."""
    kept: list[list[int]] = []
    for column in sorted(map(_number, zip(*rows, strict=True)), key=max, reverse=True):
        if not any(len(set(zip(other, column, strict=True))) == max(other) + 1 for other in kept):
            kept.append(column)
    # With fewer than two columns there are no pairs, so a constant column makes one of each value.
    kept += [[0] * len(rows)] * (2 - len(kept))
    return list(zip(*kept, strict=True))


class _Table:
    """The rows, with a number for each pair that occurs in them."""

    def __init__(self, rows: Sequence[tuple[int, ...]], layers: Sequence[Hashable]) -> None:
        self.rows = rows
        self.layers = _number(layers)
        self.index = {row: index for index, row in enumerate(rows)}
        # Each pair as its two columns and their values.
        self.definitions: list[tuple[int, int, int, int]] = []
        self.rows_with: list[list[int]] = []
        # No cover has fewer rows than two columns have pairs.
        self.lower_bound = 0
        by_columns = [self._number_pairs(*columns) for columns in itertools.combinations(range(len(rows[0])), 2)]
        self.pairs: list[tuple[int, ...]] = list(zip(*by_columns, strict=True))

    def _number_pairs(self, first: int, second: int) -> list[int]:
        found: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index, row in enumerate(self.rows):
            found[row[first], row[second]].append(index)
        numbers = {values: len(self.definitions) + offset for offset, values in enumerate(found)}
        self.definitions += [(first, second, *values) for values in found]
        self.rows_with += found.values()
        self.lower_bound = max(self.lower_bound, len(found))
        return [numbers[row[first], row[second]] for row in self.rows]


def _choose_greedily(table: _Table, required: Collection[int]) -> list[int]:
    """Keep taking the row with the most new pairs. A row's gain only falls, so an old gain is an upper bound."""
    chosen = sorted(set(required))
    missing = set(range(len(table.definitions))).difference(*(table.pairs[row] for row in chosen))
    heap = [(-len(pairs), row) for row, pairs in enumerate(table.pairs)]
    while missing:
        bound, row = heapq.heappop(heap)
        gain = len(missing.intersection(table.pairs[row]))
        if gain == -bound:
            chosen.append(row)
            missing.difference_update(table.pairs[row])
        elif gain:
            heapq.heappush(heap, (-gain, row))
    return chosen


class _Search:
    """Takes something away from a cover, and then exchanges rows until no pair is missing."""

    def __init__(self, table: _Table, required: frozenset[int]) -> None:
        self._table = table
        self._required = required
        self._random = random.Random(0)
        self._work = 0
        # The rows that may be exchanged, each with the number of the move that brought it in.
        self._movable: dict[int, int] = {}
        self._counts: list[int] = []
        # A pair gains weight while it is missing, which leads the search out of a local minimum.
        self._weights: list[int] = []
        self._missing: dict[int, None] = {}
        self._layers: Counter[int] = Counter()

    def reduce_rows(self, best: list[int]) -> list[int]:
        self._start(best)
        while self._movable and len(best) > self._table.lower_bound and self._work < _MAX_WORK:
            self._work += len(best) * len(self._table.pairs[0])
            self._remove(min(self._movable, key=self._count_unique_pairs))
            if not self._repair(max_layers=len(self._table.rows)):
                break
            best = [*self._required, *self._movable]
        return best

    def reduce_layers(self, best: list[int]) -> list[int]:
        table = self._table
        self._work = 0
        if len(best) == len(table.rows):
            return best
        self._start(best)
        fixed = {table.layers[row] for row in self._required}
        while len(self._layers) > max(1, len(fixed)) and self._work < _MAX_WORK:
            rarest = min((layer for layer in self._layers if layer not in fixed), key=self._layers.__getitem__)
            removed = [row for row in self._movable if table.layers[row] == rarest]
            for row in removed:
                self._remove(row)
            self._refill(len(removed))
            if not self._repair(max_layers=len(self._layers)):
                break
            best = [*self._required, *self._movable]
        return best

    def _start(self, rows: Sequence[int]) -> None:
        pairs = len(self._table.definitions)
        self._counts, self._weights, self._missing = [0] * pairs, [1] * pairs, dict.fromkeys(range(pairs))
        self._movable, self._layers = {}, Counter()
        for row in sorted(rows):
            self._add(row)

    def _refill(self, count: int) -> None:
        """Add up to `count` rows from the layers that are in use."""
        table = self._table
        for _ in range(count):
            gains = Counter(
                row for pair in self._missing for row in table.rows_with[pair] if table.layers[row] in self._layers
            )
            self._work += sum(len(table.rows_with[pair]) for pair in self._missing)
            spare = (row for row, layer in enumerate(table.layers) if layer in self._layers and not self._has(row))
            row = max(gains, key=gains.__getitem__) if gains else next(spare, None)
            if row is not None:
                self._add(row)

    def _repair(self, max_layers: int) -> bool:
        """Return whether the rows are a cover again."""
        self._movable = dict.fromkeys(self._movable, -_TABU_MOVES)
        for move in range(1, _MAX_MOVES + 1):
            if not self._missing or self._work >= _MAX_WORK:
                break
            pair = self._pick(list(self._missing))
            exchanges = [
                (old, new)
                for old, new in self._list_exchanges(pair)
                if move - self._movable[old] > _TABU_MOVES and self._count_layers_after(old, new) <= max_layers
            ]
            self._work += len(self._movable) + len(self._missing) + len(exchanges) * len(self._table.pairs[0])
            if exchanges:
                old, new = max(exchanges, key=lambda one: (self._score(*one), -self._movable[one[0]]))
                self._remove(old)
                self._add(new, move)
            for missing in self._missing:
                self._weights[missing] += 1
        return not self._missing

    def _list_exchanges(self, pair: int) -> Iterator[tuple[int, int]]:
        """Yield a chosen row together with a similar row that has the pair."""
        table = self._table
        first, second, first_value, second_value = table.definitions[pair]
        for old in self._movable:
            row = table.rows[old]
            if row[first] == first_value or row[second] == second_value:
                values = list(row)
                values[first], values[second] = first_value, second_value
                if (new := table.index.get(tuple(values))) is not None:
                    yield old, new
        # Where many combinations are excluded, no similar row may exist.
        for _ in range(_RANDOM_CANDIDATES if self._movable else 0):
            yield self._pick(list(self._movable)), self._pick(table.rows_with[pair])

    def _score(self, old: int, new: int) -> int:
        """Return the weight of the pairs that an exchange gains, less the weight of those that it loses."""
        counts, weights, score = self._counts, self._weights, 0
        for lost, gained in zip(self._table.pairs[old], self._table.pairs[new], strict=True):
            if lost != gained:
                if counts[gained] == 0:
                    score += weights[gained]
                if counts[lost] == 1:
                    score -= weights[lost]
        return score

    def _count_layers_after(self, old: int, new: int) -> int:
        lost, gained = self._table.layers[old], self._table.layers[new]
        change = 0 if lost == gained else (gained not in self._layers) - (self._layers[lost] == 1)
        return len(self._layers) + change

    def _count_unique_pairs(self, row: int) -> int:
        return sum(self._counts[pair] == 1 for pair in self._table.pairs[row])

    def _pick(self, items: Sequence[int]) -> int:
        return items[int(self._random.random() * len(items))]

    def _has(self, row: int) -> bool:
        return row in self._movable or row in self._required

    def _add(self, row: int, move: int = 0) -> None:
        if row not in self._required:
            self._movable[row] = move
        self._layers[self._table.layers[row]] += 1
        for pair in self._table.pairs[row]:
            self._counts[pair] += 1
            self._missing.pop(pair, None)

    def _remove(self, row: int) -> None:
        del self._movable[row]
        layer = self._table.layers[row]
        self._layers[layer] -= 1
        if not self._layers[layer]:
            del self._layers[layer]
        for pair in self._table.pairs[row]:
            self._counts[pair] -= 1
            if not self._counts[pair]:
                self._missing[pair] = None
