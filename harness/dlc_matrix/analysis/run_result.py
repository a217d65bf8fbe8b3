"""The analysed run from which all reports are made."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from dlc_matrix.analysis.causes import Cause
from dlc_matrix.analysis.changes import Comparison
from dlc_matrix.analysis.model_outputs import Divergence, find_divergences
from dlc_matrix.analysis.trends import Trends
from dlc_matrix.errors import ExitCode
from dlc_matrix.results.coverage import CoverageSummary
from dlc_matrix.results.model import CellResult, LeftOutCell, RunMetadata


@dataclass(frozen=True)
class RunResult:
    results: Sequence[CellResult]
    code: ExitCode
    metadata: RunMetadata | None = None  # None for the reports of other tools
    causes: Sequence[Cause] = ()
    comparison: Comparison | None = None
    merged: bool = False  # whether `report` made it from runs that are stored elsewhere
    log_ends: dict[str, str] = field(default_factory=dict)  # the last log lines of cells that failed as a whole
    trends: Trends | None = None  # from the history, once the run has been added to it
    coverage: CoverageSummary | None = None

    @cached_property
    def divergences(self) -> list[Divergence]:
        return find_divergences(self.results)

    @property
    def left_out(self) -> tuple[LeftOutCell, ...]:
        return self.metadata.left_out if self.metadata else ()
