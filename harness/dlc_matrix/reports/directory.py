"""The reports directory. It describes only the latest run, and its files are valid at every moment of that run."""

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
from dlc_matrix.reports import coverage_files, ownership, results_json
from dlc_matrix.reports.compatibility import render_badge, render_compatibility
from dlc_matrix.reports.durations import measure_durations
from dlc_matrix.reports.history import HISTORY_DIRECTORY, HistoryStore
from dlc_matrix.reports.html import render_page
from dlc_matrix.reports.junit import JunitRenderer
from dlc_matrix.reports.markdown import render_summary
from dlc_matrix.reports.omissions import list_omissions
from dlc_matrix.reports.ownership import ARTIFACTS, CELLS, JUNIT, LOG
from dlc_matrix.results.model import CellResult, Reason, RunMetadata, Status
from dlc_matrix.results.store import FILE_NAME as _RESULT_FILE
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
        # Results of earlier runs that --resume may reuse.
        self._stash = path / ".dlc-matrix-earlier"
        # A file that reserves disk space, so that the reports can be written even if the disk fills up.
        self._reserve = path / ".dlc-matrix-reserve"
        self._junit = JunitRenderer()

    def cell(self, cell_id: str) -> Path:
        return self.path / CELLS / cell_id

    def log(self, cell_id: str) -> Path:
        return self.cell(cell_id) / LOG

    def artifacts(self, cell_id: str) -> Path:
        return self.cell(cell_id) / ARTIFACTS

    def create(self, *parts: str) -> Path:
        """Create the directory, or a subdirectory of it."""
        try:
            if not self.path.exists():
                # Otherwise these reports would be copied as part of the code in a run with a different --out.
                write_atomically(self.path / ".gitignore", "*\n")
            self.path.joinpath(*parts).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise self._make_write_error(error) from None
        return self.path.joinpath(*parts)

    @contextlib.contextmanager
    def locked(self, *, reserve: bool = True) -> Iterator[None]:
        """Lock the directory against other runs, and reserve disk space for the reports."""
        descriptor = os.open(self.create(CELLS), os.O_RDONLY)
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

    def check_ownership(
        self, cell_ids: Iterable[str], untouched: Sequence[Path] = (), *, coverage: bool = False
    ) -> None:
        """Refuse if writing the reports of these cells would replace or remove a file that we did not write."""
        found = ownership.find_external_files(self.path, cell_ids, coverage=coverage)
        if external := [path for path in found if not any(map(path.is_relative_to, untouched))]:
            others = f" and {pluralize(len(external) - 1, 'other file')}" if len(external) > 1 else ""
            raise UsageError(
                f"the reports would replace {external[0]}{others}, which dlc-matrix did not write; "
                "choose another directory with --out, or move the file"
            )

    def contains_run(self) -> bool:
        reports = (self.path / name for name in ownership.SIGNATURES)
        return any(map(ownership.is_own_report, reports)) or bool(ownership.find_own_cells(self.path))

    def invalidate(self, reason: Reason, *, merged: bool = False) -> None:
        """Mark the last run's cells as not run. Their results are set aside for --resume, and the durations stay."""
        results = []
        files: dict[Path, str | bytes] = {}
        try:
            coverage_files.delete(self.path)
            for directory in ownership.find_own_cells(self.path):
                stored = load_result(directory / _RESULT_FILE)
                results.append(CellResult(directory.name, stored.axes if stored else {}, Status.NOT_RUN, reason))
                external = set(ownership.find_external_cell_files(directory))
                if stored and stored.status is not Status.NOT_RUN and not external:
                    _move_cell(directory, self._stash / directory.name)
                files |= {
                    path: text for path, text in self._render_cell_reports(results[-1]).items() if path not in external
                }
            run = RunResult(results, ExitCode.NOT_RUN, None, merged=merged)
            for name, content in _render_run_reports(run, self._junit).items():
                if name != durations.NAME and ownership.is_own_report(self.path / name):
                    files[self.path / name] = content
            for path, content in files.items():
                self._write(path, content)
        except OSError as error:
            raise self._make_write_error(error) from None

    def begin(
        self, placeholders: Sequence[CellResult], metadata: RunMetadata | None = None, *, resume: bool = False
    ) -> None:
        """Replace the last run's reports with placeholders, so that no old pass remains if this run is killed."""
        self.check_ownership(result.id for result in placeholders)
        self.create(CELLS)
        try:
            coverage_files.delete(self.path)
            if not resume:
                shutil.rmtree(self._stash, ignore_errors=True)
            for directory in ownership.find_own_cells(self.path):
                if resume and (stored := load_result(directory / _RESULT_FILE)) and stored.status.passing:
                    _move_cell(directory, self._stash / directory.name)
                _delete_cell(directory)
            self.write_run(RunResult(placeholders, ExitCode.NOT_RUN, metadata))
            for result in placeholders:
                self.write_cell(result)  # first, because these files mark the directory as ours
                self.artifacts(result.id).mkdir(exist_ok=True)
                self.log(result.id).write_bytes(b"")
        except OSError as error:
            raise self._make_write_error(error) from None

    def load_withdrawn(self, cell_id: str) -> CellResult | None:
        """Return the cell's result that `invalidate` set aside, or its pass that `begin` kept for --resume."""
        return load_result(self._stash / cell_id / _RESULT_FILE)

    def reuse(self, cell_id: str, fingerprint: str) -> CellResult | None:
        """Return an earlier passing result with the same fingerprint, and restore its log and artifacts."""
        stored = self.load_withdrawn(cell_id)
        if not (stored and stored.status.passing and stored.fingerprint == fingerprint):
            return None
        _move_cell(self._stash / cell_id, self.cell(cell_id))
        return dataclasses.replace(stored, reused=True)

    def delete_earlier_results(self, cell_ids: Iterable[str]) -> None:
        """Delete the earlier results of these cells. Those of other cells are kept for the next --resume."""
        for cell_id in cell_ids:
            _delete_cell(self._stash / cell_id)
        with contextlib.suppress(OSError):
            self._stash.rmdir()

    def delete_cell(self, cell_id: str) -> None:
        _delete_cell(self.cell(cell_id))

    def remove(self) -> None:
        """Remove the reports, and also the directory if nothing else is in it."""
        self.check_ownership(())
        coverage_files.delete(self.path)
        for directory in ownership.find_own_cells(self.path):
            _delete_cell(directory)
        for name in ownership.SIGNATURES.keys() - ownership.find_taken_names(self.path):
            (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            (self.path / CELLS).rmdir()
        if ownership.find_own_paths(self.path) == [self.path] and not self.path.is_symlink():
            shutil.rmtree(self.path)

    def write_cell(self, result: CellResult) -> None:
        for path, content in self._render_cell_reports(result).items():
            self._write(path, content)

    def write_run(self, run: RunResult) -> None:
        for path, content in self._render_top_files(run).items():
            self._write(path, content)

    def write_progress(self, run: RunResult, changed: Iterable[CellResult]) -> None:
        """Write the results so far, in case the run is killed. Errors are ignored until the final write."""
        with contextlib.suppress(OSError):
            for result in changed:
                _write_files(self._render_cell_reports(result))
            _write_files(self._render_top_files(run))

    def describe_taken_names(self) -> list[str]:
        """Return a warning for each optional report that will not be written."""
        return [
            f"{self.path / name} is left as it is, because dlc-matrix did not write it; move it to get that report"
            for name in ownership.find_taken_names(self.path)
        ]

    def _render_top_files(self, run: RunResult) -> dict[Path, str | bytes]:
        taken = ownership.find_taken_names(self.path)
        reports = _render_run_reports(run, self._junit)
        return {self.path / name: content for name, content in reports.items() if name not in taken}

    def _render_cell_reports(self, result: CellResult) -> dict[Path, str | bytes]:
        directory = self.cell(result.id)
        artifacts = load_artifact_names(directory / _RESULT_FILE)
        if artifacts is None and result.status is not Status.NOT_RUN:  # an unfinished cell may add more
            artifacts = ownership.list_artifacts(directory)
        return {
            directory / JUNIT: self._junit.render_cell(result),
            directory / _RESULT_FILE: render_result(result, artifacts),
        }

    def _write(self, path: Path, content: str | bytes) -> None:
        try:
            write_atomically(path, content)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            # Release only the space that is needed, because a log that is still growing would use up the rest.
            with contextlib.suppress(OSError):
                os.truncate(self._reserve, max(0, self._reserve.stat().st_size - len(content) - 2**16))
            write_atomically(path, content)

    def _make_write_error(self, error: OSError) -> UsageError:
        return UsageError(f"cannot write reports to {self.path}: {error.strerror}; choose another directory with --out")


def _render_run_reports(run: RunResult, junit: JunitRenderer) -> dict[str, str | bytes]:
    return {
        results_json.FILE_NAME: results_json.render_results(run),
        JUNIT: junit.render_run(run.results, list_omissions(run)),
        "summary.md": render_summary(run),
        "badge.json": render_badge(run),
        "compatibility.md": render_compatibility(run),
        "index.html": render_page(run),
        durations.NAME: durations.render_durations(measure_durations(run.results)),
    }


def _write_files(files: dict[Path, str | bytes]) -> None:
    for path, content in files.items():
        write_atomically(path, content)


def _move_cell(source: Path, destination: Path) -> None:
    _delete_cell(destination)
    destination.mkdir(parents=True, exist_ok=True)
    for name in (LOG, ARTIFACTS, _RESULT_FILE):
        with contextlib.suppress(FileNotFoundError):
            (source / name).rename(destination / name)


def _delete_cell(cell: Path) -> None:
    """Delete only what a run writes."""
    shutil.rmtree(cell / ARTIFACTS, ignore_errors=True)
    for name in (LOG, JUNIT, _RESULT_FILE):
        (cell / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        cell.rmdir()
