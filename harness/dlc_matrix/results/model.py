"""What a cell came to."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum

from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.gates import Gate
from dlc_matrix.reasons import ReasonCode

BLAMES = ("host", "image", "test", "versions")


class Confidence(StrEnum):
    CERTAIN = "certain"  # The log states the cause.
    LIKELY = "likely"  # The cause is inferred, or the log shows other failures too.


class NameKind(StrEnum):
    MODULE = "module"
    NAME = "name"  # A name in a module, or an attribute of a class or object.
    KEYWORD = "keyword"
    SYMBOL = "symbol"  # A symbol or symbol version of compiled code.
    LIBRARY = "library"
    HEADER = "header"
    REQUIREMENT = "requirement"


@dataclass(frozen=True)
class MissingName:
    """Something that the failing code asked for and did not find."""

    kind: NameKind
    name: str  # As the error gives it, such as "AdamW" or "tokenizer".
    # The package that should have had it, by its name on PyPI. It is None if the log does not show one.
    package: str | None = None
    # For a module, name or keyword: "transformers.AdamW" or "transformers.Trainer(tokenizer=)". If the log does not
    # show where a class or function was imported from, the path starts with that class or function.
    path: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    blame: str  # one of BLAMES
    cause: str
    fix: str
    evidence: tuple[str, ...] = ()  # the lines that show it
    confidence: Confidence = Confidence.LIKELY
    exception: str | None = None  # The type of the root exception.
    raised_in: str | None = None  # The installed package that raised it.
    called_from: str | None = None  # The installed package that called that one.
    location: str | None = None  # The innermost frame in the user's own code, such as "train.py:12".
    missing: MissingName | None = None
    packages: tuple[str, ...] = ()  # The packages that are involved, the most relevant first.


NOT_REACHED = "not reached"
DID_NOT_FINISH = "did not finish"
MISSING_METRIC = "missing"
# Starts the ids of the cases that the harness adds.
HARNESS_NAME = "dlc-matrix"
ONLY_FAILED_CASE = f"{HARNESS_NAME}::left-out[tests]"
# The reasons for which a selected cell is left out of a run.
COVER, LAST_FAILED = "cover", "last-failed"
_NEEDS_GPUS = re.compile(r"needs (\d+|a) GPU")
_BY_REQUIRES = re.compile(r"needs [\w.-]+(\s*[\[(<>=!~;@].*)?, has (none|\d\S*)")
_BY_A_SHARED_MARK = re.compile(r"needs .+ \(dlc-matrix took over the project's own (\w+) mark\)")


class Status(StrEnum):
    PASSED = "passed"
    PARTIAL = "partial"
    FAILED = "failed"
    CRASHED = "crashed"
    TIMED_OUT = "timed-out"
    BUILD_FAILED = "build-failed"
    NOT_RUN = "not-run"

    @property
    def passing(self) -> bool:
        return self in (Status.PASSED, Status.PARTIAL)

    @property
    def failing(self) -> bool:
        return not self.passing and self is not Status.NOT_RUN


class Outcome(StrEnum):
    """From best to worst: a test with several reports gets the worst."""

    SKIPPED = "skipped"
    PASSED = "passed"
    ERROR = "error"
    FAILED = "failed"

    @property
    def failing(self) -> bool:
        return self in (Outcome.ERROR, Outcome.FAILED)


@dataclass(frozen=True)
class Case:
    id: str
    outcome: Outcome
    seconds: float = 0.0
    message: str = ""
    text: str = ""
    output: str = ""
    metrics: tuple[tuple[str, float], ...] = ()
    flaky: str = ""  # how it failed, before it passed on a retry

    # Stored results have only the message, so these properties are the one place where it is parsed.

    @property
    def not_reached(self) -> bool:
        """Whether the cell stopped before this test started."""
        return self.outcome is Outcome.SKIPPED and self.message.startswith(NOT_REACHED)

    @property
    def unfinished(self) -> bool:
        """Whether the test started, but its process or cell ended first."""
        return self.message.startswith(DID_NOT_FINISH)

    @property
    def lacks_metric(self) -> bool:
        """Whether this gate failed because its metric was not recorded."""
        return self.message.startswith(MISSING_METRIC)


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    message: str  # its first line stands alone


@dataclass(frozen=True)
class ExitStatus:
    """How the runtime saw the cell end."""

    exit_code: int
    out_of_memory: bool = False
    # The runtime stopped it, because it outlived its own time limit.
    overdue: bool = False


@dataclass(frozen=True)
class CellResult:
    id: str
    axes: Mapping[str, str]
    status: Status
    reason: Reason
    deviations: tuple[Deviation, ...] = ()
    cases: tuple[Case, ...] = ()
    versions: Mapping[str, str] = field(default_factory=dict)  # as installed
    imported: Mapping[str, str] = field(default_factory=dict)
    # The matrix allows this cell not to pass: by `allow-failure`, or by `without-gpu = "skip"`.
    allowed: bool = False
    seconds: float = 0.0
    runtime: str | None = None
    ignored_bounds: tuple[str, ...] = ()
    image: str | None = None
    digest: str | None = None  # of the existing image that an `image` cell started from
    gpus: tuple[str, ...] = ()
    # A hash of all that the verdict depends on, and whether --resume took the verdict from an earlier run for it.
    fingerprint: str | None = None
    reused: bool = False
    table: str | None = None
    workdir: str = "."
    pins: Mapping[str, str] = field(default_factory=dict)  # as locked
    log_metrics: tuple[tuple[str, float], ...] = ()
    # With what it takes to judge them again, once a baseline from another shard is at hand.
    gates: tuple[Gate, ...] = ()
    gate_cases: tuple[Case, ...] = ()
    allow_failure: bool = False
    diagnosis: Diagnosis | None = None
    # What decided its versions besides the matrix, such as a bound, a known limit or --with.
    notes: tuple[str, ...] = ()
    # For each test with a masked id, the `test` patterns of the gates that match its real id.
    masked_matches: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # When the run that executed the cell started. The history recognises a result by this and the id.
    run_started: str | None = None
    # Whether --last-failed selected its tests, so that its status says nothing about the others.
    only_failed: bool = False

    @property
    def over_budget(self) -> bool:
        return self.reason.code == ReasonCode.OVER_BUDGET

    @property
    def checks(self) -> tuple[Case, ...]:
        """The tests and the gates."""
        return (*self.cases, *self.gate_cases)

    @property
    def metrics(self) -> list[tuple[str | None, str, float]]:
        """Each with its test, or with None if it was read from the log."""
        recorded = [(case.id, name, value) for case in self.cases for name, value in case.metrics]
        return [*recorded, *((None, name, value) for name, value in self.log_metrics)]

    @property
    def final_metrics(self) -> dict[tuple[str | None, str], float]:
        return {(test, name): value for test, name, value in self.metrics}

    @property
    def explained_by_cases(self) -> bool:
        """Whether its failed tests and gates are all that is wrong with it."""
        return self.reason.code in (ReasonCode.TESTS_FAILED, ReasonCode.GATES_FAILED) and any(
            c.outcome.failing for c in self.checks
        )

    @property
    def flaky(self) -> list[str]:
        return [case.id for case in self.cases if case.flaky and case.outcome is Outcome.PASSED]

    @property
    def skipped_for_gpus(self) -> int:
        return sum(c.outcome is Outcome.SKIPPED and bool(_NEEDS_GPUS.match(c.message)) for c in self.cases)

    @property
    def skipped_for_packages(self) -> int:
        messages = (case.message for case in self.cases if case.outcome is Outcome.SKIPPED)
        return sum(bool(_BY_REQUIRES.fullmatch(message)) for message in messages)

    @property
    def skipped_by_shared_marks(self) -> Counter[str]:
        """How many tests were skipped by each of our marks whose name the project also registers."""
        found = (_BY_A_SHARED_MARK.fullmatch(case.message) for case in self.cases if case.outcome is Outcome.SKIPPED)
        return Counter(match[1] for match in found if match)

    @property
    def counts(self) -> dict[str, int]:
        tally = Counter(case.outcome for case in self.cases)
        return {
            "passed": tally[Outcome.PASSED],
            "failed": tally[Outcome.FAILED],
            "errors": tally[Outcome.ERROR],
            "skipped": tally[Outcome.SKIPPED],
        }

    @property
    def key_versions(self) -> dict[str, str]:
        """The versions that the matrix is about: as imported, where a test imported them."""
        names = dict.fromkeys([*self.axes, *self.imported, "python", "cuda"])
        return {name: self.imported.get(name, self.versions[name]) for name in names if name in self.versions}


def collect_durations(results: Sequence[CellResult]) -> dict[str, float]:
    """Of the cells that came as far as their tests."""
    return {result.id: result.seconds for result in results if result.cases and not result.only_failed}


def exit_code(results: Sequence[CellResult], *, cancelled: bool = False) -> ExitCode:
    if cancelled:
        return ExitCode.CANCELLED
    # With no test run there is nothing to show for the run, whatever the matrix allows.
    any_test_ran = any(case.outcome in (Outcome.PASSED, Outcome.FAILED) for r in results for case in r.cases)
    counted = [result.status for result in results if not (result.allowed and any_test_ran)]
    if any(status.failing for status in counted):
        return ExitCode.FAILED
    return ExitCode.NOT_RUN if Status.NOT_RUN in counted or not any_test_ran else ExitCode.OK


@dataclass(frozen=True)
class LeftOutCell:
    """A selected cell that a run left out on purpose. It has no result."""

    id: str
    axes: Mapping[str, str] = field(default_factory=dict)
    table: str | None = None
    reason: str = COVER


@dataclass(frozen=True)
class RunMetadata:
    file: str = "matrix.toml"  # as typed
    runtime: str | None = None  # if one was asked for
    pytest_args: tuple[str, ...] = ()
    strict: bool = False
    shard: str | None = None
    planned: tuple[str, ...] = ()  # the cells of all the shards
    # Hashes. The lock's are of each answer by its question, since a run may add to a lock and leave the rest.
    code: str | None = None
    matrix: str | None = None
    lock: Mapping[str, str] = field(default_factory=dict)
    replacements: tuple[str, ...] = ()  # the arguments of --with
    left_out: tuple[LeftOutCell, ...] = ()
    last_failed: bool = False  # whether --last-failed found failures to repeat

    def differs_from(self, other: "RunMetadata") -> str | None:
        """In what, if the results of the two must not be shown as one."""
        if set(self.replacements) != set(other.replacements):
            return "--with arguments"
        if any(other.lock.get(question, answer) != answer for question, answer in self.lock.items()):
            return "locks"
        hashes = {"matrix files": (self.matrix, other.matrix), "code": (self.code, other.code)}
        return next((name for name, (one, two) in hashes.items() if one and two and one != two), None)
