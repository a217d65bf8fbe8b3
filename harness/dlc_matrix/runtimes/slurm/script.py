"""Writes a cell's job script. Every value in it is quoted, for sbatch or for the shell, and none is a secret."""

import math
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from dlc_matrix.matrix.cell import Cell
from dlc_matrix.runtimes.base import Placement
from dlc_matrix.runtimes.launching import SCRATCH_VARIABLES
from dlc_matrix.runtimes.slurm.directories import EXIT_CODE, PRINTED, RELAYED, SLURM_OUTPUT, get_job_name
from dlc_matrix.runtimes.slurm.placement import FEATURES, GPU_TYPE

# The settings that a user or a site may give as variables, and the options that set the same.
_DEFAULTED = {
    "SBATCH_ACCOUNT": ("--account=", "-A"),
    "SBATCH_PARTITION": ("--partition=",),
    "SBATCH_QOS": ("--qos=", "-q"),
    "SBATCH_CONSTRAINT": ("--constraint=", "-C"),
    "SBATCH_RESERVATION": ("--reservation=",),
    "SBATCH_WCKEY": ("--wckey=",),
}

_BODY = """\
cd {directory} || exit
# The cell's files can be used only once.
mkdir claimed || exit
# Sockets and open files that are deleted need the node's own disk.
scratch=$(mktemp -d) || exit
trap 'rm -rf "$scratch"' EXIT
trap 'exit 143' TERM
export {scratch_variables}

{command} "${{CUDA_VISIBLE_DEVICES-}}" >{printed} 2>{relayed}
code=$?
echo $code >{exit_code}
exit $code
"""


def list_requests(cell: Cell, placement: Placement, minutes: int) -> list[str]:
    """Return the options that say what the job needs. sbatch takes the last of two, so the user's follow ours."""
    table, memory = cell.settings.slurm, cell.settings.memory
    features = "|".join(placement.labels.get(FEATURES, ()))
    constraint = f"({features})&({table.constraint})" if features and table.constraint else features or table.constraint
    named = {
        "partition": table.partition,
        "account": table.account,
        "qos": table.qos,
        "constraint": constraint,
        "cpus-per-task": table.cpus,
        "mem": memory and f"{math.ceil(memory / 2**20)}M",
        "time": minutes,
    }
    options = ["--nodes=1", "--ntasks=1", *(f"--{name}={value}" for name, value in named.items() if value)]
    options += [option for option in table.options if not option.startswith("--gres=")]
    resources = [option.removeprefix("--gres=") for option in table.options if option.startswith("--gres=")]
    if placement.gpus:
        resources.insert(0, ":".join(["gpu", *placement.labels.get(GPU_TYPE, ()), str(placement.gpus)]))
    return [*options, f"--gres={','.join(resources)}"] if resources else options


def select_variables(requests: Sequence[str]) -> dict[str, str]:
    """Return the caller's SBATCH_ variables that only fill a gap. sbatch would let them override the script."""
    names = [name for name, options in _DEFAULTED.items() if not any(given.startswith(options) for given in requests)]
    return {name: os.environ[name] for name in names if name in os.environ}


def render_script(requests: Sequence[str], directory: Path, command: Sequence[str]) -> str:
    options = [
        f"--job-name={get_job_name(directory)}",
        *requests,
        "--no-requeue",
        f"--chdir={directory}",
        f"--output={str(directory / SLURM_OUTPUT).replace('%', '%%')}",
    ]
    body = _BODY.format(
        directory=shlex.quote(str(directory)),
        scratch_variables=" ".join(f'{name}="$scratch"' for name in SCRATCH_VARIABLES),
        command=shlex.join(command),
        printed=PRINTED,
        relayed=RELAYED,
        exit_code=EXIT_CODE,
    )
    return "\n".join(["#!/bin/sh", *(f"#SBATCH {_quote_directive(option)}" for option in options), "", body])


def _quote_directive(option: str) -> str:
    """sbatch reads its directives itself. It expands nothing, and a backslash escapes even inside quotes."""
    if re.search(r"[\r\n]", option):
        raise ValueError(f"an option of sbatch must be one line: {option!r}")
    return option if re.fullmatch(r"[\w=:,./@%+-]+", option) else '"' + re.sub(r'(["\\])', r"\\\1", option) + '"'
