"""The plugin for `workers = "per-gpu"`. Each worker gets one GPU, and tests that need more run in a second pass."""

import fcntl
import os
import socket
from typing import Iterator, List

import pytest

from .gpu_setup import VISIBLE_DEVICES, get_device_name
from .marks import count_needed_gpus
from .protocol import MANY_GPUS, Collected, EventWriter, JobSpec, load_launch, load_plugin_job, scratch_path


def _claim_gpu(job: JobSpec) -> None:
    """Claim a GPU with a file lock, which is released if the worker dies so that its replacement can take it."""
    for position, gpu in enumerate(job.gpus):  # noqa: B007, as the position is used after the loop
        descriptor = os.open(scratch_path(job, gpu), os.O_CREAT | os.O_RDWR)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            break
        except OSError:
            os.close(descriptor)
    else:  # the user's own -n asked for more workers than GPUs
        position = int(os.environ["PYTEST_XDIST_WORKER"][2:]) % len(job.gpus)
    os.environ[VISIBLE_DEVICES] = get_device_name(job, position)
    with socket.socket() as probe:  # otherwise every worker's torch.distributed would listen on port 29500
        probe.bind(("127.0.0.1", 0))
        os.environ["MASTER_PORT"] = str(probe.getsockname()[1])


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_collection_modifyitems(items: List["pytest.Item"]) -> Iterator[None]:
    """This is an outer wrapper so that it comes after all other selection, including that of `split`."""
    yield
    job = load_plugin_job()
    multi_gpu = [item for item in items if 1 < count_needed_gpus(item) <= len(job.gpus)]
    if load_launch(job).gpu_pass == MANY_GPUS:
        items[:] = multi_gpu
    elif multi_gpu:
        # Report them as collected now, so that they count as not reached if the second pass never runs.
        EventWriter(job).add(Collected(tests=[item.nodeid for item in multi_gpu], deferred=True))
        open(scratch_path(job, MANY_GPUS), "w").close()
        deferred_items = set(multi_gpu)
        items[:] = [item for item in items if item not in deferred_items]


# This runs at import, before any conftest.py can touch CUDA.
if "PYTEST_XDIST_WORKER" in os.environ and load_launch(load_plugin_job()).gpu_pass != MANY_GPUS:
    _claim_gpu(load_plugin_job())
