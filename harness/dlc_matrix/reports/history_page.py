"""Encodes the history for index.html, whose script draws the flaky rates and the metrics over time."""

from collections.abc import Mapping

from dlc_matrix.analysis.trends import MetricHistory, Trends
from dlc_matrix.reports.results_json import encode_number
from dlc_matrix.reports.text import shorten_test_id
from dlc_matrix.util.text import make_printable, pluralize

# These keep the page small. `dlc-matrix history --json` lists every flaky test.
_MAX_FLAKY, _MAX_RUNS, _MAX_POINTS = 1000, 50, 30_000


def encode_trends(trends: Trends | None, positions: Mapping[str, int]) -> dict[str, object] | None:
    """Return None if there is nothing to show. `positions` has the index of each of the page's cells."""
    if not trends or not (trends.flaky or trends.metrics):
        return None
    all_times = sorted({time for metric in trends.metrics for time, _, _ in metric.points})
    times = {time: index for index, time in enumerate(all_times)}
    metrics, room = [], _MAX_POINTS
    for metric in trends.metrics:
        if room <= 0:
            break
        points = [(positions[cell], encode_number(value), times[time]) for time, cell, value in _list_recent(metric)]
        metrics.append({"name": metric.name, "test": shorten_test_id(metric.test or ""), "points": points})
        room -= len(points)
    flaky = [(make_printable(one.test), positions[one.cell], one.flaky_runs, one.runs) for one in trends.flaky]
    summary = [f"From {pluralize(trends.runs, 'run')} of these cells, with times in UTC."]
    if not flaky:
        summary.append("No test has both passed and failed on the same code and lock.")
    if len(flaky) > _MAX_FLAKY:
        summary.append(f"Only the {_MAX_FLAKY:,} highest flaky rates are shown.")
    if len(metrics) < len(trends.metrics):
        summary.append(f"Only {len(metrics)} of {len(trends.metrics)} metrics are shown.")
    return {"summary": " ".join(summary), "flaky": flaky[:_MAX_FLAKY], "times": all_times, "metrics": metrics}


def _list_recent(metric: MetricHistory) -> list[tuple[str, str, float]]:
    oldest = sorted({time for time, _, _ in metric.points})[-_MAX_RUNS:][0]
    return [point for point in metric.points if point[0] >= oldest]
