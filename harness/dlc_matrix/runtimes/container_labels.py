"""The containers of every run on an engine: which cards they hold, and which were left by a run that is gone."""

import contextlib
import time
from collections.abc import Mapping, Sequence

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.errors import RequestRefusedError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.host.locks import find_live_runs, machine_id, this_run

GPUS_LABEL = f"{LABEL}.gpus"
RUN_LABEL, _MACHINE, _UNTIL = (f"{LABEL}.{name}" for name in ("run", "machine", "until"))
# For copying the code in and the results out.
_SPARE_SECONDS = 900


def make_labels(cell_id: str, gpus: Sequence[str], timeout: float) -> dict[str, str]:
    owner = {RUN_LABEL: this_run().id, _MACHINE: machine_id(), _UNTIL: str(int(time.time() + timeout + _SPARE_SECONDS))}
    return {f"{LABEL}.cell": cell_id, GPUS_LABEL: ",".join(gpus), **owner}


def is_abandoned(labels: Mapping[str, str]) -> bool:
    """A run on another machine, or in a container of its own, can be judged only by its time limit."""
    if RUN_LABEL not in labels:
        return False
    if labels.get(_MACHINE) == machine_id():
        return labels[RUN_LABEL] not in find_live_runs()
    return labels.get(_UNTIL, "").isdigit() and time.time() > int(labels[_UNTIL])


def find_abandoned_containers(engine: ContainerEngine) -> list[str]:
    return [container.name for container in engine.list_containers(RUN_LABEL) if is_abandoned(container.labels)]


def remove_abandoned_containers(engine: ContainerEngine) -> None:
    for name in find_abandoned_containers(engine):
        with contextlib.suppress(RequestRefusedError):  # another run may be at it too
            engine.remove_container(name)


def find_busy_gpus(engine: ContainerEngine, *, excluding: str = "") -> set[str]:
    """Also by a container that is yet to start."""
    held = set()
    for container in engine.list_containers(GPUS_LABEL):
        if container.name != excluding and not container.has_exited:
            held.update(container.labels[GPUS_LABEL].split(","))
    return held - {""}
