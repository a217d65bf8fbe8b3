"""Chooses the tests for a retry: those that failed, and those whose outcome a failure may have affected."""

import collections
from typing import Dict, List, Set

from .tally import Tally


class Retries:
    def __init__(self, limit: int, tally: Tally) -> None:
        self._limit = limit
        self._tally = tally
        self._used: Dict[str, int] = collections.Counter()
        # Why each test was skipped when all of the tests before it ran in the same process.
        self._usual_skips: Dict[str, List[str]] = {}
        self._runs_all = True  # whether the next process runs every test
        self._missed_session_checks = False

    @property
    def exhausted(self) -> Set[str]:
        return {test for test, used in self._used.items() if used >= self._limit}

    @property
    def pending(self) -> Set[str]:
        """The failed tests that will be tried again."""
        failed = self._tally.failed - self.exhausted if self._limit else set()
        return {test for test in failed if not self._tally.attempts[test].final}

    def record_process(self) -> None:
        """Update the state from the tally. Call this after each process."""
        process = self._tally.process
        for test, attempt in self._tally.attempts.items():
            if self._runs_all:
                self._usual_skips[test] = attempt.skip_reasons
            elif attempt.skip_reasons != self._usual_skips.get(test):
                self._usual_skips.pop(test, None)  # the earlier reason came from a failure
        self._runs_all = False
        # A process that was killed never ran its session-level checks, and those need every test.
        # An old xdist drops the last reports when it stops at the limit of failures.
        interrupted = process.had_timeout or bool(self._tally.running)
        self._missed_session_checks |= interrupted and process.has_session_checks

    def start_retry(self) -> Set[str]:
        """Count a retry against each pending test, and return all the tests that must run again."""
        pending = self.pending
        final = self._tally.failed - pending
        if not (pending or self._used):
            return set()
        needs_checks = self._missed_session_checks and pending and not (final or self._tally.failed_outside_tests)
        self._runs_all = bool(needs_checks) or self._skipped_for_a_new_reason()
        self._missed_session_checks = False
        for test in pending:
            self._used[test] += 1
        if self._runs_all:
            return set(self._tally.attempts) - final
        return (pending | self._tally.running | self._find_affected(pending)) - final if pending else set()

    def _find_affected(self, failed: Set[str]) -> Set[str]:
        """Return the tests that were skipped after a failure.

        If one shares a file with a failed test, the whole file is included, because it may depend on any test there.
        """
        attempts = self._tally.attempts
        skipped = {test for test, attempt in attempts.items() if attempt.skip_reasons and attempt.after_failure}
        skipped -= self._tally.always_skipped
        files = set(map(_get_file, skipped)) & set(map(_get_file, failed))
        return skipped | {test for test in attempts if _get_file(test) in files}

    def _skipped_for_a_new_reason(self) -> bool:
        """Return whether a test has a new skip reason, which may mean that the retry omitted a test that it needs."""
        return any(
            attempt.skip_reasons not in ([], self._usual_skips.get(test))
            # A test that failed and then skips itself simply stays failed.
            and (attempt.skipped_in_setup or test not in self._used)
            for test, attempt in self._tally.attempts.items()
            if not attempt.failed and test not in self._tally.always_skipped
        )


def _get_file(test: str) -> str:
    return test.partition("::")[0]
