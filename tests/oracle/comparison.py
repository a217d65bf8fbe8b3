"""Compares a cell with plain pytest. Each allowance here is a row of the table in docs/reference/pytest.md."""

import re

BAD = ("failed", "error")


def compare(suite, plain, cell):
    """The disagreements, and the names of the documented differences that explain the rest."""
    problems, used = [], set()
    green = plain.exit_code == 0
    if green and (stricter := _why_red(plain)):
        green = False
        used.add(stricter)
    if cell.green != green:
        if name := (_why_red_after_retry if green else _why_green_after_retry)(suite, plain, cell):
            used.add(name)
        else:
            problems.append(f"plain pytest exited with {plain.exit_code}, and the cell says {cell.reason}")
    for test in sorted({*plain.outcomes, *cell.outcomes}):
        expected, found = plain.outcomes.get(test), cell.outcomes.get(test)
        if expected == found:
            continue
        if name := _why_different(suite, plain, cell, test):
            used.add(name)
        else:
            problems.append(f"{test} is {expected} under plain pytest, and {found} in the cell")
    return problems, used


def _why_red(plain):
    if plain.died or plain.dead_workers:
        return "crash"
    if plain.unfinished or set(plain.collected) - set(plain.outcomes):
        return "left-early"
    if any(outcome in BAD for outcome in plain.outcomes.values()):
        return "status-reset"
    return None if "passed" in plain.outcomes.values() else "nothing-passed"


def _why_red_after_retry(suite, plain, cell):
    bad = [test for test, outcome in cell.outcomes.items() if outcome in BAD]
    if bad and all(_skipped_in_retry(suite, plain, cell, test) for test in bad):
        return "retry-needs-pass"
    old_or_stopped = suite.version == "oldest" or (suite.workers and "limit" in suite.traits)
    if not bad and cell.flaky and old_or_stopped and re.search(r"snapshots? unused", cell.log):
        return "retry-and-session"
    return None


def _why_green_after_retry(suite, plain, cell):
    bad = [test for test, outcome in plain.outcomes.items() if outcome in BAD]
    return "retry-alone" if bad and all(_broken_by_another(plain, cell, test) for test in bad) else None


def _broken_by_another(plain, cell, test):
    """No generated test breaks another, but an old pytest-forked breaks the test after a forked one."""
    return test in cell.flaky and plain.outcomes.get(test) == "error" and "was not torn down properly" in plain.log


def _skipped_in_retry(suite, plain, cell, test):
    """The only flaky tests that end in a skip are those with a flaky subtest."""
    name = test.rpartition("::test_")[2]
    flaky = suite.retries and f"{name}.marker" in suite.flaky and "subtests" in suite.plugins
    return flaky and (plain.outcomes.get(test), cell.outcomes.get(test)) == ("skipped", "failed")


def _why_different(suite, plain, cell, test):
    expected, found = plain.outcomes.get(test), cell.outcomes.get(test)
    if test in plain.unfinished and found in BAD:
        return "crash" if plain.died or plain.dead_workers else "left-early"
    if plain.died and expected is None:
        return "crash"
    if _skipped_in_retry(suite, plain, cell, test):
        return "retry-needs-pass"
    if _broken_by_another(plain, cell, test):
        return "retry-alone"
    if expected is None and "limit" in suite.traits and _why_green_after_retry(suite, plain, cell):
        return "retry-alone"  # plain pytest stopped at the broken test
    retried = "dlc-matrix: retrying the failed tests" in cell.log
    if retried and "wide teardown" in suite.traits and not cell.green and {expected, found} & set(BAD):
        return "retry-and-teardown"
    if cell.green or (plain.exit_code == 0 and not _why_red(plain)):
        return None
    if suite.workers and "limit" in suite.traits and None in (expected, found):
        return "limit-with-xdist"
    ended_early = "limit" in suite.traits or plain.unfinished or plain.dead_workers
    if suite.retries and suite.flaky and ended_early:
        return "retry-when-red"
    return None
