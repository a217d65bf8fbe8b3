import importlib.util
import signal
import time
import uuid

import pytest

from support.processes import running

BY_MODE = """
import os, pathlib, signal, subprocess, sys, time

def test_first(record_metric):
    record_metric("loss", 0.25)
    pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"], "curve.txt").write_text("falls")
    pathlib.Path("litter.txt").touch()
    assert (pathlib.Path.cwd().name, os.environ["MINE"]) == ("sub", "passed on")
    assert not pathlib.Path("../ignored.txt").exists()

def test_second():
    mode = os.environ["MODE"]
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)", "%s"], start_new_session=True)
    if mode == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if mode == "hang":
        time.sleep(600)
    assert mode != "fail"
"""


def test_each_way_to_end_gives_the_right_verdict_and_leaves_nothing_behind(repo, runtime):
    mark = uuid.uuid4().hex
    repo.write("sub/test_modes.py", BY_MODE % mark)
    repo.write(".gitignore", "ignored.txt")
    repo.write("ignored.txt", "")
    tables = """
        workdir = "sub"
        pass-env = "MINE"
        [[matrix]]
        env = { MODE = ["hang", "segfault", "fail", "pass"] }
        [[override]]
        when = { env = { MODE = "hang" } }
        timeout = "10s"
    """
    repo.run(tables, exits=1, MINE="passed on")
    assert {name.rpartition("-")[2]: verdict for name, verdict in repo.verdicts.items()} == {
        "hang": ("timed-out", "timeout"),
        "segfault": ("crashed", "crashed"),
        "fail": ("failed", "tests-failed"),
        "pass": ("passed", "passed"),
    }
    for name, result in repo.results.items():
        assert (result["runtime"], result["metrics"][0]["value"]) == (runtime, 0.25)
        assert (repo.root / "reports/cells" / name / "artifacts/curve.txt").read_text() == "falls"
        assert repo.junit(name).red is not name.endswith("pass")
    assert not (repo.root / "sub/litter.txt").exists()
    assert not running(mark)


def test_cancelling_stops_the_cell_and_writes_the_reports(repo, runtime):
    mark = uuid.uuid4().hex
    repo.tables(f"[[matrix]]\ncommand = \"python -c 'import time; print(6 * 7); time.sleep(600)' {mark}\"")
    process = repo.start("run", "--runtime", runtime)
    while not any("\n42\n" in path.read_text() for path in repo.root.glob("reports/cells/*/log.txt")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.1)
    process.send_signal(signal.SIGTERM)
    process.communicate(timeout=60)
    assert (process.returncode, [*repo.verdicts.values()]) == (130, [("not-run", "cancelled")])
    assert not running(mark)


def test_install_before_and_command_steps_decide_the_verdict(repo):
    repo.write(".gitignore", "*.so\n*.bin")
    repo.write("lib/deep/kernel.so", "compiled")
    repo.write("left.bin", "")
    tables = """
        [[matrix]]
        name = "steps"
        copy = "lib/**/*.so"
        install = "cp lib/deep/kernel.so built.txt"
        before = "cp built.txt lib/unpacked.txt"
        workdir = "lib"
        command = [
            "grep compiled unpacked.txt && test ! -e ../left.bin",
            "python -m pytest ../test_it.py --junitxml=$DLC_MATRIX_JUNIT",
        ]
        [[matrix]]
        name = "red"
        command = [
            "false | cat",
            "python -m pytest --junitxml=$DLC_MATRIX_JUNIT; exit 7",
            "echo '<testsuite' > $DLC_MATRIX_JUNIT",
            "true",
        ]
        [[matrix]]
        name = "uninstallable"
        install = ["echo 'error: no compiler'; exit 1", "true"]
        [[matrix]]
        name = "unprepared"
        before = "false"
    """
    repo.run(tables, exits=1)
    assert repo.verdicts == {
        repo.cell("steps"): ("passed", "passed"),
        repo.cell("red"): ("failed", "tests-failed"),
        repo.cell("uninstallable"): ("build-failed", "install-failed"),
        repo.cell("unprepared"): ("failed", "before-failed"),
    }
    assert [name.rpartition("::")[2][:7] for name in repo.junit(repo.cell("steps")).outcomes] == ["1[grep ", "test_ok"]
    assert repo.results[repo.cell("red")]["tests"] == {"passed": 2, "failed": 3, "errors": 0, "skipped": 0}
    assert "error: no compiler" in repo.results[repo.cell("uninstallable")]["reason"]["message"]


EXTENSION = {
    "pyproject.toml": """
        [build-system]
        requires = ["setuptools>=70", "setuptools-scm>=8"]
        [project]
        name = "speedy"
        dynamic = ["version"]
        optional-dependencies.test = ["iniconfig"]
        [tool.setuptools_scm]
    """,
    "setup.py": """
        from setuptools import Extension, setup
        setup(ext_modules=[Extension("speedy.native", ["native.c"])], package_dir={"": "src"}, packages=["speedy"])
    """,
    "src/speedy/__init__.py": "",
    "native.c": """
        #include <Python.h>
        static PyModuleDef module = {PyModuleDef_HEAD_INIT, "native", "from C"};
        PyMODINIT_FUNC PyInit_native(void) { return PyModule_Create(&module); }
    """,
    "test_it.py": """
        import importlib.metadata, subprocess
        import speedy.native

        def test_it_is_compiled():
            assert speedy.native.__doc__ == "from C"

        def test_its_version_is_from_the_tag():
            assert importlib.metadata.version("speedy").startswith("1.4.1.dev1+g")

        def test_the_repository_settings_stayed_behind():
            assert b"hush" not in subprocess.check_output(["git", "config", "--list"])
    """,
}


@pytest.mark.integration
@pytest.mark.usefixtures("compiler")
@pytest.mark.slow
def test_a_project_with_a_c_extension_and_a_version_from_git_tags(repo):
    for name, text in EXTENSION.items():
        repo.write(name, text)
    repo.commit("v1.4.0")
    repo.commit()
    repo.git("config", "http.extraheader", "hush")
    repo.run('[[matrix]]\nname = "c"\nproject = ".[test]"')
    assert repo.results[repo.cell("c")]["tests"]["passed"] == 3
    assert not [*repo.root.rglob("*.so")]
    importlib.invalidate_caches()
    assert importlib.util.find_spec("speedy") is None

    repo.write("test_it.py", "import importlib.util\ndef test_gone(): assert not importlib.util.find_spec('speedy')")
    repo.run('[[matrix]]\nname = "c"\ncopy = ".git"')


def test_a_command_that_sets_pythonpath_can_run_pytest_with_the_marks(repo):
    repo.write("src/own.py", "")
    repo.write("test_it.py", "import own, pytest\ndef test_a(): pass\n@pytest.mark.gpus(1)\ndef test_b(): assert 0")
    repo.run('[[matrix]]\nname = "a"\ncommand = ["PYTHONPATH=src python -m pytest"]')
    assert "1 passed, 1 skipped" in repo.log(repo.cell("a"))
