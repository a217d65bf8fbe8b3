"""Slurm hands out four GPUs that the node does not have. The tests install a simulated driver there."""

import itertools
import json
import shutil

import pytest

from support.gpus import fake_driver, fake_nvidia_smi
from support.slurm import on_node

pytestmark = pytest.mark.usefixtures("nothing_left_behind")

NAMES = ["NVIDIA A100-SXM4-80GB"] * 2 + ["Tesla T4"] * 2
# It asks the driver which GPUs it has, and holds them for a moment.
HOLDS = """
import json, os, subprocess, sys, time

def test_it():
    started = time.time()
    cards = subprocess.check_output([sys.executable, "-m", "dlc_matrix_incell.gpu_check", "--list"], text=True).split()
    time.sleep(0.3)
    with open(os.environ["DLC_MATRIX_ARTIFACTS"] + "/held.json", "w") as file:
        json.dump([cards, started, time.time()], file)
"""


@pytest.fixture
def install_driver(shared):
    """A function that installs the driver's files where `apptainer --nv` finds them, and returns the GPUs' UUIDs."""

    def install(names=NAMES, working=4):
        uuids = fake_nvidia_smi(shared, 4, names=names, compute_cap="7.5")
        fake_driver(shared, uuids[:working])
        on_node(f"cp {shared}/libcuda.so.1 /usr/lib; ldconfig; cp {shared}/nvidia-smi /usr/bin")
        on_node("sed -i '1c#!/usr/bin/env python3' /usr/bin/nvidia-smi")
        return uuids

    yield install
    on_node("rm /usr/lib/libcuda.so.1 /usr/bin/nvidia-smi; ldconfig")


def read_held(repo, cell):
    return json.loads((repo.root / "reports/cells" / cell / "artifacts/held.json").read_text())


def test_forty_cells_share_four_gpus_and_never_one_card(repo, install_driver, tmp_path, gpus):
    uuids = install_driver()
    gpus(2)  # the login node's own, which have the same indexes
    calls, spy = tmp_path / "calls", tmp_path / "bin/squeue"
    spy.write_text(f'#!/bin/sh\ndate +%s.%N >>{calls}\nexec {shutil.which("squeue")} "$@"\n')
    spy.chmod(0o755)
    repo.write("test_it.py", HOLDS)
    repo.run(f"[[matrix]]\ngpus = 1\nenv.N = {list(range(36))}\n[[matrix]]\ngpus = 2\nenv.N = {list(range(36, 40))}")
    polls = list(map(float, calls.read_text().split()))
    spy.unlink()

    assert list(repo.verdicts.values()) == [("passed", "passed")] * 40
    held = [read_held(repo, cell) for cell in repo.results]
    assert sorted(len(cards) for cards, _, _ in held) == [1] * 36 + [2] * 4
    assert {card for cards, _, _ in held for card in cards} == set(uuids)
    together = [(a[0], b[0]) for a, b in itertools.combinations(held, 2) if a[1] < b[2] and b[1] < a[2]]
    assert together
    assert not [pair for pair in together if set(pair[0]) & set(pair[1])]
    assert len(polls) <= polls[-1] - polls[0] + 2  # all jobs share one call a second


def test_a_cell_gets_its_model_and_count(repo, install_driver):
    uuids = install_driver()
    repo.write("test_it.py", HOLDS)
    repo.write("none.py", "import os\ndef test_it(): assert os.environ['CUDA_VISIBLE_DEVICES'] == ''")
    tables = """
        [[matrix]]
        gpus = 2
        gpu-model = ["T4", "A100", "H100"]
        [[matrix]]
        gpus = ["all", 5]
        [[matrix]]
        name = "none"
        tests = "none.py"
    """
    repo.run(tables, exits=3)
    t4, a100, h100, every, five, none = repo.results
    assert [read_held(repo, cell)[0] for cell in (t4, a100, every)] == [uuids[2:], uuids[:2], uuids]
    assert [repo.verdicts[cell][1] for cell in (h100, five, none)] == ["no-gpu", "no-gpu", "passed"]
    assert "Tesla T4" in json.dumps(repo.results[t4]["gpus"])


def test_a_node_whose_gpus_are_not_as_declared_runs_nothing(repo, install_driver):
    install_driver(NAMES[::-1], working=2)
    repo.run('[[matrix]]\ngpus = 1\ngpu-model = ["A100", "T4"]', exits=3)
    mislabelled, missing = (result["reason"] for result in repo.results.values())
    assert (mislabelled["code"], missing["code"]) == ("no-gpu", "gpu-unusable")
    assert "node1 gave a Tesla T4, which is no A100" in mislabelled["message"]
    assert "--exclude=node1" in missing["message"]
