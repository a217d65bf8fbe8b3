"""Splits cells between runners. The split depends on its arguments alone, so every runner comes to the same."""

import math
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from dlc_matrix.errors import UsageError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.values import Runners, choose_default_runners
from dlc_matrix.scheduling.order import get_family_key, group_by_family
from dlc_matrix.util.text import pluralize

MAX_JOBS = 256  # GitHub's limit for a matrix
# Rough, and only to weigh a second copy of a framework against a better balance.
_FRAMEWORK_SECONDS, _UNKNOWN_SECONDS = 120, 60

Share = list[Cell]


@dataclass(frozen=True)
class RunnerJob:
    name: str
    cells: tuple[str, ...]
    runners: Runners


@dataclass(frozen=True)
class Shard:
    name: str
    cells: tuple[Cell, ...]


def select_shard(cells: Sequence[Cell], number: int, count: int, past: Mapping[str, float]) -> Shard:
    if count > len(cells):
        raise UsageError(f"{count} shards are too many for {pluralize(len(cells), 'cell')}; use at most {len(cells)}")
    return Shard(f"{number}/{count}", tuple(split_cells(cells, count, past)[number - 1]))


def split_cells(cells: Sequence[Cell], count: int, past: Mapping[str, float]) -> list[Share]:
    """Into `count` shares that end at about the same time. One is empty only if there are too few cells."""
    scale = _Scale(cells, past)
    fair = sum(map(scale.load, group_by_family(cells))) / count
    pieces = [
        piece
        for family in group_by_family(cells)
        for piece in _dealt([[cell] for cell in family], math.ceil(scale.load(family) / fair - 1e-9), scale)
    ]
    ways = [_dealt(parts, count, scale) for parts in (group_by_family(cells), pieces, [[cell] for cell in cells])]
    best = min(ways, key=lambda shares: (shares.count([]), max(map(scale.load, shares))))
    order = {cell.id: place for place, cell in enumerate(cells)}
    return [sorted(share, key=lambda cell: order[cell.id]) for share in best]


def plan_runner_jobs(cells: Sequence[Cell], most: int | None, past: Mapping[str, float]) -> list[RunnerJob]:
    """A job for each framework layer on each kind of runner, or else `most` jobs. The longest come first."""
    fleets: dict[Runners, Share] = defaultdict(list)
    for cell in cells:
        fleets[cell.settings.runs_on or choose_default_runners(cell.settings.platform, gpus=cell.gpus != "0")].append(
            cell
        )
    wanted = min(most or sum(len(group_by_family(fleet)) for fleet in fleets.values()), MAX_JOBS, len(cells))
    if len(fleets) > wanted:
        raise UsageError(f"the cells have {len(fleets)} kinds of runs-on, which is more than {wanted} jobs can take")
    scale = _Scale(cells, past)
    if most is None and wanted < MAX_JOBS:
        shares = [(runners, family) for runners, fleet in fleets.items() for family in group_by_family(fleet)]
    else:
        counts, loads = dict.fromkeys(fleets, 1), {runners: scale.load(fleet) for runners, fleet in fleets.items()}
        for _ in range(wanted - len(fleets)):
            open_fleets = (runners for runners, fleet in fleets.items() if counts[runners] < len(fleet))
            counts[max(open_fleets, key=lambda runners: loads[runners] / counts[runners])] += 1
        shares = [
            (runners, one) for runners, fleet in fleets.items() for one in split_cells(fleet, counts[runners], past)
        ]
    shares.sort(key=lambda entry: -scale.load(entry[1]))
    # A cell is in one job, so its id makes the name unique. An id is also safe as an artifact's name.
    names = (share[0].id + f"+{len(share) - 1}" * (len(share) > 1) for _, share in shares)
    return [
        RunnerJob(name, tuple(cell.id for cell in share), runners)
        for name, (runners, share) in zip(names, shares, strict=True)
    ]


class _Scale:
    def __init__(self, cells: Sequence[Cell], past: Mapping[str, float]) -> None:
        known = [past[cell.id] for cell in cells if cell.id in past]
        usual = statistics.median(known) if known else _UNKNOWN_SECONDS
        self._seconds = {cell.id: max(past.get(cell.id, usual), 0.1) for cell in cells}
        self._layers = {cell.id: get_family_key(cell) for cell in cells if cell.framework or cell.image}

    def load(self, share: Share) -> float:
        layers = {self._layers[cell.id] for cell in share if cell.id in self._layers}
        return sum(self._seconds[cell.id] for cell in share) + _FRAMEWORK_SECONDS * len(layers)


def _dealt(parts: list[Share], count: int, scale: _Scale) -> list[Share]:
    """The heaviest first, each to the share that has least so far."""
    shares: list[Share] = [[] for _ in range(count)]
    loads = [0.0] * count
    for part in sorted(filter(None, parts), key=lambda part: (-scale.load(part), part[0].id)):
        lightest = loads.index(min(loads))
        shares[lightest] += part
        loads[lightest] = scale.load(shares[lightest])
    return shares
