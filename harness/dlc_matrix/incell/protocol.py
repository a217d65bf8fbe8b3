"""What the host and a cell exchange: the job file goes in, and events come out.

Both sides import this module, and the host copies it into each cell, so the two always have the same version. The
classes are named tuples because Python 3.6 has no dataclasses.

To add an event, declare its class and list it in `Event`. Then handle it in `results/events.py`, and in `tally.py`
if it affects which tests run next.
"""

import json
import os
from typing import Any, Callable, Dict, Mapping, NamedTuple, Optional, Sequence, Tuple, Union, cast

JOB_VARIABLE = "DLC_MATRIX_JOB"
JOB_FILE = "job.json"
EVENTS_FILE = "events.jsonl"
# The variables and the .netrc for `install`. The file may contain passwords, so the entry script deletes it.
INSTALLER_FILE = "installer.json"
_LAUNCH_FILE = "launch.json"
# The tests wait for this scratch file, which appears when the GPU check has passed.
GPUS_WORK_FILE = "gpus-work"
# The prefix of a test's properties that are metrics.
METRIC = "metric:"
# The two passes of `workers = "per-gpu"`: first the tests that need at most one GPU, then those that need more.
ONE_GPU, MANY_GPUS = "one-gpu", "many-gpus"


class JobSpec(NamedTuple):
    """The job file, which tells a cell what to do. Paths are as the cell sees them."""

    workspace: str  # the cell's copy of the code
    results: str  # the events and the artifacts
    scratch: str  # files through which the cell's processes communicate
    timeout: float
    # "all", "install" (stop after installing), "test" (already installed) or "shell".
    stage: str = "all"

    install: Sequence[str] = ()
    commands: Sequence[str] = ()

    # These are copied from the matrix's settings of the same names. To pass on another setting, add its name here.
    before: Sequence[str] = ()
    workdir: str = "."
    tests: Sequence[str] = ()
    workers: str = "0"
    test_timeout: float = 0
    retries: int = 0
    coverage: bool = False

    pytest_args: Sequence[str] = ()  # all of pytest's arguments, including `tests` and `command_line_args`
    command_line_args: Sequence[str] = ()  # the arguments after `--`
    last_failed: Sequence[str] = ()  # if not empty, run only these tests
    # For `split`: this is part `part` of `parts`. All parts have the same seed and the same past durations.
    part: int = 1
    parts: int = 1
    seed: int = 0
    test_seconds: Mapping[str, float] = {}
    setup_seconds: Mapping[str, float] = {}
    disabled_marks: str = ""
    reads_metrics: bool = False  # whether to send what the tests print
    disposable_python: bool = False  # whether the cell may write to its site-packages
    manages_extensions: bool = False  # whether the harness chose TORCH_EXTENSIONS_DIR

    framework: Optional[str] = None
    packages: Sequence[str] = ()  # the packages whose imported versions are reported
    expected_versions: Mapping[str, Optional[str]] = {}  # None means that the package must be absent
    gpus: Sequence[str] = ()  # UUIDs
    gpu_indexes: Sequence[str] = ()  # of the same GPUs, as nvidia-smi numbers them
    exclusive_gpus: bool = False  # whether one of them admits only one process at a time

    # In a manual run, the user starts the container and no harness is attached. The fields below apply only then.
    manual: bool = False
    source: str = ""  # the mounted directory from which the cell copies the code
    ignored_paths: Sequence[str] = ()
    copied_paths: Sequence[str] = ()  # copied even if they are ignored
    secret_variables: Sequence[str] = ()
    deviations: Sequence[str] = ()


class LaunchSpec(NamedTuple):
    """What the entry script tells the pytest process that it is about to start."""

    tests: Optional[Sequence[str]]  # None means all tests
    gpu_pass: Optional[str]
    earlier_failures: int  # these count towards --maxfail
    retry_pending: bool
    no_retries_left: Sequence[str]


def encode_job(job: JobSpec) -> bytes:
    return json.dumps(job._asdict(), indent=2).encode()


def load_job() -> JobSpec:
    return JobSpec(**_load_json(os.environ[JOB_VARIABLE]))


