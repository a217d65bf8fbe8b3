"""The result of a cell, and the metadata of a run.

The field names of these classes are keys of result.json and results.json, so they must not change.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import msgspec

from dlc_matrix.errors import ExitCode
from dlc_matrix.matrix.cell import Deviation
from dlc_matrix.matrix.gates import Gate
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.recordings import ModelRecording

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
class NameChange:
    """What a package's published releases show about a name that the cell's release of it lacks."""

    missing: MissingName
    package: str
    symbol: str  # The full path, such as "transformers.Trainer(tokenizer=)".
    version: str  # The cell's release.
    # The nearest older release that has the name, and the one after that.
    last_present: str | None = None
    removed_in: str | None = None
    added_in: str | None = None  # The nearest newer release that has it.


@dataclass(frozen=True)
class Diagnosis:
    kind: str
    blame: str  # one of BLAMES
    cause: str
    fix: str
    evidence: tuple[str, ...] = ()  # the log lines that support it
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
# The prefix of the ids of the cases that the harness adds.
HARNESS_NAME = "dlc-matrix"
ONLY_FAILED_CASE = f"{HARNESS_NAME}::left-out[tests]"
# The reasons for which a selected cell is left out of a run.
COVER, LAST_FAILED = "cover", "last-failed"
# The kinds of deviation that concern how a run was divided, and not the cell's environment: a gate's baseline has
# not run, or a shard has only some of the cell's parts.
GATE_DEVIATION, PARTS_DEVIATION = "gate", "parts"
# pytest passes on only the text of a skip reason, so the skips of our marks are recognised by that.
_NEEDS_GPUS = re.compile(r"needs (\d+|a) GPU")
_NEEDS_PACKAGE = re.compile(r"needs [\w.-]+(\s*[\[(<>=!~;@].*)?, has (none|\d\S*)")
_SHARED_MARK = re.compile(r"needs .+ \(dlc-matrix took over the project's own (\w+) mark\)")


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
    """Ordered by precedence: a test with several reports gets the outcome that is listed last."""

    SKIPPED = "skipped"
    PASSED = "passed"
    ERROR = "error"
    FAILED = "failed"

    @property
    def failing(self) -> bool:
        return self in _FAILING


_FAILING = frozenset({Outcome.ERROR, Outcome.FAILED})
OUTCOME_RANKS = {outcome: rank for rank, outcome in enumerate(Outcome)}


class CaseKind(StrEnum):
    """Marks a case whose outcome was set by the harness for a reason that other code needs to know."""

    NOT_REACHED = "not-reached"
    UNFINISHED = "unfinished"
    MISSING_METRIC = "missing-metric"


def infer_case_kind(outcome: Outcome, message: str) -> CaseKind | None:
    """Return the kind of a case that was read from a file without one. The prefixes are those of release 0.1.0."""
    if outcome is Outcome.SKIPPED and message.startswith("not reached"):
        return CaseKind.NOT_REACHED
    if message.startswith("did not finish"):
        return CaseKind.UNFINISHED
    if message.startswith("missing"):
        return CaseKind.MISSING_METRIC
    return None


class Case(msgspec.Struct, frozen=True, gc=False):
    """The result of one test or gate. A run can have a million, which would take seconds to create as dataclasses."""

    id: str  # interned when it is read, which saves memory and makes comparing many cells much quicker
    outcome: Outcome
    seconds: float = 0.0
    message: str = ""
    text: str = ""
    output: str = ""
    metrics: tuple[tuple[str, float], ...] = ()
    flaky: str = ""  # the first failure's message, if the test passed on a retry
    kind: CaseKind | None = None
    recordings: tuple[ModelRecording, ...] = ()

    @property
    def not_reached(self) -> bool:
        """Whether the cell stopped before this test started."""
        return self.kind is CaseKind.NOT_REACHED

    @property
    def unfinished(self) -> bool:
        """Whether the test started, but its process or cell ended first."""
        return self.kind is CaseKind.UNFINISHED

    @property
    def lacks_metric(self) -> bool:
        """Whether this gate failed because its metric was not recorded."""
        return self.kind is CaseKind.MISSING_METRIC


@dataclass(frozen=True)
class Reason:
    code: ReasonCode
    message: str  # the first line is a complete summary


@dataclass(frozen=True)
class ExitStatus:
    """How the cell's process ended, as seen by the runtime."""

    exit_code: int
    out_of_memory: bool = False
    # The runtime stopped it, because it failed to enforce its own timeout.
    overdue: bool = False


