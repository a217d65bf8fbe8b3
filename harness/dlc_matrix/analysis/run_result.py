"""All that is known of a run, for the reports to show."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.errors import ExitCode
from dlc_matrix.results.model import CellResult, RunMetadata


@dataclass(frozen=True)
class RunResult:
    results: Sequence[CellResult]
    code: ExitCode
    metadata: RunMetadata | None = None  # None for the reports of other tools
    causes: Sequence[Cause] = ()
    comparison: Comparison | None = None
    merged: bool = False  # made by `report`, from runs that are kept elsewhere
    log_ends: dict[str, str] = field(default_factory=dict)  # of the cells that stopped as a whole
