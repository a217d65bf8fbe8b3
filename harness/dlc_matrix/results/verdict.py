"""Decides a cell's status. A cell passes only if its events show that everything ran and succeeded."""

import signal
from collections import Counter
from collections.abc import Collection, Iterable

from dlc_matrix.errors import BuildError, CellError
from dlc_matrix.host.build_errors import describe_failure, summarize_build_failure
from dlc_matrix.host.network import UNREACHABLE
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.results.events import PytestProcess, TestRunState
from dlc_matrix.results.model import Case, ExitStatus, Outcome, Reason, Status
from dlc_matrix.results.pytest_errors import find_coverage_failure, find_pytest_error
from dlc_matrix.util.text import first_line, pluralize

Verdict = tuple[Status, Reason]

_INTERRUPTED, _INTERNAL_ERROR, _USAGE_ERROR, _NO_TESTS = 2, 3, 4, 5
_MAX_OUTPUT_LENGTH = 4000
_STATUS_OF_PROBLEM = {
    ReasonCode.GPU_UNUSABLE: Status.NOT_RUN,
    ReasonCode.TIMEOUT: Status.TIMED_OUT,
    ReasonCode.INSTALL_FAILED: Status.BUILD_FAILED,
}


def judge_cell_error(error: CellError) -> Verdict:
    status = Status.BUILD_FAILED if isinstance(error, BuildError) else Status.NOT_RUN
    return status, Reason(error.code, error.message)


def judge_run(
    state: TestRunState, exit_status: ExitStatus, *, had_gpus: bool, deviated: bool, whole: bool = True
) -> Verdict:
    """`whole` is false for a shard's parts of a split cell, which need not have a test that passes."""
    if failure := _check_stopped(state, exit_status):
        return failure
    if failure := _check_crashed(state, exit_status) or _check_tests(state, whole):
        status, reason = failure
        return status, _add_pytest_error(reason, state)
    if had_gpus and not state.gpus_work:
        return Status.NOT_RUN, Reason(ReasonCode.GPU_UNUSABLE, "the cell's GPU check did not finish")
    passed = sum(case.outcome is Outcome.PASSED for case in state.reported.values())
    return judge_pass(passed, deviated=deviated)


def judge_pass(tests: int, *, deviated: bool) -> Verdict:
    passed = pluralize(tests, "test")
    if deviated:
        return Status.PARTIAL, Reason(ReasonCode.DEVIATIONS, f"{passed} passed, but not on what the matrix asks for")
    return Status.PASSED, Reason(ReasonCode.PASSED, f"{passed} passed")


def judge_failures(tests: int) -> Verdict:
    return Status.FAILED, Reason(ReasonCode.TESTS_FAILED, f"{pluralize(tests, 'test')} failed")


def judge_no_pass(cases: Collection[Case]) -> Verdict:
    message = _describe_skips(cases) if cases else "no test was collected"
    return Status.FAILED, Reason(ReasonCode.NO_TEST_PASSED, message)


def _add_pytest_error(reason: Reason, state: TestRunState) -> Reason:
    """Add the exception or usage error that stopped pytest."""
    if reason.code in (ReasonCode.TESTS_FAILED, ReasonCode.OUT_OF_MEMORY) or not state.launches:
        return reason
    error = find_pytest_error(state.launches[-1])
    if not error and reason.code == ReasonCode.PYTEST_FAILED:
        error = find_coverage_failure(state.launches[-1])
    # The error takes the place of the general advice after the semicolon.
    return Reason(reason.code, f"{reason.message.partition('; ')[0]}: {error}") if error else reason


def _check_stopped(state: TestRunState, exit_status: ExitStatus) -> Verdict | None:
    if state.problems:
        problem = state.problems[-1]
        if problem.code in (ReasonCode.INSTALL_FAILED, ReasonCode.BEFORE_FAILED):
            problem = _add_command_error(problem, state.on_host)
        if (
            problem.code == ReasonCode.INSTALL_FAILED
            and "pip " in problem.message
            and UNREACHABLE.search(problem.message)
        ):
            return Status.NOT_RUN, Reason(
                ReasonCode.NO_INDEX, f"install could not reach a package index\n{problem.message}"
            )
        return _STATUS_OF_PROBLEM.get(problem.code, Status.FAILED), problem
    if exit_status.overdue:
        return Status.TIMED_OUT, Reason(ReasonCode.TIMEOUT, "the cell ran past its timeout and had to be killed")
    return None


