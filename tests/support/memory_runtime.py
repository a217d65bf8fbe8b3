"""A runtime that builds nothing and starts no process, for the tests of scheduling, resuming and reports.

It sends the events that the code in a real cell would send for a scripted test suite. tests/runtimes/test_scripted.py
checks that the same suites give the same results here and in the real runtimes.
"""

import contextlib
import signal
from dataclasses import dataclass, field

from dlc_matrix.images.image import Image
from dlc_matrix.incell import protocol
from dlc_matrix.incell.division import divide
from dlc_matrix.results.model import ExitStatus
from dlc_matrix.runtimes.base import Runtime
from dlc_matrix.runtimes.registry import RuntimeInfo

INFO = RuntimeInfo(f"{__name__}:MemoryRuntime", commands=("run", "build", "bisect", "support"))
# An exact version, so that locking does not ask conda-forge for the newest one.
PYTHON = "3.11.9"
NO_TESTS_COLLECTED = 5  # pytest's exit code


@dataclass(frozen=True)
class ScriptedTest:
    name: str
    outcome: str = "passed"  # or "failed", "skipped" or "crashed"
    message: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    artifacts: dict[str, str] = field(default_factory=dict)
    seconds: float = 0

    def source(self):
        """Return a real test function that behaves in the same way."""
        lines = [f"def {self.name}(record_metric):", f"time.sleep({self.seconds})"]
        lines += [f"record_metric({name!r}, {value})" for name, value in self.metrics.items()]
        lines += [f"(ARTIFACTS / {name!r}).write_text({text!r})" for name, text in self.artifacts.items()]
        endings = {
            "passed": "pass",
            "failed": f"raise RuntimeError({self.message!r})",
            "skipped": f"pytest.skip({self.message!r})",
            "crashed": "os.kill(os.getpid(), signal.SIGSEGV)",
        }
        return "\n    ".join([*lines, endings[self.outcome]])


def render_test_file(tests):
    header = "import os, pathlib, signal, time, pytest\nARTIFACTS = pathlib.Path(os.environ['DLC_MATRIX_ARTIFACTS'])"
    return "\n".join([header, *(test.source() for test in tests)]) + "\n"


@dataclass
class Script:
    """Connects a test to the runtime, which the command line creates."""

    # A function from a Job to the ScriptedTests of that cell.
    tests: object = lambda job: [ScriptedTest("test_ok")]
    # A function from a Job to the UUIDs of those of its GPUs that fail the GPU check.
    failing_gpus: object = lambda job: []
    # The ids of the cells that were started, in order.
    started: list[str] = field(default_factory=list)


class MemoryRuntime(Runtime):
    name = "memory"
    script = None  # set by the `memory` fixture

    def prepare(self, locked, step):
        return Image(locked, "memory", "memory", "memory")

    @contextlib.contextmanager
    def session(self, source, output, artifacts):
        yield MemorySession(self.script, self.context.cancellation, output, artifacts)


class MemorySession:
    def __init__(self, script, cancellation, output, artifacts):
        self._script = script
        self._cancellation = cancellation
        self._output = output
        self._artifacts = artifacts

    def install(self, job):
        return ExitStatus(0)

    def test(self, job):
        self._script.started.append(job.cell.id)
        [path] = job.cell.settings.tests or ["test_it.py"]
        tests = {f"{path}::{test.name}": test for test in self._script.tests(job)}
        self._send(protocol.Installed(versions={**job.locked.versions, "python": job.locked.target.python}))
        if failing := self._script.failing_gpus(job):
            self._send(protocol.GpuCheckFailed(gpus=failing))
            self._send(protocol.Problem(protocol.ProblemCode.GPU_UNUSABLE, "the cell cannot use its GPU: error 999"))
            self._send(protocol.CellEnded())
            return ExitStatus(3)
        if job.gpus:
            self._send(protocol.GpuCheckPassed())
        if job.part.count > 1:
            parts = divide(tests, job.part.count, job.durations.tests, job.durations.setups, {})
            self._send(protocol.Divided(parts=parts))
            tests = {test_id: test for test_id, test in tests.items() if test_id in parts[job.part.index - 1]}
        self._launch_pytest(tests)
        for test_id, test in tests.items():
            self._run_test(test_id, test)
        failed = any(test.outcome == "failed" for test in tests.values())
        code = int(failed) if tests else NO_TESTS_COLLECTED
        self._send(protocol.SessionFinished(status=code))
        self._send(protocol.ProcessExited(code=code))
        self._send(protocol.CellEnded())
        return ExitStatus(code)

    def _launch_pytest(self, test_ids):
        self._send(protocol.ProcessStarted())
        self._send(protocol.SessionStarted())
        self._send(protocol.Collected(tests=list(test_ids)))

    def _run_test(self, test_id, test):
        self._send(protocol.CaseStarted(test=test_id))
        self._cancellation.sleep(test.seconds)
        self._cancellation.check()
        for name, text in test.artifacts.items():
            self._artifacts.mkdir(parents=True, exist_ok=True)
            (self._artifacts / name).write_text(text)
        if test.outcome == "crashed":
            self._send(protocol.ProcessExited(code=-signal.SIGSEGV))
            self._send(protocol.CaseDied(test_id, 0, "Fatal Python error: Segmentation fault", main_process=True))
            self._launch_pytest([])  # the remaining tests run in a new process
            return
        message = f"RuntimeError: {test.message}" if test.outcome == "failed" else test.message
        metrics = list(test.metrics.items())
        self._send(protocol.Report(test_id, "call", test.outcome, test.seconds, message=message, metrics=metrics))
        self._send(protocol.Report(test_id, "teardown", "passed", metrics=metrics))
        self._output.log(f"{test_id} {test.outcome} {message}\n".encode())

    def _send(self, event):
        self._output.event(protocol.encode_event(event).rstrip())
