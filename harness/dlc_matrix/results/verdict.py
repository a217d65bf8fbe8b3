"""Decides a cell's status. Green needs proof of everything; any gap is red."""

import signal

from dlc_matrix.errors import BuildError, CellError
from dlc_matrix.host.build_errors import describe_failure, summarize_build_failure
from dlc_matrix.host.network import UNREACHABLE
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.events import PytestProcess, TestRunState
from dlc_matrix.results.model import ExitStatus, Outcome, Reason, Status
from dlc_matrix.results.pytest_errors import find_pytest_error
from dlc_matrix.util.text import pluralize

Verdict = tuple[Status, Reason]

_INTERRUPTED, _INTERNAL_ERROR, _USAGE, _NO_TESTS = 2, 3, 4, 5
_SHOWN_OUTPUT = 4000
_STATUS_OF_PROBLEM = {
    ReasonCode.GPU_UNUSABLE: Status.NOT_RUN,
    ReasonCode.TIMEOUT: Status.TIMED_OUT,
    ReasonCode.INSTALL_FAILED: Status.BUILD_FAILED,
}


def judge_cell_error(problem: CellError) -> Verdict:
    status = Status.BUILD_FAILED if isinstance(problem, BuildError) else Status.NOT_RUN
    return status, Reason(problem.code, problem.message)


def judge_run(record: TestRunState, ending: ExitStatus, *, had_gpus: bool, deviated: bool) -> Verdict:
    if red := _check_stopped(record, ending):
        return red
    if red := _check_crashed(record, ending) or _check_tests(record):
        status, reason = red
        return status, _add_pytest_error(reason, record)
    if had_gpus and not record.gpus_work:
        return Status.NOT_RUN, Reason(ReasonCode.GPU_UNUSABLE, "the cell never showed that it can use its GPU")
    passed = sum(case.outcome is Outcome.PASSED for case in record.reported.values())
    return judge_pass(passed, deviated=deviated)


def judge_pass(tests: int, *, deviated: bool) -> Verdict:
    passed = pluralize(tests, "test")
    if deviated:
        return Status.PARTIAL, Reason(ReasonCode.DEVIATIONS, f"{passed} passed, but not on what the matrix asks for")
    return Status.PASSED, Reason(ReasonCode.PASSED, f"{passed} passed")


def _add_pytest_error(reason: Reason, record: TestRunState) -> Reason:
    """Add the exception or usage error that stopped pytest."""
    if reason.code in (ReasonCode.TESTS_FAILED, ReasonCode.OUT_OF_MEMORY) or not record.launches:
        return reason
    error = find_pytest_error(record.launches[-1])
    # The error takes the place of the general advice after the semicolon.
    return Reason(reason.code, f"{reason.message.partition('; ')[0]}: {error}") if error else reason


def _check_stopped(record: TestRunState, ending: ExitStatus) -> Verdict | None:
    if record.problems:
        problem = record.problems[-1]
        if problem.code in (ReasonCode.INSTALL_FAILED, ReasonCode.BEFORE_FAILED):
            problem = _add_command_error(problem, record.on_host)
        if (
            problem.code == ReasonCode.INSTALL_FAILED
            and "pip " in problem.message
            and UNREACHABLE.search(problem.message)
        ):
            return Status.NOT_RUN, Reason(
                ReasonCode.NO_INDEX, f"install could not reach a package index\n{problem.message}"
            )
        return _STATUS_OF_PROBLEM.get(problem.code, Status.FAILED), problem
    if ending.overdue:
        return Status.TIMED_OUT, Reason(ReasonCode.TIMEOUT, "the cell ran past its timeout and had to be killed")
    return None


def _add_command_error(problem: Reason, on_host: bool) -> Reason:
    """The cell sends one line about the command, and then the end of its output."""
    command, _, output = problem.message.partition("\n")
    if not output.strip():
        return problem
    if summary := summarize_build_failure(output, on_host=on_host, package="the project"):
        heading = f"{summary}\n{command}"
    else:
        heading = f"{command}: {describe_failure(output, on_host=on_host)}"
    return Reason(problem.code, f"{heading}\n{output[-_SHOWN_OUTPUT:]}")


