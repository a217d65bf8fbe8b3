"""Runs a kernel on each of the cell's GPUs, because a framework can list a GPU for which it has no code.

This is a separate process, which runs while pytest starts. Initialising CUDA in the pytest process would break tests
that fork, and tests that set the framework's variables before they import it.

Usage: gpu_check FRAMEWORK COUNT, or gpu_check --list to print the UUIDs of the visible GPUs.
"""

import ctypes
import importlib
import sys
import uuid
from typing import Callable, Dict


def _check_count(seen: int, count: int, name: str) -> None:
    if seen != count:
        raise RuntimeError("{} sees {} of the cell's {} GPUs".format(name, seen, count))


def _check_sum(total: float, index: int) -> None:
    if total != 8 * 8 * 8 * 2:
        raise RuntimeError("GPU {} computed a wrong result: {}".format(index, total))


def _check_torch(count: int) -> None:
    torch = importlib.import_module("torch")
    torch.cuda.init()  # this raises with the cause, whereas is_available() only returns False
    _check_count(torch.cuda.device_count(), count, "torch")
    for index in range(count):
        ones = torch.ones(8, 8, device="cuda:{}".format(index))
        _check_sum((ones @ (ones + ones)).sum().item(), index)


def _check_tensorflow(count: int) -> None:
    tf = importlib.import_module("tensorflow")
    gpus = tf.config.experimental.list_physical_devices("GPU")
    _check_count(len(gpus), count, "TensorFlow")
    tf.config.set_soft_device_placement(False)  # otherwise it silently falls back to the CPU
    for gpu in gpus:
        tf.config.experimental.set_memory_growth(gpu, True)
    for index in range(count):
        with tf.device("/GPU:{}".format(index)):
            ones = tf.ones((8, 8))
            _check_sum(float(tf.reduce_sum(tf.matmul(ones, ones + ones))), index)


def _call_driver(function: str, *arguments: object) -> None:
    status = getattr(ctypes.CDLL("libcuda.so.1"), function)(*arguments)
    if status:
        raise RuntimeError("the CUDA driver failed with error {}".format(status))


def _count_devices() -> int:
    count = ctypes.c_int()
    _call_driver("cuInit", 0)
    _call_driver("cuDeviceGetCount", ctypes.byref(count))
    return count.value


def _check_driver(count: int) -> None:
    """Without a framework there is no kernel to run, so check only that the driver sees the GPUs."""
    _check_count(_count_devices(), count, "the CUDA driver")


def _print_uuids() -> None:
    for index in range(_count_devices()):
        device, identifier = ctypes.c_int(), ctypes.create_string_buffer(16)
        _call_driver("cuDeviceGet", ctypes.byref(device), index)
        _call_driver("cuDeviceGetUuid", identifier, device)
        print("GPU-{}".format(uuid.UUID(bytes=identifier.raw)))


_CHECKS: Dict[str, Callable[[int], None]] = {"torch": _check_torch, "tensorflow": _check_tensorflow}

if __name__ == "__main__":
    if sys.argv[1] == "--list":
        _print_uuids()
    else:
        _CHECKS.get(sys.argv[1], _check_driver)(int(sys.argv[2]))
