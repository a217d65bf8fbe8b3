"""The launcher that the other tests rely on."""

import time
from pathlib import Path

import pytest

from kit import launch

LAUNCHER = "setsid sleep 600 & echo $!; wait"


def alive(pid):
    try:
        return Path("/proc", pid, "stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_a_timeout_fails_and_ends_every_rank(tmp_path, capsys):
    with pytest.raises(launch.TimedOut):
        launch.run_together([(["sh", "-c", LAUNCHER], {})], cwd=tmp_path, seconds=2)
    [rank] = capsys.readouterr().out.split()
    deadline = time.monotonic() + 10
    while alive(rank) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not alive(rank)


def test_one_failed_rank_ends_the_others(tmp_path):
    assert launch.run_together([(["sleep", "600"], {}), (["sh", "-c", "exit 3"], {})], cwd=tmp_path).code == 3