@dataclass(frozen=True)
class PartResult:
    """One part of a split cell."""

    index: int  # from 1
    finished: bool = False
    seconds: float = 0.0
    tests: int = 0  # how many it was given
    collected: int = 0  # how many it found for all the parts together
    # Hashes of those tests, and of how it divided them. They are None if it did not get that far.
    collection: str | None = None
    division: str | None = None


@dataclass(frozen=True)
class FixtureSetup:
    """The time that a test spent on a fixture that it shares with the other tests of `scope`."""

    test: str
    scope: str
    fixture: str
    seconds: float


@dataclass(frozen=True)
class Split:
    count: int
    parts: tuple[PartResult, ...]  # on a shard, only its own
    setups: tuple[FixtureSetup, ...] = ()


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
    # A hash of everything that the result depends on. --resume reuses an earlier result with the same fingerprint.
    fingerprint: str | None = None
    reused: bool = False
    table: str | None = None
    workdir: str = "."
    pins: Mapping[str, str] = field(default_factory=dict)  # as locked
    log_metrics: tuple[tuple[str, float], ...] = ()
    # The gates are stored so that they can be evaluated again when a baseline from another shard is available.
    gates: tuple[Gate, ...] = ()
    gate_cases: tuple[Case, ...] = ()
    allow_failure: bool = False
    diagnosis: Diagnosis | None = None
    # Anything besides the matrix that affected the versions, such as a bound, a known limit or --with.
    notes: tuple[str, ...] = ()
    # For each test with a masked id, the `test` patterns of the gates that match its real id.
    masked_matches: Mapping[str, Sequence[str]] = field(default_factory=dict)
    # When the run that executed the cell started. The history recognises a result by this and the id.
    run_started: str | None = None
    # Whether --last-failed selected its tests, so that its status says nothing about the others.
    only_failed: bool = False
    # Stored so that `report` and `bisect` can use them without asking an index again.
    name_changes: tuple[NameChange, ...] = ()
    split: Split | None = None
    coverage: bool = False  # whether the cell was to be measured; the data is among its artifacts

    @property
    def lacks_parts(self) -> bool:
        """Whether this covers only some parts of a split cell, as the result of one shard does."""
        return self.split is not None and len(self.split.parts) < self.split.count

    @property
    def over_budget(self) -> bool:
        return self.reason.code == ReasonCode.OVER_BUDGET

    @property
    def checks(self) -> tuple[Case, ...]:
        """The tests and the gates."""
        return self.cases + self.gate_cases

    @cached_property
    def case_ids(self) -> tuple[str, ...]:
        return tuple([case.id for case in self.cases])

    @cached_property
    def notable_cases(self) -> tuple[Case, ...]:
        """The tests that did not simply pass. Searching only these is much quicker in a large suite."""
        passed = Outcome.PASSED
        return tuple(
            [case for case in self.cases if case.outcome is not passed or case.flaky or case.metrics or case.recordings]
        )

    @cached_property
    def failed_cases(self) -> tuple[Case, ...]:
        return tuple(case for case in self.notable_cases if case.outcome in _FAILING)

    @property
    def metrics(self) -> list[tuple[str | None, str, float]]:
        """Each value as (test, name, value). The test is None for a metric that was read from the log."""
        recorded = [(case.id, name, value) for case in self.notable_cases for name, value in case.metrics]
        return [*recorded, *((None, name, value) for name, value in self.log_metrics)]

    @property
    def final_metrics(self) -> dict[tuple[str | None, str], float]:
        return {(test, name): value for test, name, value in self.metrics}

    @property
    def explained_by_cases(self) -> bool:
        """Whether the cell failed only because tests or gates failed."""
        return self.reason.code in (ReasonCode.TESTS_FAILED, ReasonCode.GATES_FAILED) and bool(
            self.failed_cases or any(case.outcome.failing for case in self.gate_cases)
        )

    @property
    def flaky(self) -> list[str]:
        return [case.id for case in self.notable_cases if case.flaky and case.outcome is Outcome.PASSED]

    @property
    def skipped_for_gpus(self) -> int:
        return sum(count for reason, count in self._skip_reasons.items() if _NEEDS_GPUS.match(reason))

    @property
    def skipped_for_packages(self) -> int:
        return sum(count for reason, count in self._skip_reasons.items() if _NEEDS_PACKAGE.fullmatch(reason))

    @property
    def skipped_by_shared_marks(self) -> Counter[str]:
        """How many tests were skipped by each of our marks whose name the project also registers."""
        marks: Counter[str] = Counter()
        for reason, count in self._skip_reasons.items():
            if found := _SHARED_MARK.fullmatch(reason):
                marks[found[1]] += count
        return marks

    @cached_property
    def _skip_reasons(self) -> Counter[str]:
        return Counter(case.message for case in self.notable_cases if case.outcome is Outcome.SKIPPED)

    @property
    def counts(self) -> dict[str, int]:
        outcomes = Counter(case.outcome for case in self.failed_cases)
        skipped = self._skip_reasons.total()
        return {
            "passed": len(self.cases) - outcomes.total() - skipped,
            "failed": outcomes[Outcome.FAILED],
            "errors": outcomes[Outcome.ERROR],
            "skipped": skipped,
        }

    @property
    def key_versions(self) -> dict[str, str]:
        """The versions of the packages that the matrix names. An imported version overrides the installed one."""
        names = dict.fromkeys([*self.axes, *self.imported, "python", "cuda"])
        return {name: self.imported.get(name, self.versions[name]) for name in names if name in self.versions}


