"""Each row of the table in docs/reference/faults.md, on the real engine."""

import os
import re
import shlex
import signal
import subprocess
import time

import pytest

from support.junit import Report
from support.project import CHECKOUT
from support.proxy import EngineProxy, without

ROWS = re.findall(
    r"^\| `([a-z0-9-]+)` \|.*\| `([a-z-]+)` \| (\d+) \|$", (CHECKOUT / "docs/reference/faults.md").read_text(), re.M
)
DOCUMENTED = {name: (status, int(code)) for name, status, code in ROWS}
ONCE = "os.path.exists('once') or open('once', 'w').close() or "
PLUGINS = 'packages = { pytest-timeout = "latest", pytest-rerunfailures = "latest" }\n'

# The body of the second of three tests, extra matrix settings, and the outcomes expected in the JUnit report.
IN_THE_CELL = {
    "segfault": ("os.kill(os.getpid(), signal.SIGSEGV)", "", "passed error passed"),
    "sigterm": ("os.kill(os.getpid(), signal.SIGTERM)", "", "passed error passed"),
    "sigint": ("os.kill(os.getpid(), signal.SIGINT); time.sleep(9)", "", "passed error skipped"),
    "out-of-memory": ("[b'x' * 2**26 for _ in range(16)]", 'memory = "200m"', "passed error passed"),
    "hang": ("time.sleep(600)", 'timeout = "10s"', "passed error skipped"),
    "slow-test": ("time.sleep(600)", 'test-timeout = "3s"', "passed error passed"),
    "worker-crash": ("os.abort()", "workers = 1", "passed error passed"),
    "no-more-workers": ("os.abort()", 'workers = 1\npytest-args = "--max-worker-restart 0"', "passed error skipped"),
    "os-exit": ("os._exit(0)", "", "passed error passed"),
    "pytest-exit": ("pytest.exit('bye', returncode=0)", "", "passed error skipped"),
    "crash-at-exit": ("import atexit; atexit.register(os.abort)", "", "passed passed passed"),
    "stop-at-first": ("assert 0", 'pytest-args = "-x"', "passed failure skipped"),
    "all-skipped": ("pytest.skip('\\x1b[31mred\\x00')", 'pytest-args = "-k test_b"', "skipped"),
    "none-collected": ("pass", 'pytest-args = "-k absent"', ""),
    "import-error": ("pass\nimport absent", "", "error"),
    "workers-differ": ("pass\nglobals()['test_%d' % os.getpid()] = test_a", "workers = 2", None),
    "bad-option": ("pass", 'pytest-args = "--absent"', ""),
    "addopts-workers": ("assert 0", 'env = { PYTEST_ADDOPTS = "-n auto" }', "passed failure passed"),
    "plugins-off": ("assert 0", "env = { PYTEST_DISABLE_PLUGIN_AUTOLOAD = 1 }", "passed failure passed"),
    "recorder-off": (
        "assert 0",
        'env = { PYTEST_ADDOPTS = "-p no:dlc_matrix_incell.recorder" }',
        "passed failure passed",
    ),
    "timeout-plugin": ("time.sleep(600)", PLUGINS + 'pytest-args = "--timeout 2"', "passed failure passed"),
    "timeout-thread": (
        "time.sleep(600)",
        PLUGINS + 'pytest-args = "--timeout 2 --timeout-method thread"',
        "passed error passed",
    ),
    "rerun-plugin": ("assert 0", PLUGINS + 'pytest-args = "--reruns 2"', "passed failure passed"),
    "flaky": (ONCE + "1 / 0", "retries = 1", "passed passed passed"),
    "wrong-version": ("pass", 'packages = { iniconfig = "latest" }\nbefore = "pip uninstall -y iniconfig"', ""),
    "failed-build": ("pass", 'setup = "false"', ""),
}
AROUND_THE_CELL = {
    *("killed-container", "lost-engine", "engine-hiccup", "full-disk", "dropped-gpu", "dropped-memory"),
    *("killed-compile", "killed-harness", "cancelled"),
}


def three(middle):
    return f"import os, signal, time, pytest\ndef test_a(): pass\ndef test_b(): {middle}\ndef test_c(): pass"


