"""GPU leases. Each pool represents a separate run, and the pools share only the lock files."""

import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dlc_matrix.errors import CancelledError
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.leases import GpuPool
from dlc_matrix.util.concurrency import Cancellation

CARDS = A, B, C, D = [Gpu(str(n), f"GPU-{n}", "H100", "580") for n in range(4)]


def test_no_gpu_is_held_twice():
    pools, guard, in_use = [GpuPool(Cancellation()) for _ in range(3)], threading.Lock(), set()

    def use(number, count):
        with pools[number % 3].lease(count, CARDS) as held:
            with guard:
                assert in_use.isdisjoint(held.gpus)
                in_use.update(held.gpus)
            time.sleep(0.001)
            with guard:
                in_use.difference_update(held.gpus)
        return len(held.gpus)

    sizes = [1, 4, 2, 0, 3, 1, 1] * 8
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(use, range(len(sizes)), sizes)) == sizes


def test_a_cell_that_waits_for_every_gpu_goes_before_a_later_one_that_needs_one(tmp_path):
    order = []

    def use(count):
        with GpuPool(Cancellation()).lease(count, CARDS):
            order.append(count)

    with ThreadPoolExecutor(2) as threads, GpuPool(Cancellation()).lease(1, [A]):
        threads.submit(use, 4)
        while not (tmp_path / "leases" / f"lease-{D.uuid}").exists():
            time.sleep(0.01)
        threads.submit(use, 1)
        time.sleep(0.2)
    assert order == [4, 1]


def test_waiting_for_a_gpu_ends_on_cancel():
    cancellation = Cancellation()
    pool = GpuPool(cancellation)
    with pool.lease(1, [A]):
        cancellation.request()
        with pytest.raises(CancelledError), pool.lease(1, [A]):
            pass


def test_a_cell_gets_only_gpus_that_suit_it_and_that_no_container_holds():
    with GpuPool(Cancellation(), lambda: {B.uuid}).lease(2, [B, C, D]) as held:
        assert held.gpus == (C, D)


def test_a_process_that_inherited_the_lease_keeps_the_gpu():
    pool = GpuPool(Cancellation())
    with pool.lease(1, [A]) as held:
        cell = subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=held.locks)
    with cell, pool.lease(1, [A, B]) as held:
        assert held.gpus == (B,)
    with pool.lease(1, [A, B]) as held:
        assert held.gpus == (A,)
