"""Runs the real entry script and pytest plugins on this Python, and derives the verdict from their events."""

import platform

import pytest


def three(middle):
    return f"def test_a(): pass\ndef test_b(): {middle}\ndef test_c(): pass"


ENDINGS = {
    "all pass": (three("pass"), [], ("passed", "passed")),
    "a failure": (three("assert 0"), [], ("failed", "tests-failed")),
    "-x": (three("assert 0"), ["-x"], ("failed", "tests-failed")),
    "all skipped": ("def test_a(): pytest.skip()", [], ("failed", "no-test-passed")),
    "module skipped": ("pytest.importorskip('absent')", [], ("failed", "no-test-passed")),
    "nothing collected": ("", [], ("failed", "no-test-passed")),
    "--collect-only": (three("pass"), ["--collect-only"], ("failed", "no-test-passed")),
    "import error": ("import absent", [], ("failed", "tests-failed")),
    "unknown option": (three("pass"), ["--absent"], ("failed", "pytest-refused")),
    "missing path": (three("pass"), ["absent"], ("failed", "pytest-refused")),
    "--version": (three("pass"), ["--version"], ("crashed", "crashed")),
    "segfault": (three("os.kill(os.getpid(), signal.SIGSEGV)"), [], ("crashed", "crashed")),
    "os._exit(0)": (three("os._exit(0)"), [], ("crashed", "crashed")),
    "pytest.exit(0)": (three("pytest.exit('bye', returncode=0)"), [], ("crashed", "left-early")),
    "interrupt": (three("raise KeyboardInterrupt"), [], ("crashed", "left-early")),
    "crash at exit": (three("import atexit; atexit.register(os.abort)"), [], ("crashed", "crashed")),
    "exit 1 at exit": (three("import atexit; atexit.register(os._exit, 1)"), [], ("failed", "pytest-failed")),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_each_way_that_pytest_ends_gives_the_right_verdict(cell, ending):
    tests, arguments, verdict = ENDINGS[ending]
    assert cell(tests, *arguments).verdict == verdict


def test_a_cell_that_skipped_every_test_gives_the_reason(cell):
    ran = cell("pytest.importorskip('absent')")
    assert ran.reason.message.startswith("every test was skipped (reason: could not import 'absent'")


@pytest.mark.parametrize("ending", ["all pass", "-x", "import error", "segfault", "os._exit(0)", "nothing collected"])
def test_xdist_changes_no_verdict(cell, ending):
    tests, arguments, verdict = ENDINGS[ending]
    assert cell(tests, *arguments, workers="2").verdict == verdict


@pytest.mark.parametrize("workers", ["0", "1"])
def test_after_a_crash_the_other_tests_run_and_the_crashed_test_has_a_stack(cell, workers):
    ran = cell(three("os.kill(os.getpid(), signal.SIGSEGV)"), workers=workers)
    assert ran.outcomes == {"test_a": "passed", "test_b": "error", "test_c": "passed"}
    assert ran.verdict == ("crashed", "crashed")
    assert ran.reason.message.endswith("during test_it.py::test_b")
    assert "line 3 in test_b" in ran.cases["test_b"].text


def test_a_crash_in_teardown_belongs_to_the_test_that_had_just_passed(cell):
    ran = cell("@pytest.fixture\ndef dies():\n    yield\n    os._exit(0)\ndef test_a(dies): pass\ndef test_b(): pass")
    assert (ran.verdict, ran.outcomes) == (("crashed", "crashed"), {"test_a": "error", "test_b": "passed"})


@pytest.mark.parametrize("workers", ["0", "1"])
def test_a_test_past_its_timeout_is_stopped_even_if_it_holds_the_gil(cell, workers):
    ran = cell(three("import ctypes; ctypes.PyDLL(None).sleep(600); 9**9**9"), workers=workers, test_timeout=2)
    assert ran.outcomes == {"test_a": "passed", "test_b": "error", "test_c": "passed"}
    assert ran.verdict == ("failed", "tests-failed")
    assert "test-timeout of 2s" in ran.cases["test_b"].message
    assert "in test_b" in ran.cases["test_b"].text


def test_the_cell_enforces_its_timeout_and_reports_the_stack(cell):
    ran = cell(three("time.sleep(600)"), timeout=5)
    assert ran.verdict == ("timed-out", "timeout")
    assert "in test_b" in ran.cases["test_b"].text
    assert ran.cases["test_c"].message == "not reached: stopped"


SECOND_TRY = """
def test_a(): open("ran", "a").write("a")
def test_b():
    if not os.path.exists("pid"):
        open("pid", "w").write(str(os.getpid()))
        {first}
    assert open("pid").read() != str(os.getpid())
    {second}
def test_c(): pass
"""


@pytest.mark.parametrize(
    ("first", "second", "options", "verdict", "outcome"),
    [
        ("assert 0", "pass", [], ("passed", "passed"), "passed"),
        ("assert 0", "pass", ["-x", "-n", "1"], ("passed", "passed"), "passed"),
        ("time.sleep(600)", "pass", [], ("passed", "passed"), "passed"),
        ("assert 0", "assert 0", [], ("failed", "tests-failed"), "failed"),
        ("assert 0", "pytest.skip()", [], ("failed", "tests-failed"), "failed"),
        ("assert 0", "os.abort()", [], ("crashed", "crashed"), "error"),
        ("os.abort()", "pass", [], ("crashed", "crashed"), "error"),
    ],
)
def test_only_a_pass_in_a_new_process_counts_as_a_successful_retry(
    cell, project, first, second, options, verdict, outcome
):
    ran = cell(SECOND_TRY.format(first=first, second=second), *options, retries=1, test_timeout=2)
    assert (ran.verdict, ran.outcomes) == (verdict, {"test_a": "passed", "test_b": outcome, "test_c": "passed"})
    assert bool(ran.cases["test_b"].flaky) is (outcome == "passed")
    assert (project.root / "ran").read_text() == "a"


FLAKY = "def test_flaky(): assert os.path.exists('once') or open('once', 'w').close()\n"


def test_a_retry_does_not_hide_a_failing_teardown(cell):
    fixture = "@pytest.fixture(scope='module')\ndef wide():\n    yield\n    raise OSError\n"
    ran = cell(fixture + "def test_uses(wide): pass\n" + FLAKY, retries=1)
    assert (ran.verdict, ran.outcomes["test_flaky"]) == (("failed", "tests-failed"), "failed")


def test_timeouts_and_retries_apply_to_commands(cell):
    ran = cell("", commands=["sleep 600", "test -e once || { touch once; false; }"], retries=1, test_timeout=0.5)
    slow, flaky = ran.cases.values()
    assert (slow.outcome, slow.message) == ("failed", "ran past its test-timeout")
    assert (flaky.outcome, flaky.flaky) == ("passed", "exited with 1")


KINDS = """
@pytest.fixture
def bad_setup(): raise OSError("in")
@pytest.fixture
def bad_teardown():
    yield
    raise OSError("out")
def test_setup(bad_setup): pass
def test_teardown(bad_teardown): pass
def test_both(bad_teardown):
    print("said")
    assert 1 == 2
@pytest.mark.xfail(reason="known")
def test_xfail(): assert 0
@pytest.mark.xfail(strict=True)
def test_xpass(): pass
def test_subtests(subtests):
    for n in range(3):
        with subtests.test(n=n): assert n != 1
def test_mocks(monkeypatch):
    for name in ("os.open", "os.write", "json.dumps"): monkeypatch.setattr(name, None)
@pytest.mark.gpus(1)
def test_gpu(): pass
@pytest.mark.requires("pytest>=7")
def test_met(record_metric): record_metric("loss", float("inf"))
@pytest.mark.requires("pytest>=7", "absent")
def test_unmet(): pass
"""


@pytest.mark.parametrize("workers", ["0", "2"])
def test_each_kind_of_test_gets_one_outcome(cell, workers):
    ran = cell(KINDS, "--strict-markers", workers=workers)
    assert {name: (case.outcome, case.message.partition("\n")[0]) for name, case in ran.cases.items()} == {
        "test_setup": ("error", "in setup: OSError: in"),
        "test_teardown": ("error", "in teardown: OSError: out"),
        "test_both": ("failed", "assert 1 == 2"),
        "test_xfail": ("skipped", "expected failure: known"),
        "test_xpass": ("failed", "[XPASS(strict)]"),
        "test_subtests": ("failed", "assert 1 != 1"),
        "test_mocks": ("passed", ""),
        "test_gpu": ("skipped", "needs 1 GPU, has 0"),
        "test_met": ("passed", ""),
        "test_unmet": ("skipped", "needs absent, has none"),
    }
    assert "said" in ran.cases["test_both"].output
    assert "OSError: out" in ran.cases["test_both"].text
    assert ran.cases["test_met"].metrics == (("loss", float("inf")),)


def install(project, name, version, source=""):
    project.write(f"site/{name}/__init__.py", f"__version__ = '{version}+local'\n{source}")
    project.write(f"site/{name}-{version}.dist-info/METADATA", f"Name: {name}\nVersion: {version}\n")


def test_versions_are_recorded_as_installed_and_as_imported(cell, project):
    install(project, "used", "1.0")
    install(project, "unused", "2.0")
    ran = cell(
        "def test_a(): import used", packages=["used", "unused"], expected_versions={"used": "1.0.0", "absent": None}
    )
    assert ran.verdict == ("passed", "passed")
    assert ran.record.imported == {"used": "1.0+local"}
    assert ran.record.installed.items() >= {"unused": "2.0", "python": platform.python_version()}.items()


def test_reading_a_deprecated_version_attribute_does_not_fail_a_suite_that_forbids_warnings(cell, project):
    source = """
del __version__
def __getattr__(name):
    if name != "__version__": raise AttributeError(name)
    __import__("warnings").warn("__version__ is deprecated", DeprecationWarning)
    return "1.0"
"""
    install(project, "used", "1.0", source)
    project.write("pytest.ini", "[pytest]\nfilterwarnings = error")
    ran = cell("import used\ndef test_a(): pass", packages=["used"])
    assert (ran.verdict, ran.record.imported) == (("passed", "passed"), {"used": "1.0"})


@pytest.mark.parametrize("expected", [{"torch": "2.7.0"}, {"torch": None}, {"absent": "1"}, {"cuda": "12.6"}])
def test_a_wrong_version_fails_before_any_test(cell, project, expected):
    install(project, "torch", "2.8.0")
    project.write("site/torch/version.py", "cuda: Optional[str] = '12.8'\n")
    ran = cell(three("pass"), expected_versions=expected)
    assert (ran.verdict, ran.cases, ran.record.installed["cuda"]) == (("failed", "wrong-version"), {}, "12.8")


def test_a_file_that_shadows_an_axis_fails_the_cell(cell, project):
    install(project, "used", "1.0")
    project.write("used.py", "")
    ran = cell("def test_a(): import used", packages=["used"])
    assert ran.verdict == ("failed", "wrong-version")
    assert "used.py, not from the installed 1.0" in ran.reason.message


# A fake torch with only the parts that the GPU check uses.
TORCH = """
import types
class Tensor:
    __matmul__ = __add__ = sum = lambda self, *_: self
    item = lambda self: {result}
def ones(*shape, device): return Tensor()
def init(): {init}
cuda = types.SimpleNamespace(init=init, device_count=lambda: {count})
"""


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ({"init": "raise RuntimeError('no kernel image')"}, "RuntimeError: no kernel image"),
        ({"init": "import os; os.abort()"}, "ended with code -6"),
        ({"count": 0}, "sees 0 of the cell's 1 GPUs"),
        ({"result": 0}, "a wrong result"),
    ],
)
def test_a_gpu_that_cannot_run_a_kernel_runs_no_test(cell, project, fault, words):
    install(project, "torch", "2.8.0", TORCH.format(**{"result": 1024, "init": "pass", "count": 1, **fault}))
    ran = cell(three("pass"), framework="torch", gpus=["GPU-a"])
    assert ran.verdict == ("not-run", "gpu-unusable")
    assert words in ran.reason.message.partition("\n")[0]
    assert "passed" not in ran.outcomes.values()


