"""Finds the few cells that would show which axis causes a failure, when a reduced grid cannot tell."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache

from dlc_matrix.analysis.attribution import Attribution
from dlc_matrix.analysis.causes import Cause, Finding
from dlc_matrix.results.model import COVER, CellResult, LeftOutCell

Axes = Mapping[str, str]


def add_settling_cells(
    causes: Sequence[Cause], results: Sequence[CellResult], left_out: Sequence[LeftOutCell]
) -> Sequence[Cause]:
    """Return the causes, with `settling_cells` set in each finding that the cells which did not run could settle."""
    omitted = [cell for cell in left_out if cell.reason == COVER and cell.axes]
    untested = {*(cell.id for cell in omitted), *(result.id for result in results if result.over_budget)}
    if not untested:
        return causes
    tables: dict[str | None, dict[str, Axes]] = defaultdict(dict)
    for result in results:
        tables[result.table][result.id] = result.axes
    for cell in omitted:
        tables[cell.table][cell.id] = cell.axes
    table_of = {result.id: tables[result.table] for result in results}

    @cache
    def find(attribution: Attribution | None, failing: tuple[str, ...]) -> tuple[str, ...]:
        return _find_settling_cells(attribution, failing, table_of[failing[0]], untested) if attribution else ()

    def settle(finding: Finding) -> Finding:
        return replace(finding, settling_cells=find(finding.attribution, finding.cells))

    return [replace(cause, findings=tuple(map(settle, cause.findings))) for cause in causes]


def _find_settling_cells(
    attribution: Attribution, failing: Sequence[str], table: Mapping[str, Axes], untested: Collection[str]
) -> tuple[str, ...]:
    """Return a failing cell and, for each axis under suspicion, a cell that differs from it only in that axis.

    A run of these alone shows the cause, because the failure goes away exactly where a responsible axis changes.
    `table` has the axes of every cell in the failing cell's table. The result is empty if there is no doubt, or if
    the `untested` cells could not remove it.
    """
    if not (attribution.rule or attribution.no_rule_reason):
        return ()
    base = table[failing[0]]
    varying = [axis for axis in base if any(axes.get(axis) != base[axis] for axes in table.values())]
    rules = [{term.name for term in rule} for rule in (attribution.rule, *attribution.alternatives) if rule]
    red = [table[cell] for cell in failing if cell in table]
    if not rules or not all(names <= set(varying) for names in rules):
        if len(rules) == 1:
            return ()
        rules = [{axis} for axis in varying]  # a package that no axis sets may follow from any of them
    elif len(rules[0]) == 1:
        rules += _list_narrower_rules(min(rules[0]), red, [table[cell] for cell in table if cell in untested])
    neighbours = {
        axis: _find_neighbour(base, axis, table, {axes.get(axis) for axes in red}, untested)
        for axis in varying
        if any(axis in names for names in rules)
    }
    # Axes that always change together have the same neighbour, and no cell of the matrix separates them.
    separable = len({frozenset(neighbours[axis] for axis in names) for names in rules}) > 1
    if not separable or not any(cell in untested for cell in neighbours.values()):
        return ()
    return tuple(dict.fromkeys([failing[0], *neighbours.values()]))


def _list_narrower_rules(axis: str, failing: Sequence[Axes], untested: Sequence[Axes]) -> list[set[str]]:
    """Pair the axis with each other axis that may be needed too, because all failing cells have one value of it.

    A cover has every such pair, but a budget may have skipped its cell, or another failure may have stopped that cell.
    """
    base = failing[0]
    relatives = [axes for axes in untested if axes.get(axis) == base[axis]]
    return [
        {axis, other}
        for other, value in base.items()
        if all(axes.get(other) == value for axes in failing) and any(axes.get(other) != value for axes in relatives)
    ]


def _find_neighbour(
    base: Axes, axis: str, table: Mapping[str, Axes], failing_values: Collection[str | None], untested: Collection[str]
) -> str:
    """Return the most similar cell with another value of the axis, preferably one that has not been seen to fail."""

    def measure_distance(cell: str) -> tuple[int, bool, bool]:
        axes = table[cell]
        return len(axes.items() ^ base.items()), axes.get(axis) in failing_values, cell not in untested

    return min((cell for cell, axes in table.items() if axes.get(axis) != base[axis]), key=measure_distance)
