"""Runs that share an engine's GPUs, and secrets in containers."""

import pytest

from dlc_matrix.runtimes.base import GpuTaken
from dlc_matrix.runtimes.container import CellContainer
from dlc_matrix.runtimes.docker import created
from dlc_matrix.runtimes.gpu_probe import run_nvidia_smi
from dlc_matrix.runtimes.payload import Variables
from dlc_matrix.scheduling.gpus import discover_gpus
from dlc_matrix.util.concurrency import Cancellation
from support.index import Index


def holding(engine, image, *uuids):
    return created(engine, CellContainer(image, "python", uuids, Variables({}, ()), (), 2**30, None), "holder")


def test_a_gpu_that_a_container_holds_is_not_assigned_although_its_lease_is_free(repo, engine, base, gpus):
    first, second = gpus(2)
    repo.tables("[[matrix]]\ngpus = 1")
    with holding(engine, base, first):
        repo.cli("run", exits=3)  # the engine itself has no GPU
        with pytest.raises(GpuTaken), holding(engine, base, second, first):
            pass
    [card] = repo.results["gpus1"]["gpus"]
    assert second in card
    assert "failed for this cell" not in (repo.root / "reports/results.json").read_text()


def test_the_probe_finds_no_gpus_on_an_engine_without_the_toolkit(engine, built, monkeypatch):
    if engine.info.lists_nvidia_support:
        pytest.skip("this engine has NVIDIA's toolkit")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    assert discover_gpus(lambda words: run_nvidia_smi(engine, Cancellation(), words)) == ()
    assert engine.api.containers(all=True, filters={"label": "dlc-matrix.cell=gpus"}) == []


LEAKY = """
import os, pytest

@pytest.mark.parametrize("token", [os.environ["MY_TOKEN"]])
def test_leaks(token):
    print(token, os.environ["MY_FLAG"])
    assert token == "other"
"""


def test_a_secret_that_a_test_prints_is_in_no_report(repo, unique):
    repo.write("test_it.py", LEAKY)
    repo.tables('[[matrix]]\npass-env = "MY_*"\ninstall = "env"')
    with Index(login=f"me:p{unique}") as private:
        finished = repo.cli("run", exits=1, UV_INDEX=private.url, MY_TOKEN=f"t{unique * 5}", MY_FLAG="yes")
    written = [path.read_text() for path in repo.root.glob("reports/**/*.*") if path.is_file()]
    assert unique not in "".join([*written, finished.stdout, finished.stderr, repo.lock_text])
    assert "**** yes" in repo.log("default")
    assert "me:****@" in repo.log("default")
