"""What is submitted, and the commands beside `run`."""

import json
import re
import subprocess

from dlc_matrix.runtimes.apptainer.images import get_default_directory
from support.cluster import until
from support.processes import running
from support.slurm import ask, list_jobs, on_node


def describe(job):
    return dict(re.findall(r"(\S+?)=(\S*)", ask("scontrol", "show", "job", job)))


def test_the_job_has_the_settings_and_no_secret_and_text_stays_text(waiting, shared, unique):
    secret, text = f"secret-{unique}", f"""a "b" 'c' \\ $(touch {shared}/ran) `touch {shared}/ran` #d %j"""
    images = shared / "my 'images' $HOME %j #1"
    images.symlink_to(get_default_directory())
    tables = f"""
        [[matrix]]
        name = "settings"
        pass-env = "TOKEN"
        before = "echo token is $TOKEN"
        memory = "1g"
        timeout = "30m"
        [matrix.slurm]
        partition = "scavenger"
        account = "lab"
        constraint = "fast"
        cpus = 2
        options = ["--nice", "10", {json.dumps("--comment=" + text)}]
        images = "{images}"
    """
    waiting.tables(tables)
    process = waiting.launch(TOKEN=secret, SBATCH_PARTITION="short", SBATCH_TIMELIMIT="1", SQUEUE_STATES="failed")
    job = waiting.job("settings", process)
    wanted = {"Partition": "scavenger", "Account": "lab", "Features": "fast", "CPUs/Task": "2", "Nice": "10"}
    assert describe(job).items() >= {**wanted, "MinMemoryNode": "1G", "TimeLimit": "00:33:00"}.items()
    assert ask("squeue", "--noheader", f"--jobs={job}", "--format=%k") == text
    # The controller stores each job's script and environment.
    stored = on_node(f"cat /var/spool/slurmctld/hash.*/job.{job}/* | tr -cd '[:print:]'")
    assert "dlc-matrix-settings" in stored
    assert "PATH=" in stored
    assert secret not in stored
    assert not running(secret)
    [directory] = images.glob("*/jobs/settings-*")
    assert not [path for path in directory.glob("cell/harness/*.json") if secret in path.read_text()]
    assert directory.parents[1].stat().st_mode & 0o077 == 0
    waiting.go()
    waiting.finish(process, 0)
    assert "token is ***" in waiting.log("settings")
    assert not (shared / "ran").exists()


def test_a_pending_job_says_why_and_its_wait_is_not_the_cells_time(repo):
    repo.tables('[[matrix]]\nname = "held"\ntimeout = "10s"\nslurm.options = "--begin=now+15"')
    process = repo.launch()
    until(lambda: "waiting: its start time has not come (BeginTime)" in repo.printed("held"), process)
    repo.finish(process, 0)
    assert repo.results["held"]["seconds"] < 10


def test_a_job_that_can_never_start_says_why(repo):
    tables = """
        [[matrix]]
        name = "refused-partition"
        slurm.partition = "absent"
        [[matrix]]
        name = "refused-option"
        slurm.options = "--no-such-option"
        [[matrix]]
        name = "refused-memory"
        memory = "900g"
        [[matrix]]
        name = "refused-feature"
        slurm.constraint = "absent"
        [[matrix]]
        name = "refused-time"
        slurm.partition = "short"
        timeout = "1h"
    """
    repo.run(tables, exits=3)
    reasons = {cell.removeprefix("refused-"): result["reason"] for cell, result in repo.results.items()}
    assert [reason["code"] for reason in reasons.values()] == ["cluster-refused"] * 2 + ["unschedulable"] * 3
    assert "set slurm.partition to one of main, scavenger, short and urgent" in reasons["partition"]["message"]
    assert "--no-such-option" in reasons["option"]["message"]
    assert "the cell's timeout" in reasons["time"]["message"]
    assert not list_jobs("refused")


def test_a_directory_that_the_node_lacks_is_named(repo, tmp_path):
    (tmp_path / "local").symlink_to(get_default_directory())
    repo.run(f'[[matrix]]\nname = "unshared"\nslurm.images = "{tmp_path}/local"', exits=3)
    assert repo.verdicts == {"unshared": ("not-run", "job-lost")}
    assert "set slurm.images" in repo.results["unshared"]["reason"]["message"]


OFFLINE = """
import os, socket, own, six

def test_it():
    assert (socket.gethostname(), socket.if_nameindex()) == ("node1", [(1, "lo")])
    assert six.__version__ == os.environ["DLC_MATRIX_CELL"].removeprefix("six")
    assert "PLAIN" not in os.environ
"""


def test_without_an_image_a_virtual_environment_is_the_substitute(repo, no_engine, shared):
    repo.write("pyproject.toml", '[project]\nname = "own"\nversion = "1"')
    repo.write("src/own/__init__.py", "")
    repo.write("test_it.py", OFFLINE)
    repo.defaults = f'project = "."\nslurm.images = "{shared}"\nsubstitutes = true'
    tables = '[[matrix]]\npackages.six = ["1.16.0", "1.17.0"]'
    repo.run(tables, "--strict", exits=3, **no_engine)
    assert set(repo.verdicts.values()) == {("not-run", "no-image")}
    repo.run(tables, PLAIN="leaked", **no_engine)
    assert set(repo.verdicts.values()) == {("partial", "deviations")}
    assert repo.results["six1.16.0"]["deviations"] == [{"kind": "runtime", "wanted": "apptainer", "got": "venv"}]

    repo.write("test_it.py", OFFLINE.replace("six.__version__ == os", 'six.__version__ < "1.17" or "" == os'))
    search = ("--package", "six", "--good", "1.16.0", "--runtime", "slurm")
    assert "six 1.17.0 is the first bad release" in repo.cli("bisect", "six1.17.0", *search, **no_engine).stdout


def test_slurm_accepts_the_scripts_that_manifests_prints(repo):
    repo.tables('[[matrix]]\nname = "printed"\ngpus = 2\ngpu-model = ["T4", "A100"]\npass-env = "TOKEN"')
    printed = repo.cli("manifests", "--runtime", "slurm", TOKEN="hush-hush").stdout
    assert re.findall("--gres=(.*)", printed) == ["gpu:t4:2", "gpu:a100:2"]
    assert "hush-hush" not in printed
    for script in printed.split("#!/bin/sh")[1:]:
        subprocess.run(["sbatch", "--test-only"], input="#!/bin/sh" + script, text=True, check=True)
    assert not list_jobs("printed", "all")


def test_doctor_asks_slurm_about_each_kind_of_job(repo):
    def examine(tables, exits):
        repo.tables(tables)
        found = repo.cli("doctor", "--runtime", "slurm", "--json", exits=exits).stdout
        return {finding["check"]: finding for finding in json.loads(found)["checks"]}

    found = examine("[[matrix]]\ngpus = [0, 1]", 0)
    assert found["cluster"]["message"].endswith("with 1 node and 4 GPUs")
    assert found["jobs"]["message"] == "Slurm accepts the matrix's 2 kinds of job"
    assert found["gpus"]["level"] == "unchecked"
    assert "no node can run the job" in examine("[[matrix]]\nslurm.cpus = 999", 3)["jobs"]["message"]
