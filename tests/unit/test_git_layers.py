"""Checks out the source of a package that comes from a git repository."""

import subprocess

import pytest

from dlc_matrix.host.network import Network
from dlc_matrix.images.layer_build import write_context
from dlc_matrix.images.layers import CHECKOUT, Layer
from dlc_matrix.util.concurrency import Cancellation
from dlc_matrix.util.git_source import GitSource


def git(directory, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", *arguments]
    return subprocess.run(command, cwd=directory, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """Serves ssh:// addresses from this machine, and refuses the sixth connection so that a loop cannot run away."""
    script = tmp_path / "ssh"
    script.write_text(f'echo >> {tmp_path}/connections; [ $(wc -l < {tmp_path}/connections) -le 5 ] && exec sh -c "$2"')
    monkeypatch.setenv("GIT_SSH_COMMAND", f"sh {script}")
    monkeypatch.setenv("GIT_SSH_VARIANT", "simple")
    return lambda: len((tmp_path / "connections").read_text())


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("allows_filters", ["true", "false"])
def test_a_shallow_or_complete_repository_is_cloned_with_a_few_connections(tmp_path, remote, depth, allows_filters):
    git(tmp_path, "init", "full")
    for number in range(3):
        (tmp_path / "full/version.txt").write_text(str(number))
        git(tmp_path / "full", "add", ".")
        git(tmp_path / "full", "commit", "-m", str(number))
    git(tmp_path / "full", "tag", "v2")
    served = tmp_path / "served"
    git(tmp_path, "clone", f"--depth={depth}", (tmp_path / "full").as_uri(), served)
    git(served, "config", "uploadpack.allowFilter", allows_filters)
    git(served, "config", "uploadpack.allowAnySHA1InWant", "true")

    for name, address in (("remote", f"ssh://localhost{served}"), ("local", served.as_uri())):
        layer = Layer("source", "package", "source", clone=GitSource(address, git(served, "rev-parse", "HEAD")))
        write_context(layer, tmp_path / name, Network.from_environment(tmp_path), Cancellation(), print)
        assert remote() <= 4
        assert (tmp_path / name / CHECKOUT / "version.txt").read_text() == "2"
        assert git(tmp_path / name / CHECKOUT, "describe", "--tags") == "v2"
