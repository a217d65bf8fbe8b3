"""The reports folder. It describes the latest run alone, and is valid at every moment of it."""

import contextlib
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.reports import junit
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.results.model import CellResult
from dlc_matrix.results.stored import render_results, stored_ids
from dlc_matrix.support.files import write_atomically


class ReportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def cell(self, cell_id: str) -> Path:
        return self.path / "cells" / cell_id

    def log(self, cell_id: str) -> Path:
        return self.cell(cell_id) / "log.txt"

    def artifacts(self, cell_id: str) -> Path:
        return self.cell(cell_id) / "artifacts"

    def create(self, *inner: str) -> Path:
        """Make the folder, or one inside it."""
        try:
            if not self.path.exists():
                # Or one run's reports would be part of the code in a run with another --out.
                write_atomically(self.path / ".gitignore", "*\n")
            self.path.joinpath(*inner).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._unwritable(error) from None
        return self.path.joinpath(*inner)

    def begin(self, placeholders: Sequence[CellResult]) -> None:
        """Replace the last run's reports, so that none of its green outlives it even if this run is killed."""
        self.create("cells")
        try:
            for cell_id in stored_ids(self.path / "results.json"):
                self._forget(cell_id)
            self.write_run(placeholders, ExitCode.NOT_RUN)
            for result in placeholders:
                self.artifacts(result.id).mkdir(parents=True, exist_ok=True)
                self.log(result.id).write_bytes(b"")
                self.write_cell(result)
        except OSError as error:
            raise self._unwritable(error) from None

    def write_cell(self, result: CellResult) -> None:
        write_atomically(self.cell(result.id) / "junit.xml", junit.render_cell(result))

    def write_run(self, results: Sequence[CellResult], code: ExitCode) -> None:
        write_atomically(self.path / "results.json", render_results(results, code))
        write_atomically(self.path / "junit.xml", junit.render_run(results))
        write_atomically(self.path / "summary.md", render_summary(results, code))

    def _forget(self, cell_id: str) -> None:
        """Delete only what a run writes."""
        if not re.fullmatch(r"\w[\w.-]*", cell_id):
            return
        (self.cell(cell_id) / "junit.xml").unlink(missing_ok=True)
        self.log(cell_id).unlink(missing_ok=True)
        shutil.rmtree(self.artifacts(cell_id), ignore_errors=True)
        with contextlib.suppress(OSError):
            self.cell(cell_id).rmdir()

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(f"cannot write reports to {self.path}: {error.strerror}; choose another folder with --out")
