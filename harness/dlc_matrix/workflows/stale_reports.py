"""Keeps an earlier run's reports from passing for those of a command that was refused or killed early."""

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
def replacing_last_run(folder: ReportDirectory, baseline: Path | None) -> Iterator[Baseline | None]:
    """Withdraw the last run before anything can fail or take long. Yield the results to compare with."""
    try:
        earlier = load_baseline(baseline) if baseline else load_last_run_baseline(folder)
        _withdraw(folder, _STARTING)
        yield earlier
    except (UsageError, CellError) as error:
        record_refusal(folder, error)
        raise


@contextlib.contextmanager
def replacing_last_merge(folder: ReportDirectory, inputs: list[Path]) -> Iterator[None]:
    """For `report`, which withdraws only an earlier merge: a run's own reports exist nowhere else."""
    try:
        yield
    except UsageError as error:
        is_input = folder.path.resolve() in map(Path.resolve, inputs)
        if not is_input and (results_json.load_document(folder.path / results_json.FILE_NAME) or {}).get("merged"):
            record_refusal(folder, error, merged=True)
        raise


def record_refusal(folder: ReportDirectory, error: Exception, *, merged: bool = False) -> None:
    # The folder may be another live run's, or read-only. The refusal is still the error to show.
    with contextlib.suppress(UsageError, OSError):
        _withdraw(folder, Reason(ReasonCode.REFUSED, mask_logins(f"the command was refused: {error}")), merged=merged)


def _withdraw(folder: ReportDirectory, reason: Reason, *, merged: bool = False) -> None:
    if folder.contains_run():
        with folder.held(reserve=False):
            folder.withdraw(reason, merged=merged)
