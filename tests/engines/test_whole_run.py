"""A real torch cell, the limits of a container, and then `clean`, which must come last."""

import os
import signal
import subprocess

import pytest

from support.engine import CONTAINER, TEST_ENGINE

TRAINING = """
import torch

def test_a_line_is_fitted(record_metric):
    torch.manual_seed(0)
    inputs = torch.randn(64, 1)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, 3 * inputs), 16, num_workers=1)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(8):
        for batch, wanted in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(batch), wanted).backward()
            optimizer.step()
    record_metric("slope", model.weight.item())
"""


def test_a_memory_limit_is_enforced_or_refused(repo, engine):
    repo.write("test_it.py", "def test_it(): b'x' * 2**30")
    repo.tables('[[matrix]]\nname = "a"\nmemory = "200m"')
    # Rootless engines can limit memory only with cgroup v2 and systemd.
    if engine.api.info()["MemoryLimit"] and not engine.info.is_rootless:
        repo.cli("run", exits=1)
        # Podman 4 does not report that the kernel killed a process for its memory.
        assert repo.verdicts["a"] == ("crashed", "crashed" if TEST_ENGINE == "podman-4" else "out-of-memory")
    else:
        assert "memory limit" in repo.cli("run", exits=3).stdout


def test_a_torch_cell_trains_a_model(repo):
    repo.write("test_it.py", TRAINING)
    # This is the last release whose wheel on PyPI does not bring gigabytes of NVIDIA's packages.
    repo.tables('[[matrix]]\npython = "3.10"\ntorch = "1.12.1"\ngpus = 0')
    repo.cli("run", "--strict")
    [result] = repo.results.values()
    assert (result["status"], result["runtime"]) == ("passed", CONTAINER)
    assert result["metrics"][0]["value"] == pytest.approx(3, abs=0.01)


def test_clean_removes_only_our_images_and_build_contexts(repo, built, engine, base, client, tmp_path):
    context = tmp_path / "foreign"
    context.mkdir()
    (context / "data").write_bytes(b"x" * 3_000_000)
    (context / "Dockerfile").write_text("FROM scratch\nCOPY data /data\n")
    client("build", "--tag", "foreign:1", context)
    client("tag", base, "kept:1")
    if CONTAINER == "podman":  # A build that is killed outright leaves its container.
        (context / "Dockerfile").write_text(f"FROM {built.image}\nRUN echo running; sleep 1\n")
        command = ["podman", "build", "--layers=false", "--network=host", context]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as build:
            assert "running\n" in build.stdout
            os.killpg(build.pid, signal.SIGKILL)
        assert "working-container" in client("ps", "--all", "--external")
    finished = repo.cli("clean", DLC_MATRIX_CACHE=tmp_path / "cache")
    assert "kept" not in finished.stderr
    assert engine.list_images("dlc-matrix") == []
    assert engine.list_volumes() == []
    assert engine.inspect_image("foreign:1")
    if CONTAINER == "docker":
        cache = engine.api.df()["BuildCache"]
        contexts = [record["Size"] // 10**6 for record in cache if record["Type"] == "source.local"]
        assert [megabytes for megabytes in contexts if megabytes] == [3]
        assert not [record for record in cache if "/opt/conda" in record["Description"]]
    client("tag", "kept:1", base)
