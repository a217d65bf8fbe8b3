import os
import pty
import signal
import subprocess
import time

import pytest

from support.junit import Report

BY_MODE = """
import os, signal, time

def test_first(record_metric):
    record_metric("loss", 0.25)
    with open(os.environ["DLC_MATRIX_ARTIFACTS"] + "/curve.txt", "w") as file:
        file.write("falls")

def test_second():
    mode = os.environ["MODE"]
    if mode == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if mode == "hang":
        time.sleep(600)
    if mode == "greedy":
        hoard = [b"x" * 2**26 for _ in range(16)]
    if mode == "parricide":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(600)
    assert mode != "fail", "as asked"

def test_third():
    pass
"""


def test_every_way_to_end_in_one_run_and_no_cell_stops_another(repo, containers):
    repo.write("test_it.py", BY_MODE)
    repo.tables("""
        [[matrix]]
        env = { MODE = ["segfault", "parricide", "hang", "greedy", "fail", "pass"] }
        [[matrix]]
        name = "conflict"
        packages = { pytest = "8.0.0", pluggy = "0.13.1" }
        [[matrix]]
        name = "unbuildable"
        setup = ["false && true", "true"]
        [[matrix]]
        name = "starved"
        gpus = 1
        [[override]]
        when = { env = { MODE = "hang" } }
        timeout = "15s"
        [[override]]
        when = { env = { MODE = "greedy" } }
        memory = "200m"
    """)
    finished = repo.cli("run", "--jobs", "2", exits=1)
    assert repo.verdicts == {
        "MODE-segfault": ("crashed", "crashed"),
        "MODE-parricide": ("crashed", "crashed"),
        "MODE-hang": ("timed-out", "timeout"),
        "MODE-greedy": ("crashed", "out-of-memory"),
        "MODE-fail": ("failed", "tests-failed"),
        "MODE-pass": ("passed", "passed"),
        "conflict": ("build-failed", "conflict"),
        "unbuildable": ("build-failed", "build-failed"),
        "starved-gpus1": ("not-run", "no-gpu"),
    }
    for cell in repo.results:
        assert repo.junit(cell).red is (cell != "MODE-pass")
        assert containers(cell) == []
    for cell in ("MODE-segfault", "MODE-parricide", "MODE-hang", "MODE-greedy"):
        third = "passed" if cell in ("MODE-segfault", "MODE-greedy") else "skipped"
        assert list(repo.junit(cell).outcomes.values()) == ["passed", "error", third, "error"]
        assert (repo.root / "reports/cells" / cell / "artifacts/curve.txt").read_text() == "falls"
    assert repo.results["MODE-pass"]["metrics"] == [{"test": "test_it.py::test_first", "name": "loss", "value": 0.25}]
    assert "AssertionError: as asked" in repo.log("MODE-fail")
    assert "test:   test_it.py::test_second\n    error:  AssertionError: as asked" in finished.stdout
    kinds = {cell: found["diagnosis"]["kind"] for cell, found in repo.results.items()}
    assert [kinds[cell] for cell in ("MODE-greedy", "MODE-segfault", "conflict", "MODE-fail")] == [
        "host-oom-kill",
        "segfault",
        "pip-conflict",
        None,
    ]
    assert "\x1b" not in finished.stdout + finished.stderr
    assert len(Report((repo.root / "reports/junit.xml").read_bytes()).root) == 9


INSIDE = """
import os, pathlib, shutil

def test_init_is_the_first_process():
    assert "init" in pathlib.Path("/proc/1/cmdline").read_text()

def test_shared_memory_is_ample():
    assert shutil.disk_usage("/dev/shm").total >= 2**30

def test_variables():
    assert os.environ["SET"] == "it's $HOME"
    assert os.environ["MINE_TOKEN"] == "hush-" + "hush"
    assert "OTHER_TOKEN" not in os.environ
    assert os.environ["NVIDIA_VISIBLE_DEVICES"] == "void"

def test_workers():
    assert os.environ["PYTEST_XDIST_WORKER_COUNT"] == "2"

def test_files():
    assert pathlib.Path.cwd().name == "sub"
    assert not pathlib.Path("../ignored.txt").exists()
    assert pathlib.Path("/data/x.txt").read_text() == "mounted"
    assert not os.access("/data", os.W_OK)
    pathlib.Path("litter.txt").touch()

def test_fails():
    assert False

def test_deselected():
    assert False
"""


