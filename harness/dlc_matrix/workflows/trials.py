"""The steps of a bisection: one cell, run on other pins."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from dlc_matrix.analysis.gates import MISSING
from dlc_matrix.errors import HostProblem, UsageError
from dlc_matrix.locking.model import LockedCell
from dlc_matrix.reports.folder import ReportFolder
from dlc_matrix.results.model import Case, CellResult, Outcome, Status
from dlc_matrix.workflows.progress import Progress
from dlc_matrix.workflows.project import Project
from dlc_matrix.workflows.run import RunOptions, run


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
    folder: Path

    @property
    def passed(self) -> bool:
        return self.result.status.green or (self.result.told_by_cases and not self.failures)

    @property
    def built(self) -> bool:
        return self.result.status is not Status.BUILD_FAILED

    def is_free_of(self, bad: "Trial") -> bool | None:
        """Whether it lacks the failure that `bad` has. None if it failed before it could show."""
        if self.passed or not self.built:
            return self.passed or None
        if not bad.result.told_by_cases:
            return False if self.result.status is bad.result.status else None
        outcomes = {case.id: case.outcome for case in self.result.checks}
        same = [outcomes.get(case.id, Outcome.SKIPPED) for case in bad.failures]
        return False if any(one.bad for one in same) else all(one is Outcome.PASSED for one in same) or None


class Trials:
    """No set of pins is run twice."""

    def __init__(self, project: Project, options: TrialOptions, progress: Progress) -> None:
        self._project = project
        self._options = options
        self._progress = progress
        self._done: dict[object, Trial] = {}
        self._code: str | None = None
        self.folder = options.out / "bisect"

    @property
    def done(self) -> list[Trial]:
        return list(self._done.values())

    def run(self, label: str, locked: LockedCell) -> Trial:
        key = frozenset(locked.identities.items())
        if key not in self._done:
            self._done[key] = trial = self._run(label, locked)
            outcome = "passes" if trial.passed else f"fails ({trial.result.reason.message.splitlines()[0]})"
            self._progress.note(f"step {len(self._done)}: {label} {outcome}")
        return self._done[key]

    def _run(self, label: str, locked: LockedCell) -> Trial:
        if not self._done:
            for step in map(ReportFolder, self.folder.glob("step-*")):
                if step.holds_a_run():
                    step.remove()
            ReportFolder(self._options.out).create()
            ReportFolder(self.folder).create()
        folder, options = self.folder / f"step-{len(self._done) + 1:02}", self._options
        plan = self._project.plan_of([locked.cell], {locked.cell.id: locked})
        plan = dataclasses.replace(plan, replacements=options.replacements)
        asked = RunOptions(ReportFolder(folder), 1, options.pytest_args, options.runtime, trial=True)
        with self._progress.task(f"trying {label}"):
            explanation = run(self._project, plan, asked, _Quiet(self._progress))
        self._project.cancellation.check()
        [result] = explanation.results
        if result.status is Status.NOT_RUN:
            raise HostProblem(result.reason.code, result.reason.message)
        code = explanation.origin.code if explanation.origin else None
        if self._code not in (None, code):
            raise UsageError("the code changed during the bisection, so its steps cannot be compared; start it again")
        self._code = code
        # Arguments that choose some tests leave out the others' metrics.
        gates = [case for case in result.gate_cases if not (options.pytest_args and case.message.startswith(MISSING))]
        return Trial(label, result, tuple(case for case in (*result.cases, *gates) if case.outcome.bad), folder)


@dataclasses.dataclass
class _Quiet:
    """Leaves a line for each step, and the warnings."""

    progress: Progress

    @contextlib.contextmanager
    def task(self, title: str, *, done: str | None = None) -> Iterator[Callable[[str], None]]:
        yield lambda detail: None

    def note(self, text: str) -> None:
        pass

    def warn(self, text: str) -> None:
        self.progress.warn(text)

    def finished(self, result: CellResult) -> None:
        pass
