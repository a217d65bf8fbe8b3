"""Checks the GPUs that a job found on its node. The node's description in Slurm may be wrong."""

import subprocess
from collections.abc import Mapping
from typing import Any

from dlc_matrix.errors import HostError
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Job
from dlc_matrix.scheduling.gpus import Gpu, matches_model, query_gpus
from dlc_matrix.scheduling.suitability import find_suitable_gpus
from dlc_matrix.util.text import pluralize


def read_gpus(job: Job, node: str, found: Mapping[str, Any]) -> tuple[Gpu, ...]:
    """`found` is what `incell/launcher.py` reported. Raise HostError unless the cell can use these GPUs."""
    cell, count = job.cell, job.placement.gpus
    fix = f"report this to the cluster's administrators, and add --exclude={node} to slurm.options"
    if len(found["uuids"]) != count:
        error = "".join(found["error"].strip().splitlines()[-1:])
        seen = f"the driver on {node} shows {len(found['uuids']) or 'none'}" + (f" ({error})" if error else "")
        raise HostError(ReasonCode.GPU_UNUSABLE, f"the job was given {pluralize(count, 'GPU')}, and {seen}; {fix}")
    listed = {gpu.uuid: gpu for gpu in query_gpus(lambda argv: subprocess.CompletedProcess(argv, **found["smi"]))}
    if missing := [uuid for uuid in found["uuids"] if uuid not in listed]:
        raise HostError(ReasonCode.GPU_UNUSABLE, f"nvidia-smi on {node} does not list the job's {missing[0]}; {fix}")
    gpus = tuple(listed[uuid] for uuid in found["uuids"])
    if others := [gpu for gpu in gpus if not matches_model(cell, gpu.name)]:
        cause = f"{node} gave a {others[0].name}, which is no {cell.axes['gpu-model']}"
        raise HostError(ReasonCode.NO_GPU, f"{cause}; select the right nodes with slurm.constraint or slurm.partition")
    find_suitable_gpus(cell, job.locked, gpus, count)
    return gpus
