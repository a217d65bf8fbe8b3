"""A retry excuses the test that was retried and then passed, and nothing else."""

import pytest

GREEN, SESSION_FAILED = ("passed", "passed"), ("failed", "pytest-failed")
ONCE = "def once(name): assert os.path.exists(name) or open(name, 'w').close()\n"
FLAKY = ONCE + "def test_flaky(): once('flaky')\n"
LEAKS = "def test_leaks(): open('leak', 'w').close()\n"
FIND_LEAK = """
import atexit, os, pytest
def leaked(): return os.path.exists("leak") and not os.remove("leak")
"""
SESSION_CHECKS = {
    "sets the status": "def pytest_sessionfinish(session):\n  if leaked(): session.exitstatus = 1",
    "keeps a failing status": "def pytest_sessionfinish(session):\n"
    "  if leaked(): session.exitstatus = session.exitstatus or 1",
    "checks only a green session": "def pytest_sessionfinish(session, exitstatus):\n"
    "  if leaked() and exitstatus == 0 and not session.testsfailed: session.exitstatus = 9",
    "counts a failure": "@pytest.hookimpl(hookwrapper=True)\ndef pytest_runtestloop(session):\n"
    "  yield\n  session.testsfailed += leaked()",
    "raises at the end": "def pytest_unconfigure(): assert not leaked()",
    "exits": "atexit.register(lambda: leaked() and os._exit(1))",
}


@pytest.mark.parametrize("check", SESSION_CHECKS)
def test_a_flaky_test_does_not_hide_a_failure_of_the_session(cell, project, check):
    project.write("conftest.py", FIND_LEAK + SESSION_CHECKS[check])
    ran = cell(LEAKS + FLAKY, retries=1)
    assert (ran.verdict, ran.outcomes["test_flaky"]) == (SESSION_FAILED, "passed")
    assert ran.exit_code != 0


@pytest.mark.parametrize(("tests", "verdict"), [("", GREEN), (LEAKS, SESSION_FAILED)])
@pytest.mark.parametrize(
    "options", [["-x"], ["-x", "-n1"], ["--stepwise"], ["--last-failed", "-x", "-n1"]], ids=" ".join
)
def test_options_that_react_to_a_failure_change_nothing(cell, project, options, tests, verdict):
    project.write(
        "conftest.py",
        FIND_LEAK + "def pytest_sessionfinish(session):\n"
        "  if not hasattr(session.config, 'workerinput') and leaked(): session.exitstatus |= 1",
    )
    ran = cell(tests + FLAKY + "def test_last(): pass", *options, retries=1)
    assert (ran.verdict, ran.outcomes["test_last"]) == (verdict, "passed")


def test_a_failure_in_another_run_under_tox_deselects_nothing(cell, project, monkeypatch):
    monkeypatch.setenv("TOX_ENV_DIR", str(project.root / "tox"))
    project.write("tox/.pytest_cache/v/cache/lastfailed", '{"test_it.py::test_fixed": true}')
    ran = cell("def test_fixed(): pass\ndef test_broken(): assert 0", "--last-failed")
    assert ran.outcomes == {"test_fixed": "passed", "test_broken": "failed"}


def test_a_session_that_a_plugin_stopped_still_fails(cell):
    ran = cell(FLAKY + "def test_stops(request): request.session.shouldfail = 'out of time'", retries=1)
    assert ran.verdict[0] == "failed"


def test_a_process_that_was_killed_for_a_timeout_does_not_skip_the_checks_of_the_session(cell, project):
    check = "LEAKS = []\ndef pytest_sessionfinish(session):\n  if LEAKS: session.exitstatus = 1"
    project.write("conftest.py", check)
    tests = """
def test_leaks(): import conftest; conftest.LEAKS.append(1)
def test_slow(): os.path.exists("slept") or open("slept", "w").close() or time.sleep(600)
"""
    ran = cell(tests, retries=1, test_timeout=2)
    assert (ran.verdict, ran.outcomes["test_slow"]) == (SESSION_FAILED, "passed")


def test_each_test_has_its_own_retries(cell):
    ran = cell(FLAKY + "def test_next(): once('next')", "-x", retries=1)
    assert (ran.verdict, ran.exit_code) == (GREEN, 0)
    assert all(case.flaky for case in ran.cases.values())


@pytest.mark.parametrize("how", ["pytest.skip('no model')", "pytest.xfail('no model')"])
@pytest.mark.parametrize(("body", "verdict"), [("pass", GREEN), ("assert 0", ("failed", "tests-failed"))])
def test_a_test_that_was_skipped_because_of_a_failure_runs(cell, how, body, verdict):
    tests = f"""{ONCE}DONE = []
def test_prepare(): DONE.append("data")
def test_train(): once("train"); DONE.append("model")
def test_evaluate():
    if DONE != ["data", "model"]: {how}
    {body}
"""
    ran = cell(tests, retries=1)
    assert (ran.verdict, ran.outcomes["test_evaluate"]) == (verdict, "passed" if verdict == GREEN else "failed")


def test_a_skip_that_no_failure_caused_repeats_no_other_test(cell, project):
    project.write(
        "test_later.py", "import pytest\ndef test_a(): open('ran', 'a').write('a')\ndef test_b(): pytest.skip()"
    )
    tests = "def test_c(): open('ran', 'a').write('c')\n@pytest.mark.skipif(True, reason='never')\ndef test_d(): pass"
    ran = cell(FLAKY + tests, retries=1)
    assert (ran.verdict, ran.outcomes["test_b"], ran.outcomes["test_d"]) == (GREEN, "skipped", "skipped")
    assert (project.root / "ran").read_text() == "ca"


def test_a_test_whose_id_changes_in_each_process_still_fails(cell):
    ran = cell("@pytest.mark.parametrize('n', [os.getpid()])\ndef test_a(n): assert 0", retries=2)
    assert (ran.verdict, len(ran.cases), ran.exit_code) == (("failed", "tests-failed"), 1, 1)


def test_a_retry_stops_at_the_first_failure_under_stepwise(cell):
    ran = cell("def test_a(): assert 0\ndef test_b(): pass", "--stepwise", retries=1)
    assert ran.outcomes == {"test_a": "failed", "test_b": "skipped"}
