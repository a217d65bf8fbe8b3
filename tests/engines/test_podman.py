import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from dlc_matrix.engines.podman_cli import start_service
from dlc_matrix.images.inspection import run_shell_script
from dlc_matrix.util.concurrency import Cancellation
from support.engine import TEST_ENGINE
from support.processes import running

pytestmark = pytest.mark.skipif(TEST_ENGINE not in ("podman", "podman-4"), reason="needs this user's own Podman")


def test_podman_is_chosen_when_docker_is_not_installed(repo, tmp_path):
    (tmp_path / "bin").mkdir()
    for program in ("podman", "git", "rm"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    repo.tables('[[matrix]]\nname = "a"')
    repo.in_process = False
    repo.cli("run", "--strict", PATH=str(tmp_path / "bin"))
    assert (repo.results["a"]["runtime"], repo.results["a"]["status"]) == ("podman", "passed")


def test_docker_host_may_lead_to_podman(repo, unique):
    repo.tables(f'[[matrix]]\nsetup = "echo {unique} > /made"\ncommand = "grep {unique} /made"')
    repo.cli("run", "--runtime", "docker", DOCKER_HOST=start_service())


def test_the_service_ends_with_its_process_even_if_that_is_killed():
    script = "from dlc_matrix.engines.podman_cli import *; print(start_service(), flush=True); time.sleep(600)"
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True) as process:
        directory = Path(process.stdout.readline().strip().removeprefix("unix://")).parent
        assert running(str(directory))
        process.kill()
    deadline = time.monotonic() + 30
    while (directory.exists() or running(str(directory))) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not directory.exists()
    assert not running(str(directory))


def test_a_container_may_have_as_many_threads_as_on_docker(engine, base):
    script = "cat /sys/fs/cgroup/pids.max /sys/fs/cgroup/pids/pids.max"  # for each version of cgroups
    assert run_shell_script(engine, base, base, [script], Cancellation())[0] == "max\n"
