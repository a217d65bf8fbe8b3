"""What the history remembers of a run.

The field names of these classes are the keys of the files in `reports/history/`, so they must not change.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from dlc_matrix.results.model import GATE_DEVIATION, PARTS_DEVIATION, Case, CellResult, Outcome, RunMetadata, Status
from dlc_matrix.results.outcome_table import NO_OUTCOME, PASSED, tabulate_outcomes
from dlc_matrix.util.text import digest

# A test's outcome is stored as one letter, which keeps a run of many cells and many tests small.
FAILED, PASSED_ON_RETRY = "f", "r"


@dataclass(frozen=True)
class CellRecord:
    """One execution of a cell. Its id and its time identify it, however many reports repeat it."""

    id: str
    time: str  # when its run started
    status: Status
    seconds: float  # 0 unless it got as far as its tests, and had all of its parts
    outcomes: str  # a letter for each of the run's tests
    # The index of the test or None, the metric's name, and its value as text, because JSON has no NaN.
    metrics: tuple[tuple[int | None, str, str], ...] = ()
    # Hashes of the code with the matrix file, of the locked versions, and of the runtime with any substitutes.
    code: str | None = None
    packages: str | None = None
    environment: str | None = None
    arguments: str | None = None  # a hash of the arguments after --, if there were any
    only_failed: bool = False  # whether --last-failed selected its tests


@dataclass(frozen=True)
class RunRecord:
    tests: tuple[str, ...]
    cells: tuple[CellRecord, ...]

    @property
    def time(self) -> str:
        return max(cell.time for cell in self.cells)


def format_time(timestamp: float) -> str:
    """Return the time in ISO 8601, with a fixed width so that times sort as text."""
    return datetime.fromtimestamp(timestamp, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def hash_code(metadata: RunMetadata | None) -> str | None:
    return digest(metadata.code, metadata.matrix) if metadata and metadata.code else None


def hash_packages(versions: Mapping[str, str]) -> str | None:
    return digest(dict(versions)) if versions else None


def hash_arguments(metadata: RunMetadata | None) -> str | None:
    return digest(metadata.pytest_args) if metadata and metadata.pytest_args else None


def make_record(results: Iterable[tuple[CellResult, RunMetadata | None]]) -> RunRecord | None:
    """Return the record of the cells that ran, or None if none did."""
    ran = [pair for pair in results if pair[0].run_started and pair[0].status is not Status.NOT_RUN]
    indexes, columns = tabulate_outcomes([result for result, _ in ran], _encode_outcome)
    cells = tuple(_make_cell_record(*pair, indexes, column) for pair, column in zip(ran, columns, strict=True))
    return RunRecord(tuple(indexes), cells) if cells else None


def drop_repeats(records: Iterable[RunRecord]) -> list[RunRecord]:
    """Sort the runs from the oldest, and keep each execution of a cell once.

    A merged report repeats those of its shards. It is the larger, so it comes first and the shards add nothing.
    """
    seen: set[tuple[str, str]] = set()
    distinct = []
    for record in sorted(records, key=lambda record: (-len(record.cells), record.time)):
        if cells := tuple(cell for cell in record.cells if (cell.id, cell.time) not in seen):
            seen.update((cell.id, cell.time) for cell in cells)
            distinct.append(replace(record, cells=cells))
    return sorted(distinct, key=lambda record: record.time)


def list_durations(records: Sequence[RunRecord], arguments: str | None = None) -> dict[str, float]:
    """Return each cell's latest duration with these pytest arguments, or else with none."""
    cells = sorted(
        (cell for record in records for cell in record.cells if cell.arguments in (None, arguments)),
        key=lambda cell: (cell.arguments == arguments, cell.time),
    )
    return {cell.id: cell.seconds for cell in cells if cell.seconds and not cell.only_failed}


def _make_cell_record(
    result: CellResult, metadata: RunMetadata | None, indexes: Mapping[str, int], outcomes: str
) -> CellRecord:
    assert result.run_started is not None
    substitutes = [str(item) for item in result.deviations if item.kind not in (GATE_DEVIATION, PARTS_DEVIATION)]
    return CellRecord(
        result.id,
        result.run_started,
        result.status,
        round(result.seconds, 3) if result.cases and not result.lacks_parts else 0.0,
        outcomes,
        tuple(
            (None if test is None else indexes[test], name, str(value))
            for (test, name), value in result.final_metrics.items()
        ),
        hash_code(metadata),
        hash_packages(result.pins or result.versions),
        digest(result.runtime, result.digest, substitutes),
        hash_arguments(metadata),
        result.only_failed,
    )


def _encode_outcome(case: Case) -> str:
    if case.outcome is Outcome.PASSED:
        return PASSED_ON_RETRY if case.flaky else PASSED
    return FAILED if case.outcome.failing else NO_OUTCOME