def _add_command_error(problem: Reason, on_host: bool) -> Reason:
    """Add the cause of a failed command. The message has one line about the command, then the end of its output."""
    command, _, output = problem.message.partition("\n")
    if not output.strip():
        return problem
    if summary := summarize_build_failure(output, on_host=on_host, package="the project"):
        heading = f"{summary}\n{command}"
    else:
        heading = f"{command}: {describe_failure(output, on_host=on_host)}"
    return Reason(problem.code, f"{heading}\n{output[-_MAX_OUTPUT_LENGTH:]}")


def _check_crashed(state: TestRunState, exit_status: ExitStatus) -> Verdict | None:
    crashes = [crash for process in state.launches if (crash := _describe_crash(process))]
    if not state.ended or not state.launches:
        crashes.insert(0, f"the cell {_describe_exit(exit_status.exit_code)} before it finished")
    if state.dead_workers:
        crashes.append(f"{pluralize(state.dead_workers, 'pytest worker')} died")
    if not crashes:
        return None
    during = "".join(f", during {test}" for test in [*state.victims, *state.running][:1])
    if exit_status.out_of_memory:
        return Status.CRASHED, Reason(ReasonCode.OUT_OF_MEMORY, f"out of memory: {crashes[0]}{during}; raise memory")
    return Status.CRASHED, Reason(ReasonCode.CRASHED, crashes[0] + during)


def _describe_crash(process: PytestProcess) -> str | None:
    code = process.exit_code
    if process.killed_for_timeout:
        return None
    if code is None:
        return "pytest did not exit"
    if code == _INTERNAL_ERROR:
        return "pytest stopped on an internal error"
    if process.session_status is None:
        refused = code == _USAGE_ERROR or (code == 1 and not process.session_started)
        return None if refused else f"pytest {_describe_exit(code)} before its session finished"
    # A plugin may set any exit status, but values above 128 mean a signal.
    return None if 0 <= code <= 128 else f"pytest {_describe_exit(code)} after its last test"


def _check_tests(state: TestRunState, whole: bool) -> Verdict | None:
    cases = state.reported.values()
    codes = [
        process.exit_code
        for process in state.launches
        if not process.killed_for_timeout and process.exit_code not in (0, _NO_TESTS)
    ]
    if failing := [case for case in cases if case.outcome.failing]:
        return Status.FAILED, Reason(
            ReasonCode.TESTS_FAILED, _describe_failed_tests(len(failing), state.collection_errors)
        )
    if _USAGE_ERROR in codes or not all(process.session_started for process in state.launches):
        advice = "check the arguments after --, tests, pytest-args and conftest.py; log.txt has pytest's output"
        return Status.FAILED, Reason(ReasonCode.PYTEST_REFUSED, f"pytest would not start; {advice}")
    if state.collected and not (cases or state.running or codes):
        message = f"pytest collected {pluralize(len(state.collected), 'test')} and ran none, as with --collect-only"
        return Status.FAILED, Reason(ReasonCode.NO_TEST_PASSED, message)
    if (missing := len(state.unreached) + len(state.running)) or _INTERRUPTED in codes:
        return Status.CRASHED, Reason(
            ReasonCode.LEFT_EARLY, f"pytest stopped early, with {pluralize(missing, 'test')} remaining"
        )
    if whole and not any(case.outcome is Outcome.PASSED for case in cases):
        return judge_no_pass(cases)
    if codes:
        return Status.FAILED, Reason(
            ReasonCode.PYTEST_FAILED, f"no test failed, but pytest exited with {codes[0]}; see log.txt"
        )
    return None


def _describe_skips(cases: Iterable[Case]) -> str:
    reasons = Counter(first_line(case.message) for case in cases if case.message)
    if not reasons:
        return "every test was skipped"
    [(reason, _)] = reasons.most_common(1)
    return f"every test was skipped ({'most common reason' if len(reasons) > 1 else 'reason'}: {reason})"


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
