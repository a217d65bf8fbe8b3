"""The parts of the Slurm runtime that need no cluster, including what only other clusters would answer."""

import pytest

from dlc_matrix.errors import HostError, UsageError
from dlc_matrix.runtimes.base import WorkerLost
from dlc_matrix.runtimes.slurm import commands, script, states
from dlc_matrix.runtimes.slurm.placement import choose_minutes, choose_placement, parse_nodes
from support.matrices import only_cell

NODES = parse_nodes("""\
cpu1|main*|2-00:00:00|(null)|(null)
big1|gpu|4:00:00|gpu:nvidia_a100-sxm4-80gb:8(S:0,1),shard:16(S:0,1)|ib
mig1|gpu|4:00:00|gpu:a100_1g.10gb:14(S:0)|(null)
old1|old|30:00|gpu:4|v100,avx2
any1|any|infinite|gpu:no_consume:2|(null)
""")


def list_requests(settings):
    cell = only_cell(settings)
    return " ".join(script.list_requests(cell, choose_placement(cell, NODES)[0], choose_minutes(cell, NODES))[2:])


@pytest.mark.parametrize(
    ("settings", "requests"),
    [
        ("gpus = 0\nmemory = '1500m'", "--mem=1500M --time=63"),
        ("gpus = 2", "--time=63 --gres=gpu:2"),
        ("gpus = 1\ngpu-model = 'A100'", "--time=63 --gres=gpu:nvidia_a100-sxm4-80gb:1"),
        ("gpus = 'all'\nslurm.partition = 'any'", "--partition=any --time=63 --gres=gpu:2"),
        ("gpus = 1\ngpu-model = 'V100'\nslurm.constraint = 'a|b'", "--constraint=(v100)&(a|b) --time=63 --gres=gpu:1"),
        ("gpus = 1\nslurm.options = '--gres tmp:9G -t 5'", "--time=63 -t5 --gres=gpu:1,tmp:9G"),
        ("gpus = 1\ngpu-model = 'H100'\nwithout-gpu = 'cpu'", "--time=63"),
    ],
)
def test_what_a_cell_requests(settings, requests):
    assert list_requests(f"timeout = '1h'\n{settings}") == requests


def test_a_variable_of_sbatch_only_fills_a_gap(monkeypatch):
    for name in ("SBATCH_ACCOUNT", "SBATCH_PARTITION", "SBATCH_QOS", "SBATCH_ARRAY_INX"):
        monkeypatch.setenv(name, "site")
    assert script.select_variables(["--partition=gpu", "-Alab"]) == {"SBATCH_QOS": "site"}


def test_a_timeout_that_fits_the_partition_is_not_pushed_over_its_limit():
    assert "--time=30" in list_requests("timeout = '30m'\nslurm.partition = 'old'")


@pytest.mark.parametrize(
    "options",
    ['"--out=x"', '"-N2"', '"--gres=tmp:1,gpu:1"', '"--export ALL"', '["--comment=a\\nrm x"]', '"word"', '[""]'],
)
def test_options_that_would_break_the_job_are_refused(options):
    with pytest.raises(UsageError, match="options"):
        only_cell(f"slurm.options = {options}")


@pytest.mark.parametrize(
    ("last_words", "exit_code", "state"),
    [
        ("", 0, "COMPLETED"),
        ("", 1, "FAILED"),
        ("", None, states.VANISHED),
        ("error: Detected 1 oom-kill event(s) in StepId=7.batch.", 1, "OUT_OF_MEMORY"),
        ("error: Detected 1 oom_kill event in StepId=7.batch.", 1, "OUT_OF_MEMORY"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO TIME LIMIT ***", None, "TIMEOUT"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 DUE TO PREEMPTION ***", None, "PREEMPTED"),
        ("error: *** JOB 7 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***", None, "CANCELLED"),
    ],
)
def test_the_state_of_a_job_that_slurm_has_forgotten(last_words, exit_code, state):
    assert states.infer_state(last_words, exit_code) == state


@pytest.mark.parametrize("state", sorted(states.FINAL_STATES - set(states.ENDED_BY_CELL)))
def test_no_other_end_is_left_to_the_cells_own_files(state):
    with pytest.raises(HostError if state in ("CANCELLED", "DEADLINE") else WorkerLost):
        states.require_undisturbed(state, started=True)


def test_a_limit_on_one_job_is_final_and_a_limit_on_all_jobs_is_waited_out():
    assert states.explain_wait("PENDING", "QOSMaxGRESPerUser") == "QOSMaxGRESPerUser"
    with pytest.raises(HostError, match="lower the cell's timeout"):
        states.explain_wait("PENDING", "QOSMaxWallDurationPerJobLimit")


def test_a_machine_without_slurm_runs_nothing(project, only_this_index, monkeypatch):
    monkeypatch.setattr(commands.shutil, "which", lambda name, *_, **__: None)
    project.matrix('[[matrix]]\nname = "a"')
    assert "login node" in project.cli("run", "--runtime", "slurm", exits=3).stdout
    assert project.verdicts == {"a": ("not-run", "no-cluster")}
