"""Splits cells between runners. A split depends only on its arguments, so every runner computes the same one."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from dlc_matrix.errors import UsageError
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.matrix.values import Runners, choose_default_runners
from dlc_matrix.scheduling.order import get_family_key, group_by_family
from dlc_matrix.scheduling.parts import count_parts, estimate_seconds
from dlc_matrix.scheduling.tasks import Part
from dlc_matrix.util.text import pluralize

MAX_JOBS = 256  # GitHub's limit for a matrix
# A rough cost of building a framework layer on one more runner, to weigh against a more even split.
_FRAMEWORK_SECONDS = 120

_Group = list[Cell]


@dataclass(frozen=True)
class RunnerJob:
    name: str
    cells: tuple[str, ...]
    runners: Runners


@dataclass(frozen=True)
class Shard:
    name: str
    cells: tuple[Cell, ...]
    # This shard's parts of the cells that it shares with other shards.
    parts: Mapping[str, tuple[Part, ...]] = field(default_factory=dict)


def select_shard(
    cells: Sequence[Cell], number: int, count: int, durations: Mapping[str, float], *, whole_cells: bool = False
) -> Shard:
    """Return a shard's cells. Unless `whole_cells` is set, the parts of a split cell may go to different shards."""
    counts = dict.fromkeys((cell.id for cell in cells), 1) if whole_cells else count_parts(cells, count, durations)
    if sum(counts.values()) < count and not whole_cells:  # an idle shard is worse than a short part
        counts = count_parts(cells, count, {})
    # Each part is placed as if it were a cell. No cell's id has a space.
    tasks = {
        f"{cell.id} {index}" if counts[cell.id] > 1 else cell.id: (cell, Part(index, counts[cell.id]))
        for cell in cells
        for index in range(1, counts[cell.id] + 1)
    }
    if count > len(tasks):
        parts = f" in {len(tasks)} parts" if len(tasks) > len(cells) else ""
        raise UsageError(
            f"{count} shards are too many for {pluralize(len(cells), 'cell')}{parts}; use at most {len(tasks)}"
        )
    whole = estimate_seconds(cells, durations)
    seconds = {name: whole[cell.id] / part.count for name, (cell, part) in tasks.items()}
    groups = split_cells([replace(cell, id=name) for name, (cell, _) in tasks.items()], count, seconds)
    own: dict[str, list[Part]] = defaultdict(list)
    for cell, part in (tasks[placed.id] for placed in groups[number - 1]):
        own[cell.id].append(part)
    shared = {cell_id: tuple(parts) for cell_id, parts in own.items() if len(parts) < counts[cell_id]}
    return Shard(f"{number}/{count}", tuple(cell for cell in cells if cell.id in own), shared)


def split_cells(cells: Sequence[Cell], count: int, durations: Mapping[str, float]) -> list[_Group]:
    """Return `count` groups that take about equally long. A group is empty only if there are too few cells."""
    costs = _CostModel(cells, durations)
    families = group_by_family(cells)
    even_share = sum(map(costs.estimate, families)) / count
    pieces = [
        piece
        for family in families
        for piece in _distribute(
            [[cell] for cell in family], math.ceil(costs.estimate(family) / even_share - 1e-9), costs
        )
    ]
    # Try whole families, families cut into even pieces, and single cells, and keep the split that ends first.
    candidates = [_distribute(parts, count, costs) for parts in (families, pieces, [[cell] for cell in cells])]
    best = min(candidates, key=lambda groups: (groups.count([]), max(map(costs.estimate, groups))))
    order = {cell.id: index for index, cell in enumerate(cells)}
    return [sorted(group, key=lambda cell: order[cell.id]) for group in best]


def plan_runner_jobs(cells: Sequence[Cell], job_count: int | None, durations: Mapping[str, float]) -> list[RunnerJob]:
    """Return `job_count` jobs, or by default one per framework layer and kind of runner. The longest come first."""
    cells_by_runners: dict[Runners, _Group] = defaultdict(list)
    for cell in cells:
        runners = cell.settings.runs_on or choose_default_runners(cell.settings.platform, gpus=cell.gpus != "0")
        cells_by_runners[runners].append(cell)
    families = [
        (runners, family)
        for runners, runner_cells in cells_by_runners.items()
        for family in group_by_family(runner_cells)
    ]
    wanted = min(job_count or len(families), MAX_JOBS, len(cells))
    if len(cells_by_runners) > wanted:
        raise UsageError(
            f"the cells have {len(cells_by_runners)} kinds of runs-on, which is more than {wanted} jobs can take"
        )
    costs = _CostModel(cells, durations)
    if job_count is None and wanted < MAX_JOBS:
        groups = families
    else:
        counts = dict.fromkeys(cells_by_runners, 1)
        seconds = {runners: costs.estimate(runner_cells) for runners, runner_cells in cells_by_runners.items()}
        for _ in range(wanted - len(cells_by_runners)):
            divisible = (
                runners for runners, runner_cells in cells_by_runners.items() if counts[runners] < len(runner_cells)
            )
            counts[max(divisible, key=lambda runners: seconds[runners] / counts[runners])] += 1
        groups = [
            (runners, one)
            for runners, runner_cells in cells_by_runners.items()
            for one in split_cells(runner_cells, counts[runners], durations)
        ]
    groups.sort(key=lambda entry: -costs.estimate(entry[1]))
    return [RunnerJob(_name_job(group), tuple(cell.id for cell in group), runners) for runners, group in groups]


def _name_job(group: _Group) -> str:
    """Name a job after its first cell. A cell's id is unique, and is safe as the name of an artifact."""
    return f"{group[0].id}+{len(group) - 1}" if len(group) > 1 else group[0].id


class _CostModel:
    """Estimates how many seconds one runner needs to build and test a group of cells."""

    def __init__(self, cells: Sequence[Cell], durations: Mapping[str, float]) -> None:
        self._seconds = estimate_seconds(cells, durations)
        self._layers = {cell.id: get_family_key(cell) for cell in cells if cell.framework or cell.image}

    def estimate(self, group: _Group) -> float:
        layers = {self._layers[cell.id] for cell in group if cell.id in self._layers}
        return sum(self._seconds[cell.id] for cell in group) + _FRAMEWORK_SECONDS * len(layers)


def _distribute(parts: list[_Group], count: int, costs: _CostModel) -> list[_Group]:
    """Add each part, slowest first, to the group that is quickest so far."""
    groups: list[_Group] = [[] for _ in range(count)]
    seconds = [0.0] * count
    for part in sorted(filter(None, parts), key=lambda part: (-costs.estimate(part), part[0].id)):
        quickest = seconds.index(min(seconds))
        groups[quickest] += part
        seconds[quickest] = costs.estimate(groups[quickest])
    return groups
