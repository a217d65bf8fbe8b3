"""Runs Slurm's commands. Their plain output is read, because --json needs a plugin and changes between releases."""

import os
import re
import shutil
import subprocess
from collections.abc import Mapping

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.launching import build_launch_environment

_TIMEOUT_SECONDS = 120
# How the commands find their cluster and log in to it. Variables such as SQUEUE_STATES would change their answers.
_CONNECTION_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET", "KRB5CCNAME")
_NO_ANSWER = re.compile(
    "unable to contact slurm controller|socket timed out|zero bytes were transmitted|connection refused|munge"
    "|configuration source|unable to process configuration|standby mode|rate limit exceeded",
    re.I,
)
_IMPOSSIBLE = re.compile(
    "node configuration is not available|invalid generic resource|invalid feature|can not be satisfied"
    "|time limit is invalid|more processors requested",
    re.I,
)


def find_program(name: str) -> str:
    if not (program := shutil.which(name)):
        raise HostError(ReasonCode.NO_CLUSTER, f"there is no {name} on PATH; run this on a login node of the cluster")
    return program


def build_environment() -> dict[str, str]:
    """A job inherits the environment of sbatch, and the controller stores it, so it must have no secret."""
    connection = {name: os.environ[name] for name in _CONNECTION_VARIABLES if name in os.environ}
    return {**build_launch_environment(), **connection}


def run(name: str, *arguments: str, stdin: str = "", variables: Mapping[str, str] = {}) -> str:
    """Return the command's output. It is not stopped by Ctrl-C, which it may be serving."""
    try:
        finished = subprocess.run(
            [find_program(name), *arguments],
            env={**build_environment(), **variables},
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_TIMEOUT_SECONDS,
            check=False,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        message = f"{name} did not answer within {_TIMEOUT_SECONDS}s; check `scontrol ping`"
        raise HostError(ReasonCode.NO_CLUSTER, message) from None
    if finished.returncode:
        raise classify_error(finished.stderr)
    return finished.stdout


def classify_error(output: str) -> HostError:
    lines = [re.sub(r"^s\w+: (error|fatal): |Batch job submission failed: ", "", line) for line in output.splitlines()]
    lines = [line.removeprefix("allocation failure: ").strip() for line in lines if line.strip()]
    said = ". ".join(dict.fromkeys(lines[-4:])).replace("; ", ", ")
    if _NO_ANSWER.search(output):
        return HostError(ReasonCode.NO_CLUSTER, f"Slurm's controller does not answer ({said}); check `scontrol ping`")
    if _IMPOSSIBLE.search(output):
        fix = "check slurm.partition, and the cell's gpus, memory, timeout and other slurm settings"
        return HostError(ReasonCode.UNSCHEDULABLE, f"no node can run the job ({said}); {fix}")
    return HostError(ReasonCode.CLUSTER_REFUSED, f"Slurm refused the request ({said}); check the slurm table")