def collect_durations(results: Sequence[CellResult]) -> dict[str, float]:
    """Return the duration of each cell that ran its whole test suite."""
    whole = (result for result in results if result.cases and not (result.only_failed or result.lacks_parts))
    return {result.id: result.seconds for result in whole}


def exit_code(results: Sequence[CellResult], *, cancelled: bool = False) -> ExitCode:
    if cancelled:
        return ExitCode.CANCELLED
    # A run in which no test ran cannot succeed, even if the matrix allows every cell to fail.
    any_test_ran = any(case.outcome in (Outcome.PASSED, Outcome.FAILED) for result in results for case in result.cases)
    # The parts that one shard has may be empty. `report` then checks the whole cell.
    any_test_ran |= any(result.lacks_parts and result.status.passing for result in results)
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
    """The inputs of a run."""

    file: str = "matrix.toml"  # as given on the command line
    runtime: str | None = None  # the value of --runtime
    pytest_args: tuple[str, ...] = ()
    strict: bool = False
    shard: str | None = None
    planned: tuple[str, ...] = ()  # the cells of all the shards
    # Hashes of the inputs. Each lock entry is hashed separately, because a run may add entries to the lock.
    code: str | None = None
    matrix: str | None = None
    lock: Mapping[str, str] = field(default_factory=dict)
    replacements: tuple[str, ...] = ()  # the arguments of --with
    left_out: tuple[LeftOutCell, ...] = ()
    last_failed: bool = False  # whether --last-failed found failures to repeat

    def differs_from(self, other: "RunMetadata") -> str | None:
        """Name the input that prevents merging the two runs, or return None if they can be merged."""
        if set(self.replacements) != set(other.replacements):
            return "--with arguments"
        if any(other.lock.get(key, pins) != pins for key, pins in self.lock.items()):
            return "locks"
        hashes = {"matrix files": (self.matrix, other.matrix), "code": (self.code, other.code)}
        return next((name for name, (one, two) in hashes.items() if one and two and one != two), None)