def plugin_job_path() -> str:
    """Return the job file next to this package. Plugins use it because a conftest.py may clear the environment."""
    return os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), JOB_FILE)


def load_plugin_job() -> JobSpec:
    return JobSpec(**_load_json(plugin_job_path())) if os.path.exists(plugin_job_path()) else load_job()


def save_launch(job: JobSpec, launch: LaunchSpec) -> None:
    with open(scratch_path(job, _LAUNCH_FILE), "w", encoding="utf-8") as file:
        json.dump(launch._asdict(), file)


def load_launch(job: JobSpec) -> LaunchSpec:
    return LaunchSpec(**_load_json(scratch_path(job, _LAUNCH_FILE)))


def _load_json(path: str) -> Any:
    with open(path, encoding="utf-8") as file:
        return json.load(file)


def events_path(job: JobSpec) -> str:
    return os.path.join(job.results, EVENTS_FILE)


def scratch_path(job: JobSpec, name: str) -> str:
    return os.path.join(job.scratch, name)


def relative_to_code(job: JobSpec, text: str) -> str:
    """Make the paths in `text` relative to the cell's copy of the code."""
    return text.replace(os.path.realpath(job.workspace) + os.sep, "")


# Events about the whole cell.


class Installed(NamedTuple):
    """The installed version of every package, and of Python and CUDA."""

    versions: Mapping[str, str]


class Imported(NamedTuple):
    """The versions of the job's `packages` that a pytest process has imported."""

    versions: Mapping[str, str]


class GpuCheckPassed(NamedTuple):
    """Each of the cell's GPUs can be used."""


class GpuCheckFailed(NamedTuple):
    """The cell cannot use its GPUs, and no test has run."""

    gpus: Sequence[str]  # the UUIDs of those that also fail when each is checked alone


class ProblemCode:
    """The values of `dlc_matrix.reasons.ReasonCode` that a cell can report. A cell cannot import that module."""

    BEFORE_FAILED = "before-failed"
    GPU_UNUSABLE = "gpu-unusable"
    INSTALL_FAILED = "install-failed"
    NO_TEST_PASSED = "no-test-passed"
    NO_WORKDIR = "no-workdir"
    TIMEOUT = "timeout"
    WRONG_VERSION = "wrong-version"


class Problem(NamedTuple):
    """The cell cannot pass, whatever the results of its tests are."""

    code: str  # a ProblemCode
    message: str


class Note(NamedTuple):
    """Something that the cell's report must say, whatever its status is."""

    message: str


class TimeoutStack(NamedTuple):
    """The stack traces of the tests that were running when the cell timed out."""

    text: str


class Printed(NamedTuple):
    """Output of the tests, from which the host reads metrics."""

    part: str  # identifies a test, or a period outside the tests
    lines: str
    replaces: bool  # whether to discard the earlier lines of this part


class CellEnded(NamedTuple):
    """The entry script reached its end."""


# Events about one pytest process. The matrix's commands are reported as if they were one such process.


class ProcessStarted(NamedTuple):
    """The entry script is about to start pytest."""


class SessionStarted(NamedTuple):
    coverage: bool = False  # whether pytest-cov is measuring
    failure_limit: int = 0  # the number of failures at which the run stops, or 0


class SessionChecks(NamedTuple):
    """A plugin or a shared fixture may fail the session after its last test."""


class WorkerDied(NamedTuple):
    """An xdist worker crashed."""

    message: str


class SessionFinished(NamedTuple):
    status: int
    at_failure_limit: bool = False


class ProcessExited(NamedTuple):
    code: int  # negative for a signal
    output: str = ""  # the end of the output


# Events about tests.


class Collected(NamedTuple):
    tests: Sequence[str]
    deferred: bool = False  # whether they are left for the MANY_GPUS pass


class Divided(NamedTuple):
    """All the tests of a split cell, as this part has divided them."""

    parts: Sequence[Sequence[str]]


class SharedSetup(NamedTuple):
    """A test of a split cell has set up a fixture that other tests share."""

    test: str
    scope: str  # the node id of the class, module or package, or "" for the session
    fixture: str
    seconds: float