def outcomes(report):
    return " ".join(outcome for name, outcome in sorted(report.outcomes.items()) if not name.startswith("dlc-matrix"))


def assert_as_documented(repo, fault, code):
    [(cell, result)] = repo.results.items()
    assert (result["status"], code) == DOCUMENTED[fault], result["reason"]
    assert repo.junit(cell).red is (result["status"] != "passed")


def test_every_row_has_its_test():
    assert DOCUMENTED.keys() == {*IN_THE_CELL, *AROUND_THE_CELL}


@pytest.mark.parametrize("fault", IN_THE_CELL)
def test_a_fault_in_the_cell(repo, containers, fault):
    middle, more, expected = IN_THE_CELL[fault]
    repo.write("test_it.py", three(middle))
    repo.tables(f'[[matrix]]\nname = "{fault}"\n{more}')
    assert_as_documented(repo, fault, repo.cli("run", exits=DOCUMENTED[fault][1]).returncode)
    assert expected in (None, outcomes(repo.junit(fault)))
    assert repo.results[fault]["flaky"] == (["test_it.py::test_b"] if fault == "flaky" else [])
    assert bool(repo.junit(fault).root.findall(".//flakyFailure")) is (fault == "flaky")
    assert containers(fault) == []


@pytest.fixture
def waiting(repo, unique, containers, engine):
    """A function that starts a run and returns its process once the second test is running."""

    def start(more="", **env):
        repo.write("test_it.py", three("print('now', 'waiting', flush=True); time.sleep(600)"))
        repo.tables(f'[[matrix]]\nname = "{unique}"\npytest-args = "-s"\n{more}')
        process = repo.start("run", **env)
        while not any("now waiting" in path.read_text() for path in repo.root.glob("reports/cells/*/log.txt")):
            assert process.poll() is None, process.communicate()
            time.sleep(0.1)
        time.sleep(0.5)  # for its events to be relayed
        return process

    yield start
    for container in containers(unique):
        engine.api.remove_container(container["Id"], force=True)


@pytest.mark.parametrize("fault", ["killed-container", "lost-engine", "cancelled"])
def test_a_stop_from_outside_keeps_what_had_run(repo, waiting, engine, containers, unique, tmp_path, fault):
    with EngineProxy(engine, tmp_path / "s") as proxy:
        process = waiting(**proxy.env)
        {
            "killed-container": lambda: engine.api.kill(containers(unique)[0]["Id"]),
            "lost-engine": proxy.cut,
            "cancelled": lambda: process.send_signal(signal.SIGINT),
        }[fault]()
        process.communicate(timeout=120)
    assert_as_documented(repo, fault, process.returncode)
    assert outcomes(repo.junit(unique)) == "passed error skipped"


def test_a_killed_harness_leaves_no_stale_pass_and_its_cell_ends_in_time(repo, waiting, containers, unique):
    repo.in_process = False
    repo.tables(f'[[matrix]]\nname = "{unique}"')
    repo.cli("run")
    process = waiting('timeout = "10s"')
    # Paused, so that the run is still alive for the next checks however slow the machine is.
    process.send_signal(signal.SIGSTOP)
    assert "another run is writing" in repo.cli("run", exits=2).stderr
    assert f"-{unique}-" not in repo.cli("clean", "--dry-run").stdout
    assert "image " + containers(unique)[0]["Image"] not in repo.cli("clean", "--dry-run").stdout
    process.kill()
    process.communicate()
    assert_as_documented(repo, "killed-harness", 128 - process.returncode)
    deadline = time.monotonic() + 120
    while containers(unique)[0]["State"] == "running" and time.monotonic() < deadline:
        time.sleep(0.5)
    assert containers(unique)[0]["State"] == "exited"
    assert f"-{unique}-" in repo.cli("clean", "--leftovers", "--dry-run").stdout
    assert containers(unique)
    repo.cli("clean", "--leftovers")
    assert containers(unique) == []


def test_the_next_run_removes_what_a_killed_one_left(repo, waiting, containers, unique):
    process = waiting()
    process.kill()
    process.communicate()
    repo.write("test_it.py", three("pass"))
    repo.cli("run")
    assert containers(unique) == []