def _check_crashed(record: TestRunState, ending: ExitStatus) -> Verdict | None:
    deaths = [how for launch in record.launches if (how := _describe_crash(launch))]
    if not record.ended or not record.launches:
        deaths.insert(0, f"the cell {_describe_exit(ending.exit_code)} before it was done")
    if record.dead_workers:
        deaths.append(f"{pluralize(record.dead_workers, 'pytest worker')} died")
    if not deaths:
        return None
    during = "".join(f", during {test}" for test in [*record.victims, *record.running][:1])
    if ending.out_of_memory:
        return Status.CRASHED, Reason(ReasonCode.OUT_OF_MEMORY, f"out of memory: {deaths[0]}{during}; raise memory")
    return Status.CRASHED, Reason(ReasonCode.CRASHED, deaths[0] + during)


def _describe_crash(launch: PytestProcess) -> str | None:
    code = launch.exit_code
    if launch.excused:
        return None
    if code is None:
        return "pytest never ended"
    if code == _INTERNAL_ERROR:
        return "pytest stopped on an internal error"
    if launch.session_status is None:
        refused = code == _USAGE or (code == 1 and not launch.session_began)
        return None if refused else f"pytest {_describe_exit(code)} before its session was over"
    # A plugin may set any exit status, but those above 128 stand for signals.
    return None if 0 <= code <= 128 else f"pytest {_describe_exit(code)} after its last test"


def _check_tests(record: TestRunState) -> Verdict | None:
    cases = record.reported.values()
    codes = [
        launch.exit_code for launch in record.launches if not launch.excused and launch.exit_code not in (0, _NO_TESTS)
    ]
    if bad := [case for case in cases if case.outcome.failing]:
        return Status.FAILED, Reason(
            ReasonCode.TESTS_FAILED, _describe_failed_tests(len(bad), record.collection_errors)
        )
    if _USAGE in codes or not all(launch.session_began for launch in record.launches):
        advice = "check the arguments after --, tests, pytest-args and conftest.py; log.txt has pytest's output"
        return Status.FAILED, Reason(ReasonCode.PYTEST_REFUSED, f"pytest would not start; {advice}")
    if record.collected and not (cases or record.running or codes):
        why = f"pytest collected {pluralize(len(record.collected), 'test')} and ran none, as with --collect-only"
        return Status.FAILED, Reason(ReasonCode.NO_TEST_PASSED, why)
    if (missing := len(record.unreached) + len(record.running)) or _INTERRUPTED in codes:
        return Status.CRASHED, Reason(
            ReasonCode.LEFT_EARLY, f"pytest stopped early, with {pluralize(missing, 'test')} to go"
        )
    if not any(case.outcome is Outcome.PASSED for case in cases):
        why = "every test was skipped" if cases else "no test was collected"
        return Status.FAILED, Reason(ReasonCode.NO_TEST_PASSED, why)
    if codes:
        return Status.FAILED, Reason(
            ReasonCode.PYTEST_FAILED, f"no test failed, but pytest exited with {codes[0]}; see log.txt"
        )
    return None


def _describe_failed_tests(count: int, collection_errors: dict[str, str]) -> str:
    if not collection_errors:
        return f"{pluralize(count, 'test')} failed"
    (path, error), *more = collection_errors.items()
    others = f" and {pluralize(len(more), 'more path')}" if more else ""
    failed = count - len(collection_errors)
    prefix = f"{pluralize(failed, 'test')} failed, and " if failed else ""
    return f"{prefix}pytest could not collect {path or 'the tests'}{others}: {error}"


def _describe_exit(code: int) -> str:
    number = -code if code < 0 else code - 128
    names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {names[number]}" if number in names else f"exited with {code}"
