"""The words that every report uses for what changed since an earlier run."""

from collections.abc import Sequence

from dlc_matrix.analysis.changes import CellChange, Comparison, MetricChange
from dlc_matrix.reports.findings import short_name
from dlc_matrix.util.text import pluralize


def summary_of(comparison: Comparison) -> str:
    new = f"; {pluralize(len(comparison.new_cells), 'cell')} new" * bool(comparison.new_cells)
    other = "; pytest had other arguments, so no test counts as vanished" * (not comparison.same_tests)
    changed = f"{len(comparison.cells)} of {pluralize(comparison.compared, 'cell')} changed"
    return f"Against {comparison.baseline}: {changed}{new}{other}"


def lines_of(change: CellChange, most: int) -> list[tuple[str, str]]:
    """Each a heading and what is under it, with at most `most` items."""
    packages = [f"{one.name} {one.before or 'none'} -> {one.after or 'none'}" for one in change.packages]
    items: dict[str, Sequence[str]] = {
        "status": [f"{change.before} -> {change.after}"] * (change.before != change.after),
        "new failures": list(map(short_name, change.new_failures)),
        "fixed": list(map(short_name, change.fixed)),
        "vanished": list(map(short_name, change.vanished)),
        "began to skip": list(map(short_name, change.began_to_skip)),
        "packages": packages,
        "metrics": list(map(_metric, change.metrics)),
    }
    return [
        (heading, ", ".join(found[:most]) + f" and {len(found) - most} more" * (len(found) > most))
        for heading, found in items.items()
        if found
    ]


def _metric(change: MetricChange) -> str:
    ends = (change.before, change.after)
    # With as many digits as it takes to see the change.
    digits = next((n for n in (4, 8) if len({f"{v:.{n}g}" if v is not None else "" for v in ends}) > 1), 17)
    before, after = ("none" if value is None else f"{value:.{digits}g}" for value in ends)
    return f"{change.name}{f' of {short_name(change.test)}' if change.test else ''} {before} -> {after}"
