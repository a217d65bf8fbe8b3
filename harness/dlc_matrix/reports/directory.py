"""The reports folder. It describes the latest run alone, and is valid at every moment of it."""

import contextlib
import dataclasses
import errno
import fcntl
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dlc_matrix.analysis.run_result import RunResult
from dlc_matrix.errors import ExitCode, UsageError
from dlc_matrix.reports import junit, ownership, results_json
from dlc_matrix.reports.history import HISTORY_DIRECTORY, HistoryStore
from dlc_matrix.reports.html import render_page
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.results.model import CellResult, Reason, RunMetadata, Status, collect_durations
from dlc_matrix.results.store import FILE_NAME as _KEPT
from dlc_matrix.results.store import load_artifact_names, load_result, render_result
from dlc_matrix.scheduling import durations
from dlc_matrix.util.files import write_atomically
from dlc_matrix.util.text import pluralize

_RESERVE_BYTES = 4 * 2**20
SAFE_ID = re.compile(r"\w[\w.-]*")


class ReportDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.history = HistoryStore(path / HISTORY_DIRECTORY)
        self._earlier = path / ".dlc-matrix-earlier"
        self._reserve = path / ".dlc-matrix-reserve"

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

    @contextlib.contextmanager
    def held(self, *, reserve: bool = True) -> Iterator[None]:
        """For one run at a time, with some room set aside for its reports."""
        descriptor = os.open(self.create("cells"), os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(descriptor)
            raise UsageError(f"another run is writing to {self.path}; wait for it, or choose another --out") from None
        except OSError:
            pass  # some network file systems have no locks
        try:
            with contextlib.suppress(OSError):
                self._reserve.write_bytes(os.urandom(_RESERVE_BYTES if reserve else 0))
            yield
        finally:
            self._reserve.unlink(missing_ok=True)
            os.close(descriptor)

    def check_ownership(self, cell_ids: Iterable[str], untouched: Sequence[Path] = ()) -> None:
        """Refuse if writing the reports of these cells would replace or remove a file that we did not write."""
        found = ownership.find_external_files(self.path, cell_ids)
        if foreign := [path for path in found if not any(map(path.is_relative_to, untouched))]:
            others = f" and {pluralize(len(foreign) - 1, 'other file')}" * (len(foreign) > 1)
            raise UsageError(
                f"the reports would replace {foreign[0]}{others}, which dlc-matrix did not write; "
                "choose another folder with --out, or move that away"
            )

    def contains_run(self) -> bool:
        reports = (self.path / name for name in ownership.SIGNATURES)
        return any(map(ownership.is_own_report, reports)) or bool(ownership.find_own_cells(self.path))

    def withdraw(self, reason: Reason, *, merged: bool = False) -> None:
        """Mark the last run's cells as not run. Their results are set aside for --resume, and the durations stay."""
        results = []
        files: dict[Path, str | bytes] = {}
        try:
            for folder in ownership.find_own_cells(self.path):
                kept = load_result(folder / _KEPT)
                results.append(CellResult(folder.name, kept.axes if kept else {}, Status.NOT_RUN, reason))
                foreign = set(ownership.find_external_cell_files(folder))
                if kept and kept.status is not Status.NOT_RUN and not foreign:
                    _move_cell(folder, self._earlier / folder.name)
                files |= {path: text for path, text in self._cell_reports(results[-1]).items() if path not in foreign}
            for name, content in _render_run_reports(RunResult(results, ExitCode.NOT_RUN, None, merged=merged)).items():
                if name != durations.NAME and ownership.is_own_report(self.path / name):
                    files[self.path / name] = content
            for path, content in files.items():
                self._write(path, content)
        except OSError as error:
            raise self._unwritable(error) from None

    def begin(
        self, placeholders: Sequence[CellResult], origin: RunMetadata | None = None, *, resume: bool = False
    ) -> None:
        """Replace the last run's reports, so that none of its green outlives it even if this run is killed."""
        self.check_ownership(result.id for result in placeholders)
        self.create("cells")
        try:
            if not resume:
                shutil.rmtree(self._earlier, ignore_errors=True)
            for folder in ownership.find_own_cells(self.path):
                if resume and (kept := load_result(folder / _KEPT)) and kept.status.passing:
                    _move_cell(folder, self._earlier / folder.name)
                _delete_cell(folder)
            self.write_run(RunResult(placeholders, ExitCode.NOT_RUN, origin))
            for result in placeholders:
                self.write_cell(result)  # first, because these files mark the folder as ours
                self.artifacts(result.id).mkdir(exist_ok=True)
                self.log(result.id).write_bytes(b"")
        except OSError as error:
            raise self._unwritable(error) from None

    def load_withdrawn(self, cell_id: str) -> CellResult | None:
        """Return the cell's result that `withdraw` set aside, or its pass that `begin` kept for --resume."""
        return load_result(self._earlier / cell_id / _KEPT)

    def reuse(self, cell_id: str, fingerprint: str) -> CellResult | None:
        """An earlier pass on the same inputs, whose log and artifacts are put back."""
        kept = self.load_withdrawn(cell_id)
        if not (kept and kept.status.passing and kept.fingerprint == fingerprint):
            return None
        _move_cell(self._earlier / cell_id, self.cell(cell_id))
        return dataclasses.replace(kept, reused=True)

    def forget_earlier(self, cell_ids: Iterable[str]) -> None:
        """The passes of cells that this run did not select are kept for the next --resume."""
        for cell_id in cell_ids:
            _delete_cell(self._earlier / cell_id)
        with contextlib.suppress(OSError):
            self._earlier.rmdir()

    def forget_cell(self, cell_id: str) -> None:
        _delete_cell(self.cell(cell_id))

    def remove(self) -> None:
        """Remove the reports, and the folder if nothing else is in it."""
        self.check_ownership(())
        for folder in ownership.find_own_cells(self.path):
            _delete_cell(folder)
        for name in ownership.SIGNATURES:
            (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self.path / "cells").rmdir()
        if ownership.find_own_paths(self.path) == [self.path] and not self.path.is_symlink():
            shutil.rmtree(self.path)

    def write_cell(self, result: CellResult) -> None:
        for path, content in self._cell_reports(result).items():
            self._write(path, content)

    def write_run(self, explanation: RunResult) -> None:
        for name, content in _render_run_reports(explanation).items():
            self._write(self.path / name, content)

    def write_progress(self, explanation: RunResult, changed: Iterable[CellResult]) -> None:
        """Write what is known so far, in case the run is killed. A full disk is left for the final reports to meet."""
        files = {path: content for result in changed for path, content in self._cell_reports(result).items()}
        files |= {self.path / name: content for name, content in _render_run_reports(explanation).items()}
        with contextlib.suppress(OSError):
            for path, content in files.items():
                write_atomically(path, content)

    def _cell_reports(self, result: CellResult) -> dict[Path, str | bytes]:
        folder = self.cell(result.id)
        artifacts = load_artifact_names(folder / _KEPT)
        if artifacts is None and result.status is not Status.NOT_RUN:  # or more may still be on their way
            artifacts = ownership.list_artifacts(folder)
        return {folder / "junit.xml": junit.render_cell(result), folder / _KEPT: render_result(result, artifacts)}

    def _write(self, path: Path, content: str | bytes) -> None:
        try:
            write_atomically(path, content)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Only as much as it takes: a log that is still growing would swallow the rest.
            with contextlib.suppress(OSError):
                os.truncate(self._reserve, max(0, self._reserve.stat().st_size - len(content) - 2**16))
            write_atomically(path, content)

    def _unwritable(self, error: OSError) -> UsageError:
        return UsageError(f"cannot write reports to {self.path}: {error.strerror}; choose another folder with --out")


def _render_run_reports(explanation: RunResult) -> dict[str, str | bytes]:
    return {
        results_json.FILE_NAME: results_json.render_results(explanation),
        "junit.xml": junit.render_run(explanation.results, list_omissions(explanation)),
        "summary.md": render_summary(explanation),
        "index.html": render_page(explanation),
        durations.NAME: durations.render_durations(collect_durations(explanation.results)),
    }


def _move_cell(source: Path, destination: Path) -> None:
    _delete_cell(destination)
    destination.mkdir(parents=True, exist_ok=True)
    for name in ("log.txt", "artifacts", _KEPT):
        with contextlib.suppress(FileNotFoundError):
            (source / name).rename(destination / name)


def _delete_cell(cell: Path) -> None:
    """Delete only what a run writes."""
    shutil.rmtree(cell / "artifacts", ignore_errors=True)
    for name in ("log.txt", "junit.xml", _KEPT):
        (cell / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        cell.rmdir()