def test_the_container_matches_the_matrix_and_the_printed_command_reproduces_it(repo):
    repo.write("sub/test_inside.py", INSIDE)
    repo.write(".gitignore", "ignored.txt\nmy data,/")
    repo.write("ignored.txt", "")
    repo.write("my data,/x.txt", "mounted")
    repo.tables("""
        [[matrix]]
        name = "cell"
        workdir = "sub"
        workers = 2
        env = { SET = "it's $HOME" }
        pass-env = ["MINE_*"]
        mounts = ["my data,:/data:ro"]
    """)
    secrets = {"MINE_TOKEN": "hush-hush", "OTHER_TOKEN": "no"}
    repo.cli("run", "--", "-k", "not deselected", exits=1, **secrets)
    assert repo.results["cell"]["tests"] == {"passed": 5, "failed": 1, "errors": 0, "skipped": 0}

    line = repo.cli("command", "cell", "--", "-k", "not deselected", **secrets).stdout
    pasted = subprocess.run(["sh", "-c", line], cwd="/", env=os.environ | secrets, capture_output=True, check=False)
    assert pasted.returncode == 1, pasted
    by_hand = Report((repo.root / "reports/by-hand/cell/junit.xml").read_bytes(), ours=False)
    assert by_hand.outcomes == repo.junit("cell").outcomes
    assert "hush-hush" not in line
    assert not (repo.root / "sub/litter.txt").exists()
    assert not [path for path in repo.root.glob("reports/**/*.*") if b"hush-hush" in path.read_bytes()]


CACHES = """
import os, pathlib, pytest

@pytest.mark.parametrize("cache", ["HF_HOME", "TORCH_EXTENSIONS_DIR"])
def test_cache(cache):
    mark = pathlib.Path(os.environ[cache], os.environ["MARK"])
    if os.environ["STEP"] == "write":
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.touch()
    else:  # another cell may have had the first of the extensions' folders
        [found] = mark.parent.parent.glob("*/" + mark.name)
        found.unlink()
"""


def test_caches_outlive_the_container(repo, unique):
    repo.write("test_it.py", CACHES)
    repo.tables(f'[[matrix]]\nenv = {{ STEP = ["write", "read"], MARK = "{unique}" }}')
    for cell in ("STEP-write", "STEP-read"):
        repo.cli("run", cell)
        assert repo.results[cell]["tests"]["passed"] == 2


def test_without_its_gpu_a_cell_is_partial_and_strict_builds_nothing(repo, unique):
    repo.write("test_gpu.py", "import pytest\n@pytest.mark.gpus(1)\ndef test_gpu(): assert False")
    repo.tables('[[matrix]]\ngpus = 1\nwithout-gpu = "cpu"')
    assert "1 test skipped for lack of GPUs" in repo.cli("run").stdout
    assert repo.verdicts == {"gpus1": ("partial", "deviations")}
    assert repo.results["gpus1"]["deviations"] == [{"kind": "gpus", "wanted": "1", "got": "0"}]

    repo.tables(f'[[matrix]]\ngpus = 1\nwithout-gpu = "cpu"\nsetup = "echo {unique}"')
    assert "building" not in repo.cli("run", "--strict", exits=3).stderr
    assert repo.verdicts == {"gpus1": ("not-run", "no-gpu")}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_cancelling_removes_the_container_and_writes_the_reports(repo, unique, containers, number):
    repo.write(
        "test_it.py", "import time\ndef test_ok(): pass\ndef test_waits(): print('now waiting'); time.sleep(600)"
    )
    repo.tables(f'[[matrix]]\nname = "{unique}"\npytest-args = "-s"\nenv = {{ N = [1, 2] }}')
    process = repo.start("run", "--jobs", "1")
    while not any("now waiting" in path.read_text() for path in repo.root.glob("reports/cells/*/log.txt")):
        assert process.poll() is None, process.communicate()
        time.sleep(0.1)
    process.send_signal(number)
    process.communicate(timeout=60)
    assert process.returncode == 130
    assert set(repo.verdicts.values()) == {("not-run", "cancelled")}
    assert sum(cell["tests"]["passed"] for cell in repo.results.values()) == 1
    assert [containers(cell) for cell in repo.results] == [[], []]


def test_a_terminal_shows_the_test_that_is_running(repo):
    repo.write("test_it.py", "import time\ndef test_slow(): time.sleep(1.5)")
    repo.tables("[[matrix]]")
    screen, terminal = pty.openpty()
    env = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen([*repo.command, "run"], cwd=repo.root, env=env, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        shown = b""
        with os.fdopen(screen, "rb", buffering=0) as reader, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while chunk := reader.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert b"1/1 test_it.py::test_slow" in shown
