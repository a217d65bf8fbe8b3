"""Each rank gives its number, in a tensor large enough to go through shared memory."""

import torch

from kit import ranks

if __name__ == "__main__":
    backend = ranks.orders()["backend"]
    device = ranks.own_device() if backend == "nccl" else "cpu"
    torch.distributed.init_process_group(backend)
    values = torch.full((2**22,), ranks.RANK + 1.0, device=device)
    torch.distributed.all_reduce(values)
    ranks.finish({"backend": torch.distributed.get_backend(), "sums": values.unique().tolist()})