PER_GPU = """
@pytest.mark.parametrize("n", range(4))
def test_one(n): open("seen-" + os.environ["CUDA_VISIBLE_DEVICES"] + "-" + os.environ["MASTER_PORT"], "w")
@pytest.mark.gpus(2)
def test_two(): assert "PYTEST_XDIST_WORKER" not in os.environ and not os.environ["CUDA_VISIBLE_DEVICES"]
@pytest.mark.gpus(3)
def test_three(): pass
"""


def test_per_gpu_gives_each_worker_a_gpu_and_bigger_tests_all_of_them(cell, project):
    install(project, "torch", "2.8.0", TORCH.format(result=1024, init="pass", count=2))
    ran = cell(PER_GPU, framework="torch", gpus=["GPU-a", "GPU-b"], workers="per-gpu")
    assert ran.verdict == ("passed", "passed")
    assert (ran.outcomes["test_two"], ran.outcomes["test_three"]) == ("passed", "skipped")
    assert sorted(path.name[:6] for path in project.root.glob("seen-*")) == ["seen-0", "seen-1"]
    assert len({path.name[7:] for path in project.root.glob("seen-*")}) == 2


def test_a_replacement_worker_gets_the_gpu_of_the_one_that_died(cell, project):
    install(project, "torch", "2.8.0", TORCH.format(result=1024, init="pass", count=2))
    tests = """
@pytest.mark.parametrize("n", range(12))
def test_it(n):
    worker = os.environ["PYTEST_XDIST_WORKER"]
    open("seen-" + worker, "w").write(os.environ["CUDA_VISIBLE_DEVICES"])
    if worker == "gw1": os.abort()
    while not os.path.exists("seen-gw2"): time.sleep(0.05)
"""
    cell(tests, framework="torch", gpus=["GPU-a", "GPU-b"], workers="per-gpu")
    survivor, dead, replacement = ((project.root / f"seen-gw{n}").read_text() for n in range(3))
    assert survivor != dead == replacement


def test_the_marks_work_outside_a_cell(pytester, gpus, monkeypatch):
    gpus(2)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    pytester.makepyfile(
        "import pytest\n@pytest.mark.gpus(1)\ndef test_a(record_metric): record_metric('x', 1)\n"
        "@pytest.mark.gpus(2)\ndef test_b(): pass"
    )
    pytester.runpytest_subprocess("--strict-markers").assert_outcomes(passed=1, skipped=1)


def test_the_message_of_a_failed_doctest_says_what_went_wrong(cell):
    ran = cell(
        'def wrong():\n  """\n  >>> 1\n  2\n  """\ndef raises():\n  """\n  >>> {}[1]\n  """', "--doctest-modules"
    )
    assert {name: case.message for name, case in ran.cases.items()} == {
        "test_it.wrong": "Expected: 2 Got: 1",
        "test_it.raises": "UNEXPECTED EXCEPTION: KeyError(1)",
    }
