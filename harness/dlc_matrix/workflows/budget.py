"""Keeps a run within its --budget.

The cells run in rounds. Each round takes what is expected to fit into the rest of the budget, and the next one uses
what that left over. A cell that has started is never stopped, because it would then have no verdict.
"""

import itertools
import statistics
import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import replace

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.history import CellRecord, RunRecord, hash_arguments, hash_code, hash_packages, list_durations
from dlc_matrix.results.model import CellResult, Reason, RunMetadata, Status, collect_durations
from dlc_matrix.results.verdict import Verdict
from dlc_matrix.scheduling.budget import Candidate, choose_first, fill_budget
from dlc_matrix.util.text import format_duration
from dlc_matrix.workflows.outcomes import CellSetup


class Budget:
    """Decides which cells may run. Safe to share between threads."""

    def __init__(
        self,
        seconds: float,
        setups: Sequence[CellSetup],
        history: Sequence[RunRecord],
        durations: Mapping[str, float],
        metadata: RunMetadata,
        list_results: Callable[[], Sequence[CellResult]],
    ) -> None:
        """`setups` are the cells that could run, checked and locked. The history's durations win over `durations`."""
        self._seconds = seconds
        self._list_results = list_results
        self._widths = {setup.cell.id: _count_gpus(setup) for setup in setups}
        known = {**durations, **list_durations(history, hash_arguments(metadata))}
        self._durations = {cell_id: known[cell_id] for cell_id in self._widths if cell_id in known}
        self._salt = history[-1].time if history else ""
        self._candidates: dict[str, Candidate] = {}
        # The pairs of axis values that have been tested on this code and lock.
        self._covered: set[Hashable] = set()
        self._unchanged: set[str] = set()
        visits, code = _list_visits(history, metadata), hash_code(metadata)
        for setup in setups:
            own = visits.get(setup.cell.id, [])
            candidate = self._candidates[setup.cell.id] = _describe_cell(setup, own, code, len(history))
            if not candidate.changed and own[-1][1].code == code:
                self._covered |= candidate.pairs
                self._unchanged.add(candidate.id)
        # The cells that were allowed to start.
        self._admitted: set[str] = set()
        self._lock = threading.Lock()

    def choose_round(self, pending: Sequence[str], reusable: Collection[str], warn: Callable[[str], None]) -> list[str]:
        """Return the cells to run next, from the most valuable. `reusable` are those that --resume may skip."""
        if free := [cell_id for cell_id in pending if cell_id in reusable and cell_id in self._unchanged]:
            return free
        if not pending:
            return []
        results = self._list_results()
        estimate = self._make_estimator(results)
        spent = self._count_spent(results, estimate)
        candidates = [replace(self._candidates[cell_id], cost=estimate(cell_id)) for cell_id in pending]
        covered = self._covered.union(*(self._candidates[result.id].pairs for result in results if result.cases))
        first = None if spent else choose_first(candidates, self._seconds, covered, self._salt)
        if first:
            self._admitted.add(first.id)
            if first.cost > self._seconds:
                warn(f"{first.id} needs about {format_duration(first.cost)}, more than the budget, but it is its turn")
        if not (self._durations or collect_durations(results)):
            # No duration is known, so one cell has to show what the others will cost.
            return [(first or candidates[0]).id] if spent < self._seconds else []
        return [candidate.id for candidate in fill_budget(candidates, self._seconds - spent, covered, first)]

    def admit(self, cell_id: str) -> bool:
        """Return whether a cell that is about to start still fits, now that other cells' real times are known."""
        with self._lock:
            results = self._list_results()
            estimate = self._make_estimator(results)
            if self._count_spent(results, estimate) + estimate(cell_id) <= self._seconds:
                self._admitted.add(cell_id)
            return cell_id in self._admitted

    def judge_left_out(self) -> Verdict:
        budget = format_duration(self._seconds) if self._seconds >= 1 else f"{self._seconds:g}s"
        return Status.NOT_RUN, Reason(ReasonCode.OVER_BUDGET, f"it did not fit the budget of {budget}")

    def _make_estimator(self, results: Sequence[CellResult]) -> Callable[[str], float]:
        """Return a function that gives a cell's expected cost.

        A cell that has never run is expected to take as long as the others do on average. If the cells so far took
        longer than they used to, the others are expected to be slower by the same factor.
        """
        measured = collect_durations(results)
        repeated = measured.keys() & self._durations.keys()
        before = sum(self._durations[cell_id] for cell_id in repeated)
        slowdown = max(1.0, sum(measured[cell_id] for cell_id in repeated) / before) if before > 0 else 1.0
        durations = {cell_id: seconds * slowdown for cell_id, seconds in self._durations.items()} | measured
        usual = statistics.fmean(durations.values()) if durations else 0.0
        return lambda cell_id: durations.get(cell_id, usual) * self._widths[cell_id]

    def _count_spent(self, results: Sequence[CellResult], estimate: Callable[[str], float]) -> float:
        """Add the real cost of the finished cells to the expected cost of the running ones."""
        real = {
            result.id: 0.0 if result.reused else result.seconds * self._widths[result.id]
            for result in results
            if result.id in self._admitted
        }
        return sum(real.values()) + sum(map(estimate, self._admitted - real.keys()))


def _count_gpus(setup: CellSetup) -> int:
    """A cell without GPUs counts as having one, so that its own time is charged."""
    return max(1, setup.preflight.gpus, setup.preflight.placement.gpus) if setup.preflight else 1


def _list_visits(history: Sequence[RunRecord], metadata: RunMetadata) -> dict[str, list[tuple[int, CellRecord]]]:
    """Return each cell's runs that tested at least what this run does, each with its position in the history."""
    visits, arguments = defaultdict(list), hash_arguments(metadata)
    for position, record in enumerate(history, start=1):
        for cell in record.cells:
            if cell.arguments in (None, arguments) and (metadata.last_failed or not cell.only_failed):
                visits[cell.id].append((position, cell))
    return visits


def _describe_cell(
    setup: CellSetup, visits: Sequence[tuple[int, CellRecord]], code: str | None, runs: int
) -> Candidate:
    packages = hash_packages(setup.pins)
    records = [record for _, record in visits]
    passes_since = next((count for count, record in enumerate(reversed(records)) if record.status.failing), None)
    # A failure counts for less with each pass since, and each time that the same code and lock have repeated it.
    repeats = sum(record.status.failing and (record.code, record.packages) == (code, packages) for record in records)
    return Candidate(
        setup.cell.id,
        0.0,
        _list_pairs(setup.cell),
        failure=0.0 if passes_since is None else 0.25**passes_since / max(1, repeats),
        # An existing image has no locked versions to compare.
        changed=not records or (packages is not None and records[-1].packages != packages),
        waited=runs - (visits[-1][0] if visits else 0),
        baselines=setup.cell.baselines,
    )


def _list_pairs(cell: Cell) -> frozenset[Hashable]:
    """Each value is also paired with itself, so that a table with one axis has pairs too."""
    values = [(axis, cell.axes.get(axis)) for axis in cell.named]
    values += [("one-of", cell.entry.label)] if cell.entry else []
    return frozenset((cell.table_number, *pair) for pair in itertools.combinations_with_replacement(values, 2))
