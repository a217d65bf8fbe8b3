"""Labels containers, so that the runs that share an engine can find busy GPUs and abandoned containers.

Different releases may share an engine, so the labels must not change.
"""

import contextlib
import time
from collections.abc import Mapping, Sequence

from dlc_matrix.engines.base import ContainerEngine
from dlc_matrix.engines.errors import RequestRefusedError
from dlc_matrix.engines.model import LABEL
from dlc_matrix.host.locks import find_live_runs, machine_id, this_run

GPUS_LABEL = f"{LABEL}.gpus"
RUN_LABEL = f"{LABEL}.run"
_MACHINE_LABEL = f"{LABEL}.machine"
_DEADLINE_LABEL = f"{LABEL}.until"
# Time beyond the cell's timeout for copying the code in and the results out.
_SPARE_SECONDS = 900


def make_labels(cell_id: str, gpus: Sequence[str], timeout: float) -> dict[str, str]:
    return {
        f"{LABEL}.cell": cell_id,
        GPUS_LABEL: ",".join(gpus),
        RUN_LABEL: this_run().id,
        _MACHINE_LABEL: machine_id(),
        _DEADLINE_LABEL: str(int(time.time() + timeout + _SPARE_SECONDS)),
    }


def is_abandoned(labels: Mapping[str, str]) -> bool:
    """Return whether the run that created a container or image has ended.

    The locks of a run on another machine, or in another container, are not visible, so its deadline is used.
    """
    if RUN_LABEL not in labels:
        return False
    if labels.get(_MACHINE_LABEL) == machine_id():
        return labels[RUN_LABEL] not in find_live_runs()
    return labels.get(_DEADLINE_LABEL, "").isdigit() and time.time() > int(labels[_DEADLINE_LABEL])


def find_abandoned_containers(engine: ContainerEngine) -> list[str]:
    return [container.name for container in engine.list_containers(RUN_LABEL) if is_abandoned(container.labels)]


def remove_abandoned_containers(engine: ContainerEngine) -> None:
    for name in find_abandoned_containers(engine):
        with contextlib.suppress(RequestRefusedError):  # Another run may be removing it too.
            engine.remove_container(name)


def find_busy_gpus(engine: ContainerEngine, *, excluding: str = "") -> set[str]:
    """Return the UUIDs of the GPUs of containers that have not exited, including those yet to start."""
    busy = set()
    for container in engine.list_containers(GPUS_LABEL):
        if container.name != excluding and not container.has_exited:
            busy.update(container.labels[GPUS_LABEL].split(","))
    return busy - {""}
