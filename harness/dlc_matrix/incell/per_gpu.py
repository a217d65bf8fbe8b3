"""The plugin for `workers = "per-gpu"`: a card for each worker, then a second pass for tests that need several."""

import fcntl
import os
import socket
from typing import List

import pytest

from .marks import gpus_needed
from .protocol import (
    MANY_GPUS,
    Collected,
    EventWriter,
    JobSpec,
    load_launch,
    load_plugin_job,
    scratch_path,
)


def _claim_a_card(job: JobSpec) -> None:
    """By a lock that dies with the worker, since its replacement gets a new number."""
    cards = job.gpus
    for card in cards:
        descriptor = os.open(scratch_path(job, card), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except OSError:
            os.close(descriptor)
    else:  # more workers than cards, by the user's own -n
        card = cards[int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(cards)]
    os.environ["CUDA_VISIBLE_DEVICES"] = card
    with socket.socket() as probe:  # or each worker's torch.distributed would listen on 29500
        probe.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(probe.getsockname()[1])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: List["pytest.Item"]) -> None:
    job = load_plugin_job()
    several = [item for item in items if 1 < gpus_needed(item) <= len(job.gpus)]
    if load_launch(job).gpu_pass == MANY_GPUS:
        items[:] = several
    elif several:
        # Counted as collected now, so that they are missed if the second pass never comes.
        EventWriter(job).add(Collected(tests=[item.nodeid for item in several], deferred=True))
        open(scratch_path(job, MANY_GPUS), "w").close()
        later = set(several)
        items[:] = [item for item in items if item not in later]


# At import, which is before any conftest.py can touch CUDA.
if "PYTEST_XDIST_WORKER" in os.environ and load_launch(load_plugin_job()).gpu_pass != MANY_GPUS:
    _claim_a_card(load_plugin_job())