@pytest.mark.parametrize(
    ("fault", "setting", "key"),
    [
        ("dropped-gpu", "gpus = 1", rb'"DeviceRequests": \[.*?\}\}\]'),
        ("dropped-memory", 'memory = "1g"', rb'"Memory": \d+'),
    ],
)
def test_a_request_that_the_engine_silently_ignores_is_detected(repo, engine, gpus, tmp_path, fault, setting, key):
    gpus(1)
    repo.tables(f"[[matrix]]\n{setting}")
    with EngineProxy(
        engine, tmp_path / "s", without(rb", " + key + rb"|" + key + rb', ("MemorySwap": \d+, )?')
    ) as proxy:
        finished = repo.cli("run", exits=3, **proxy.env)
    assert "the engine dropped" in finished.stdout
    assert_as_documented(repo, fault, finished.returncode)


def test_a_transient_engine_error_before_the_tests_is_retried(repo, engine, tmp_path):
    hiccups = [b"/containers/create"]
    repo.tables("[[matrix]]")
    with EngineProxy(
        engine, tmp_path / "s", lambda sent: hiccups.clear() if any(h in sent for h in hiccups) else sent
    ) as proxy:
        finished = repo.cli("run", **proxy.env)
    assert "trying again in 1s" in finished.stderr
    assert_as_documented(repo, "engine-hiccup", finished.returncode)


def test_reports_are_written_when_the_disk_is_full(repo, tmp_path, unavailable):
    if subprocess.run(["unshare", "-rm", "true"], check=False).returncode:
        unavailable("needs a mount namespace, for a small disk")
    repo.write("test_it.py", three("time.sleep(1); print('x' * 2**24); time.sleep(600)"))
    repo.tables('[[matrix]]\npytest-args = "-s"')
    (small := tmp_path / "small").mkdir()
    run = shlex.join([*repo.command, "run", "--out", f"{small}/out"])
    script = f"mount -t tmpfs -o size=8m none {small}; {run}; code=$?; cp -r {small}/out reports; exit $code"
    code = subprocess.run(["unshare", "-rm", "sh", "-c", script], cwd=repo.root, check=False).returncode
    assert_as_documented(repo, "full-disk", code)
    assert repo.verdicts == {"default": ("not-run", "no-disk")}
    assert outcomes(Report((repo.root / "reports/junit.xml").read_bytes())).endswith("passed error skipped")


# As torch.utils.file_baton does it.
COMPILE = """
import os, pathlib, time

def test_compile():
    lock = pathlib.Path(os.environ["TORCH_EXTENSIONS_DIR"], os.environ["OP"], "lock")
    lock.parent.mkdir(exist_ok=True)
    while lock.exists():
        time.sleep(0.1)
    lock.touch()
    if os.environ["STEP"] == "killed":
        os.kill(os.getppid(), 9)
        time.sleep(600)
    lock.unlink()
    lock.parent.rmdir()
"""


def test_a_killed_compile_does_not_hang_the_next_run(repo, unique):
    repo.write("test_it.py", COMPILE)
    repo.tables(f'[[matrix]]\ntimeout = "30s"\nenv = {{ STEP = ["killed", "next"], OP = "{unique}" }}')
    repo.cli("run", "STEP-killed", exits=1)
    assert_as_documented(repo, "killed-compile", repo.cli("run", "STEP-next").returncode)


@pytest.mark.slow
def test_a_gigabyte_log_uses_little_memory_and_is_stored_once(repo):
    repo.tables("[[matrix]]\ncommand = 'head -c 1000000000 /dev/zero | tr \"\\0\" x'\npass-env = 'TOKEN'")
    process = subprocess.Popen([*repo.command, "run"], cwd=repo.root, env=os.environ | {"TOKEN": "hush-hush"})
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode, log = status, repo.root / "reports/cells/default/log.txt"
    size = log.stat().st_size
    log.unlink()
    assert (status, size // 10**9) == (0, 1)
    assert usage.ru_maxrss < 300 * 2**10
