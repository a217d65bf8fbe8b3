"""What the reports say about the merged coverage. The field names are keys of results.json."""

import math
from dataclasses import dataclass

from dlc_matrix.util.text import pluralize


@dataclass(frozen=True)
class CoverageSummary:
    percent: float | None = None  # None if there is no report
    branch: bool = False  # whether the percentage counts branches as well as statements
    cells: tuple[str, ...] = ()  # the cells whose data was merged
    incomplete: tuple[str, ...] = ()  # the cells that ask for coverage, but lack the data of some or all tests
    left_out: tuple[str, ...] = ()  # the measured files that the report could not include
    problem: str | None = None  # why there is no report

    def __str__(self) -> str:
        if self.percent is None:
            return f"No coverage report: {self.problem}"
        percent = math.floor(self.percent * 10 + 1e-9) / 10  # 100% must mean everything
        measured = "statements and branches" if self.branch else "statements"
        text = f"Coverage: {percent:g}% of {measured}, from {pluralize(len(self.cells), 'cell')}"
        if self.incomplete:
            text += f"; the data of {pluralize(len(self.incomplete), 'cell')} is missing or incomplete"
        if self.left_out:
            files = pluralize(len(self.left_out), "file")
            text += f"; left out {files} whose source here is missing, different or unreadable: {self.left_out[0]}"
            text += ", ..." if len(self.left_out) > 1 else ""
        return text
