"""Says what a run left out. Every report shows these sentences, so that a reduced run never reads as a full one."""

from dataclasses import dataclass

from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.results.model import COVER, LAST_FAILED
from dlc_matrix.util.text import join_names, pluralize

ONLY_FAILED_NOTE = "--last-failed selected only the tests that failed in the last run"
PYTEST_ARGUMENTS_NOTE = "ran with the pytest arguments"


@dataclass(frozen=True)
class Omission:
    kind: str  # "cover", "budget" or "last-failed"
    message: str
    cells: tuple[str, ...]  # the cells that did not run for this reason


def list_omissions(run: RunResult) -> list[Omission]:
    total = pluralize(len(run.results) + len(run.left_out), "cell")
    omissions = []
    if cells := tuple(cell.id for cell in run.left_out if cell.reason == COVER):
        message = f"the pairwise cover left out {len(cells)} of {total}; --cover all runs every cell"
        omissions.append(Omission(COVER, f"Not the full grid: {message}", cells))
    if cells := tuple(result.id for result in run.results if result.over_budget):
        message = f"the budget left out {len(cells)} of {total}; later runs with --budget take them in turn"
        omissions.append(Omission("budget", f"Not a full verdict: {message}", cells))
    cells = tuple(cell.id for cell in run.left_out if cell.reason == LAST_FAILED)
    narrowed = sum(result.only_failed for result in run.results)
    if cells or narrowed or (run.metadata and run.metadata.last_failed):
        parts = [f"left out {len(cells)} of {total}"] if cells else []
        parts += [f"selected only the failed tests in {pluralize(narrowed, 'cell')}"] if narrowed else []
        message = f"--last-failed {join_names(parts or ['ran only what failed in the last run'])}"
        omissions.append(Omission(LAST_FAILED, f"Not a full verdict: {message}; run without it to confirm", cells))
    return omissions
