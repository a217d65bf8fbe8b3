"""Runs a kernel on each of the cell's GPUs. A framework that only lists a card may have no code for it.

This is a process of its own, beside pytest's start-up: CUDA in the pytest process would break tests that
fork, and tests that set the framework's variables before they import it.
"""

import ctypes
import importlib
import sys
from typing import Callable, Dict


def _expect(seen: int, count: int, who: str) -> None:
    if seen != count:
        raise RuntimeError("{} sees {} of the cell's {} GPUs".format(who, seen, count))


def _check_sum(total: float, index: int) -> None:
    if total != 8 * 8 * 8 * 2:
        raise RuntimeError("GPU {} computed a wrong result: {}".format(index, total))


def _torch(count: int) -> None:
    torch = importlib.import_module("torch")
    torch.cuda.init()  # raises with the cause, where is_available() only says no
    _expect(torch.cuda.device_count(), count, "torch")
    for index in range(count):
        ones = torch.ones(8, 8, device="cuda:{}".format(index))
        _check_sum((ones @ (ones + ones)).sum().item(), index)


def _tensorflow(count: int) -> None:
    tf = importlib.import_module("tensorflow")
    cards = tf.config.experimental.list_physical_devices("GPU")
    _expect(len(cards), count, "TensorFlow")
    tf.config.set_soft_device_placement(False)  # or it quietly uses the CPU
    for card in cards:
        tf.config.experimental.set_memory_growth(card, True)
    for index in range(count):
        with tf.device("/GPU:{}".format(index)):
            ones = tf.ones((8, 8))
            _check_sum(float(tf.reduce_sum(tf.matmul(ones, ones + ones))), index)


def _driver(count: int) -> None:
    """With no framework there is no kernel to run, but the driver must offer the cards."""
    driver = ctypes.CDLL("libcuda.so.1")
    seen = ctypes.c_int()
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(seen))
    if status:
        raise RuntimeError("the CUDA driver failed with error {}".format(status))
    _expect(seen.value, count, "the CUDA driver")


_CHECKS: Dict[str, Callable[[int], None]] = {"torch": _torch, "tensorflow": _tensorflow}

if __name__ == "__main__":
    _CHECKS.get(sys.argv[1], _driver)(int(sys.argv[2]))
