"""The cell's GPUs. A cell that has none runs the same tests on its CPU."""

import os
import subprocess
import sys
from functools import lru_cache

import pytest


@lru_cache(maxsize=None)
def _listed(field="uuid"):
    try:
        listing = subprocess.check_output(["nvidia-smi", "--query-gpu=" + field, "--format=csv,noheader"], timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    return listing.decode().split()


def cards():
    """The numbers of the visible cards, in the order of the PCI bus. The `deepspeed` launcher takes no UUIDs."""
    if os.environ.get("DLC_MATRIX_GPUS") == "0":
        return []
    if "CUDA_VISIBLE_DEVICES" not in os.environ:
        return list(range(len(_listed())))
    entries = filter(None, os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    return [n for entry in entries for n, uuid in enumerate(_listed()) if entry == str(n) or uuid.startswith(entry)]


# The harness's word comes first, so that a card that cannot be found fails the tests and never moves them to the CPU.
GPUS = int(os.environ["DLC_MATRIX_GPUS"]) if "DLC_MATRIX_GPUS" in os.environ else len(cards())
DEVICE = "cuda" if GPUS else "cpu"


def skip_if_holding_an_exclusive_gpu():
    """In exclusive-process mode, no other process can use a GPU once pytest has, and pytest cannot release it."""
    torch = sys.modules.get("torch")
    if GPUS and torch and torch.cuda.is_initialized():
        modes = _listed("compute_mode")
        if any(mode.startswith("Exclusive") for index, mode in enumerate(modes) if index in cards()):
            pytest.skip("the GPU is in exclusive-process mode and an earlier test holds it; run this test alone")


def with_ranks(count):
    """The mark for a test of that many processes: each has a card, unless all are on the CPU."""
    return pytest.mark.gpus(count if GPUS else 0)
