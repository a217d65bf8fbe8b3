"""Runs the steps of `bisect` and `support`. Each step runs the same cell with different pins."""

import dataclasses
import re
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.errors import HostError, UsageError
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.matrix.axes import is_package
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.reports.directory import ReportDirectory
from dlc_matrix.reports.loader import load_last_run
from dlc_matrix.results.model import Case, CellResult, NameChange, Outcome, Status
from dlc_matrix.workflows.explain import Explainer, make_rules_loader
from dlc_matrix.workflows.name_changes import FailedCell, find_name_changes
from dlc_matrix.workflows.progress import Progress, QuietProgress
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.run import RunOptions, run_plan


@dataclass(frozen=True)
class TrialOptions:
    out: Path
    pytest_args: tuple[str, ...]
    runtime: str | None
    replacements: tuple[str, ...] = ()


@dataclass(frozen=True)
class Trial:
    label: str
    result: CellResult
    failures: tuple[Case, ...]
    directory: Path
    locked: LockedCell

    @property
    def passed(self) -> bool:
        return self.result.status.passing or (self.result.explained_by_cases and not self.failures)

    @property
    def built(self) -> bool:
        return self.result.status is not Status.BUILD_FAILED

    def has_passed(self, test: str) -> bool:
        """Whether the test ran and passed. A file that another trial could not collect passes if a test in it did."""
        outcomes = {case.id: case.outcome for case in self.result.checks}
        if test in outcomes:
            return outcomes[test] is Outcome.PASSED
        if command := re.match(r"command::(\d+)\[", test):  # a command's JUnit cases replace the command itself
            inside: tuple[str, ...] = (f"command{command[1]}.", f"command{command[1]}::")
        else:
            inside = ("",) if test in ("", ".") else (f"{test}::", f"{test}/")
        return any(name.startswith(inside) and outcome is Outcome.PASSED for name, outcome in outcomes.items())

    def is_free_of(self, bad: "Trial") -> bool | None:
        """Tell whether the failure of `bad` is gone. Return None if its tests were skipped, missing or not reached."""
        if not self.built:
            return None
        answered = all(self.has_passed(case.id) for case in bad.failures)
        if bad.result.explained_by_cases:
            failed = {case.id for case in self.failures}
            return False if any(case.id in failed for case in bad.failures) else answered or None
        if self.passed:
            return answered or None
        same = (self.result.status, self.result.reason.code) == (bad.result.status, bad.result.reason.code)
        return False if same else None


def load_last_results(out: Path) -> list[CellResult]:
    run = load_last_run(ReportDirectory(out))
    return [result for result, _ in run.cells] if run else []


def require_index_package(name: str) -> None:
    if not is_package(name):
        raise UsageError(f"{name} is not a package on an index; list its versions in the matrix instead")


def require_own_packages(cell: Cell) -> None:
    if cell.image:
        raise UsageError(f"{cell.id} keeps its image's packages, so it has none to vary; use that image as its base")


class Trials:
    """Runs each set of pins once, unless `repeat` is called."""

    def __init__(self, project: Project, options: TrialOptions, progress: Progress, command: str = "bisect") -> None:
        self._project = project
        self._options = options
        self._progress = progress
        self._done: dict[object, Trial] = {}
        self._name_changes: dict[Path, tuple[NameChange, ...]] = {}
        self._code: str | None = None
        self._directory = options.out / command

    @property
    def done(self) -> list[Trial]:
        return list(self._done.values())

    def locked(self) -> AbstractContextManager[None]:
        """Keep a second search from replacing the steps of this one."""
        ReportDirectory(self._options.out).create()
        return ReportDirectory(self._directory).locked(reserve=False)

    def run(self, label: str, locked: LockedCell, replacements: tuple[str, ...] = ()) -> Trial:
        """`replacements` are the arguments of --with that repeat this step, if it has its own."""
        return self._run_once(frozenset(locked.identities.items()), label, locked, replacements)

    def repeat(self, trial: Trial, replacements: tuple[str, ...] = ()) -> Trial:
        return self._run_once(("again", trial.directory), f"{trial.label} (repeated)", trial.locked, replacements)

    def find_name_changes(self, trial: Trial) -> tuple[NameChange, ...]:
        """Return when the names that the trial failed on were removed or added."""
        if trial.directory not in self._name_changes:
            explainer = Explainer(ReportDirectory(trial.directory), make_rules_loader(self._project.file), None)
            result = dataclasses.replace(trial.result, cases=trial.failures)
            failure = FailedCell(trial.locked.cell, result, explainer.list_diagnoses(result))
            found = find_name_changes(self._project, [failure], self._progress)
            self._name_changes[trial.directory] = found.get(result.id, ())
        return self._name_changes[trial.directory]

    def _run_once(self, key: object, label: str, locked: LockedCell, replacements: tuple[str, ...]) -> Trial:
        if key not in self._done:
            self._done[key] = trial = self._run(label, locked, replacements)
            outcome = "passes" if trial.passed else f"fails ({trial.result.reason.message.splitlines()[0]})"
            self._progress.note(f"step {len(self._done)}: {label} {outcome}")
        return self._done[key]

    def _run(self, label: str, locked: LockedCell, replacements: tuple[str, ...]) -> Trial:
        if not self._done:
            for step in map(ReportDirectory, self._directory.glob("step-*")):
                if step.contains_run():
                    step.remove()
            ReportDirectory(self._options.out).create()
            ReportDirectory(self._directory).create()
        directory, options = self._directory / f"step-{len(self._done) + 1:02}", self._options
        plan = self._project.plan_of([locked.cell], {locked.cell.id: locked})
        plan = dataclasses.replace(plan, replacements=replacements or options.replacements)
        run_options = RunOptions(ReportDirectory(directory), 1, options.pytest_args, options.runtime, trial=True)
        with self._progress.task(f"trying {label}"):
            run = run_plan(self._project, plan, run_options, QuietProgress(self._progress.warn))
        self._project.cancellation.check()
        [result] = run.results
        if result.status is Status.NOT_RUN:
            raise HostError(result.reason.code, result.reason.message)
        code = run.metadata.code if run.metadata else None
        if self._code not in (None, code):
            raise UsageError("the code changed during the search, so its steps cannot be compared; start it again")
        self._code = code
        # If the pytest arguments select only some tests, the metrics of the other tests are expected to be missing.
        gates = [case for case in result.gate_cases if not (options.pytest_args and case.lacks_metric)]
        return Trial(
            label, result, tuple(case for case in (*result.cases, *gates) if case.outcome.failing), directory, locked
        )
