"""What a launched torch script needs: its orders, its device, and a way to hand back its result."""

import json
import os
from pathlib import Path

import torch

from kit.hardware import DEVICE, GPUS

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))
BACKEND = "nccl" if GPUS else "gloo"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def orders():
    return json.loads(Path("orders.json").read_text())


def own_device():
    if not GPUS:
        return torch.device(DEVICE)
    torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(DEVICE, torch.cuda.current_device())


def peak_gpu_memory():
    """In bytes, since the last call."""
    if not GPUS:
        return None
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak


def finish(result):
    if RANK == 0:
        Path("result.json").write_text(json.dumps(result))
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
