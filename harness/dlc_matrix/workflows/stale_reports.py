"""Keeps an earlier run's reports from being mistaken for those of a command that was refused or killed early."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from dlc_matrix.errors import CellError, UsageError
from dlc_matrix.host.network import mask_logins
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.reports import results_json
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.results.model import Reason
from dlc_matrix.workflows.explain import Baseline, load_baseline, load_last_run_baseline

_STARTING = Reason(ReasonCode.UNFINISHED, "the run has not reached this cell")


@contextlib.contextmanager
def replacing_last_run(reports: ReportDirectory, baseline: Path | None) -> Iterator[Baseline | None]:
    """Withdraw the last run before anything can fail or take long. Yield the results to compare with."""
    try:
        earlier = load_baseline(baseline) if baseline else load_last_run_baseline(reports)
        _withdraw(reports, _STARTING)
        yield earlier
    except (UsageError, CellError) as error:
        record_refusal(reports, error)
        raise


@contextlib.contextmanager
def replacing_last_merge(reports: ReportDirectory, inputs: list[Path]) -> Iterator[None]:
    """Withdraw an earlier merge if `report` is refused. A run's own reports are kept, as they exist nowhere else."""
    try:
        yield
    except UsageError as error:
        is_input = reports.path.resolve() in map(Path.resolve, inputs)
        if not is_input and (results_json.load_document(reports.path / results_json.FILE_NAME) or {}).get("merged"):
            record_refusal(reports, error, merged=True)
        raise


def record_refusal(reports: ReportDirectory, error: Exception, *, merged: bool = False) -> None:
    # The directory may be read-only or in use by another run. The user should still see the original error.
    with contextlib.suppress(UsageError, OSError):
        _withdraw(reports, Reason(ReasonCode.REFUSED, mask_logins(f"the command was refused: {error}")), merged=merged)


def _withdraw(reports: ReportDirectory, reason: Reason, *, merged: bool = False) -> None:
    if reports.contains_run():
        with reports.locked(reserve=False):
            reports.invalidate(reason, merged=merged)
