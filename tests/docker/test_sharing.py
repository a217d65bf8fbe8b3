"""Runs that share an engine, a reports folder or a secret."""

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


def test_a_card_that_a_container_holds_is_not_given_out_although_its_lease_is_free(repo, engine, base, gpus):
    first, second = gpus(2)
    repo.tables("[[matrix]]\ngpus = 1")
    with holding(engine, base, first):
        repo.cli("run", exits=3)  # this engine then has no card to give
        with pytest.raises(GpuTaken), holding(engine, base, second, first):
            pass
    [card] = repo.results["gpus1"]["gpus"]
    assert second in card


def test_the_probe_finds_no_cards_on_an_engine_without_the_toolkit(engine, built, monkeypatch):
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


@pytest.mark.slow
def test_resume_runs_only_what_has_not_passed_on_the_same_inputs(repo):
    repo.write(
        "test_it.py",
        """
        import os, pathlib, uuid
        def test_it():
            pathlib.Path(os.environ["DLC_MATRIX_ARTIFACTS"], "id").write_text(uuid.uuid4().hex)
            assert os.environ["N"] == "1" or "FIXED" in os.environ
        """,
    )
    table = '[[matrix]]\nenv = { N = [1, 2] }\npass-env = "FIXED"\n'
    repo.tables(table)

    def reused(*words, **options):
        finished = repo.cli("run", "--resume", "--jobs", "2", *words, **options)
        found = [name for name, result in repo.results.items() if result["reused"]]
        assert finished.stdout.count("(reused)") == len(found)
        return found

    assert reused(exits=1) == []
    artifact = repo.root / "reports/cells/N-1/artifacts/id"
    first = artifact.read_text()
    repo.tables(table + '[[matrix]]\nname = "other"\ndefault = false')
    assert reused(FIXED="1") == ["N-1"]
    assert (artifact.read_text(), repo.junit("N-1").outcomes) == (first, {"test_it::test_it": "passed"})
    assert repo.junit("N-1").properties["dlc-matrix.reused"] == "true"
    assert reused("N-2") == ["N-2"]
    assert reused() == ["N-1", "N-2"]
    assert sorted(path.name for path in (repo.root / "reports").glob(".*")) == [".gitignore"]
    assert reused("N-1", "--", "-v") == []
    repo.write("new.py", "")
    assert reused("N-1", "--", "-v") == []
    repo.tables(table + 'timeout = "5m"')
    assert reused("N-1", "--", "-v") == []


@pytest.mark.slow
def test_the_longest_cell_starts_first(repo):
    repo.tables("[[matrix]]\nenv = { N = [0, 0.01, 0.02, 0.03, 3] }\ncommand = 'sleep $N'")
    for expected in (False, True):
        started = [line for line in repo.cli("run", "--jobs", "2").stderr.splitlines() if line.startswith("testing")]
        assert ("testing N-3" in started[:2]) is expected
