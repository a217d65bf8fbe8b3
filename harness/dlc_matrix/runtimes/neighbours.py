"""The containers of every run on an engine: which cards they hold, and which were left by a run that is gone."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any

from docker.errors import APIError

from dlc_matrix.host.engine import LABEL, Engine, engine_faults
from dlc_matrix.host.presence import live_runs, machine, this_run

GPUS = f"{LABEL}.gpus"
RUN, _MACHINE, _UNTIL = (f"{LABEL}.{name}" for name in ("run", "machine", "until"))
# For copying the code in and the results out.
_SPARE_SECONDS = 900


def labels_for(cell_id: str, gpus: Sequence[str], timeout: float) -> dict[str, str]:
    owner = {RUN: this_run().id, _MACHINE: machine(), _UNTIL: str(int(time.time() + timeout + _SPARE_SECONDS))}
    return {f"{LABEL}.cell": cell_id, GPUS: ",".join(gpus), **owner}


def is_abandoned(labels: Mapping[str, str]) -> bool:
    """A run on another machine, or in a container of its own, can be judged only by its time limit."""
    if RUN not in labels:
        return False
    if labels.get(_MACHINE) == machine():
        return labels[RUN] not in live_runs()
    return labels.get(_UNTIL, "").isdigit() and time.time() > int(labels[_UNTIL])


def abandoned_containers(engine: Engine) -> list[str]:
    return [_name(found) for found in _containers(engine, RUN) if is_abandoned(found["Labels"])]


def remove_abandoned(engine: Engine) -> None:
    for name in abandoned_containers(engine):
        with engine_faults(), contextlib.suppress(APIError):  # another run may be at it too
            engine.api.remove_container(name, force=True, v=True)


def held_cards(engine: Engine, *, but_for: str = "") -> set[str]:
    """Also by a container that is yet to start."""
    others = [found for found in _containers(engine, GPUS) if _name(found) != but_for]
    return {card for found in others if found["State"] != "exited" for card in found["Labels"][GPUS].split(",")} - {""}


def _containers(engine: Engine, label: str) -> list[dict[str, Any]]:
    with engine_faults():
        return list(engine.api.containers(all=True, filters={"label": label}))


def _name(container: Mapping[str, Any]) -> str:
    return str((container["Names"] or [container["Id"]])[0]).lstrip("/")