class ThresholdSkipped(NamedTuple):
    """A part of a split cell does not check pytest-cov's --cov-fail-under."""

    percent: float


class AlwaysSkipped(NamedTuple):
    """These tests were marked as skipped at collection, so no failure can have caused the skip."""

    tests: Sequence[str]


class CaseStarted(NamedTuple):
    test: str
    rerun: bool = False  # whether a plugin is running it again, in which case its earlier result is discarded


class Report(NamedTuple):
    """The result of one phase of a test, in pytest's terms. A test has finished once its teardown is reported."""

    test: str
    phase: str  # "collect", "setup", "call", "subtest" or "teardown"
    outcome: str  # "passed", "failed", "skipped", or a plugin's own outcome such as "rerun"
    seconds: float = 0
    message: str = ""
    text: str = ""  # the traceback
    output: str = ""
    metrics: Sequence[Tuple[str, float]] = ()
    flaky: str = ""  # the first failure's message, if a command passed on a retry


class CasePassed(NamedTuple):
    """Stands for the reports of a setup, a call and a teardown that passed and recorded no metric."""

    test: str
    seconds: float


class CaseDied(NamedTuple):
    """The process that was running this test crashed, or was killed because the test timed out."""

    test: str
    exceeded_timeout: float  # the test-timeout in seconds, or 0 for a crash
    text: str  # the stack trace
    main_process: bool = False  # False for an xdist worker


class ModelRecorded(NamedTuple):
    """A test left a `record_model` block. This replaces any earlier recording of that name from the test."""

    test: str
    recording: Mapping[str, Any]  # the fields of the host's `ModelRecording`


class CommandReplaced(NamedTuple):
    """A command wrote a JUnit report, whose cases replace the test that stood for the command."""

    test: str


class Retry(NamedTuple):
    """These tests are about to run again in a new process."""

    failed: Sequence[str]
    repeated: Sequence[str]  # tests that did not fail, but that a failure may have affected


Event = Union[
    Installed,
    Imported,
    GpuCheckPassed,
    GpuCheckFailed,
    Problem,
    Note,
    TimeoutStack,
    Printed,
    CellEnded,
    ProcessStarted,
    SessionStarted,
    SessionChecks,
    WorkerDied,
    SessionFinished,
    ProcessExited,
    Collected,
    Divided,
    SharedSetup,
    ThresholdSkipped,
    AlwaysSkipped,
    CaseStarted,
    Report,
    CasePassed,
    CaseDied,
    ModelRecorded,
    CommandReplaced,
    Retry,
]
_EVENT_CLASSES: Dict[str, Callable[..., Event]] = {event.__name__: event for event in cast(Any, Event).__args__}
# The fields that may contain secrets, other than test ids and metric names.
_TEXT_FIELDS = ("message", "text", "output", "flaky")
# This is bound at import, because a test may mock `json`.
_encode_json = json.JSONEncoder(default=str, check_circular=False).encode


def encode_event(event: Event) -> bytes:
    """Return the event as one line of JSON."""
    return _encode_json(dict(zip(event._fields, event), event=type(event).__name__)).encode() + b"\n"


def parse_event(line: bytes, mask: Callable[[str], str] = str) -> Event:
    """Return the event on this line, with `mask` applied to its text.

    Raises ValueError if the line is not an event, such as a partial line from a killed process.
    """
    try:
        fields = json.loads(line.decode())
        event_class = _EVENT_CLASSES[fields.pop("event")]
        for name in _TEXT_FIELDS:
            if name in fields:
                fields[name] = mask(fields[name])
        return event_class(**fields)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError("not an event: {!r}".format(error)) from None


class EventWriter:
    """Appends each event in one write, so that processes can share the file and a crash loses no earlier event."""

    def __init__(self, job: JobSpec) -> None:
        self._path = events_path(job)
        # These are bound now, because a test may have mocked them when its report is written.
        self._open, self._write, self._close = os.open, os.write, os.close

    def add(self, event: Event) -> None:
        line = encode_event(event)
        descriptor = self._open(self._path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o644)
        try:
            self._write(descriptor, line)
        finally:
            self._close(descriptor)
