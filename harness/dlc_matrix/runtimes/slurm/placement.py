"""Decides which GPUs a cell requests, and for how long, from what sinfo says about the nodes."""

import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dlc_matrix.errors import HostError
from dlc_matrix.matrix.cell import Cell, Deviation
from dlc_matrix.reasons import ReasonCode
from dlc_matrix.runtimes.base import Placement
from dlc_matrix.runtimes.slurm import commands
from dlc_matrix.runtimes.streams import GRACE_SECONDS
from dlc_matrix.scheduling.gpus import matches_model
from dlc_matrix.scheduling.leases import decide_gpu_count
from dlc_matrix.util.text import join_names

# The labels of a placement: the type of the GPUs as a generic resource, and features of which the node needs one.
GPU_TYPE, FEATURES = "type", "features"
# The job's time limit leaves this much for starting the container, so that the cell's own timeout comes first.
_START_SECONDS = 120


@dataclass(frozen=True)
class Node:
    """A node as a member of one partition."""

    name: str
    partition: str
    is_default: bool  # whether the partition is the default one
    max_minutes: float
    gpus: Counter[str]  # by type, which may be empty
    features: tuple[str, ...]


def list_nodes() -> list[Node]:
    return parse_nodes(commands.run("sinfo", "--noheader", "--all", "--Node", "--format=%N|%P|%l|%G|%f"))


def parse_nodes(listing: str) -> list[Node]:
    nodes = []
    for name, partition, limit, resources, features in (
        row.split("|", 4) for row in listing.splitlines() if "|" in row
    ):
        gpus: Counter[str] = Counter()
        # As in "gpu:a100:4(S:0,1),shard:8".
        for resource in re.sub(r"\(.*?\)", "", resources).split(","):
            if found := re.fullmatch(r"gpu(?::([^:]+?))??(?::no_consume)?:(\d+)", resource.strip()):
                gpus[found[1] or ""] += int(found[2])
        named = () if features.strip() == "(null)" else tuple(features.strip().split(","))
        nodes.append(Node(name, partition.rstrip("*"), partition.endswith("*"), _parse_minutes(limit), gpus, named))
    return nodes


def _parse_minutes(limit: str) -> float:
    if not (found := re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):\d+", limit.strip())):
        return math.inf
    days, hours, minutes = (int(part or 0) for part in found.groups())
    return (days * 24 + hours) * 60 + minutes


def choose_placement(cell: Cell, nodes: Sequence[Node]) -> tuple[Placement, tuple[Deviation, ...]]:
    nodes = _select_partitions(cell, nodes)
    if cell.gpus == "0":
        return Placement(), ()
    # Without a named partition, a site's rules may send the job to any that has its GPUs.
    in_default = [node for node in nodes if node.is_default and not _name_partitions(cell)]
    available, labels = _find_gpus(cell, in_default)
    if available < (1 if cell.gpus == "all" else int(cell.gpus)):
        available, labels = _find_gpus(cell, nodes)
    count, shortage = decide_gpu_count(cell, available, "the cluster's best node")
    return Placement(count, labels if count else {}), shortage


def _find_gpus(cell: Cell, nodes: Sequence[Node]) -> tuple[int, dict[str, tuple[str, ...]]]:
    """Return the most GPUs of the cell's model that one node has, and the labels that ask for them."""
    if "gpu-model" not in cell.axes:
        return max((node.gpus.total() for node in nodes), default=0), {}
    typed = [(count, kind) for node in nodes for kind, count in node.gpus.items() if kind and matches_model(cell, kind)]
    if typed:
        # Whole GPUs come before slices, which are named like "a100_1g.10gb".
        enough = [entry for entry in typed if cell.gpus != "all" and entry[0] >= int(cell.gpus)]
        count, kind = min(enough or typed, key=lambda entry: ("." in entry[1], -entry[0], entry[1]))
        return count, {GPU_TYPE: (kind,)}
    featured = [
        (node.gpus.total(), name) for node in nodes for name in node.features if node.gpus and matches_model(cell, name)
    ]
    if featured:
        return max(featured)[0], {FEATURES: tuple(sorted({name for _, name in featured}))}
    # The user's own constraint may select the model, which is checked on the node in any case.
    untyped = [node.gpus[""] for node in nodes if cell.settings.slurm.constraint]
    return max(untyped, default=0), {}


def choose_minutes(cell: Cell, nodes: Sequence[Node]) -> int:
    """Return the job's time limit. If only the time for starting exceeds the partition's limit, that is given up."""
    wanted = math.ceil((cell.settings.timeout + GRACE_SECONDS + _START_SECONDS) / 60)
    limits = [node.max_minutes for node in _select_partitions(cell, nodes) if node.is_default or _name_partitions(cell)]
    limit = max(limits, default=math.inf)
    return int(limit) if cell.settings.timeout <= limit * 60 and limit < wanted else wanted


def _name_partitions(cell: Cell) -> list[str]:
    named = cell.settings.slurm.partition or os.environ.get("SBATCH_PARTITION", "")
    return named.split(",") if named else []


def _select_partitions(cell: Cell, nodes: Sequence[Node]) -> Sequence[Node]:
    names, known = _name_partitions(cell), sorted({node.partition for node in nodes})
    if nodes and (unknown := [name for name in names if name not in known]):
        fix = f"set slurm.partition to one of {join_names(known)}"
        raise HostError(ReasonCode.CLUSTER_REFUSED, f'the cluster has no partition "{unknown[0]}"; {fix}')
    return [node for node in nodes if node.partition in names] if names else nodes
