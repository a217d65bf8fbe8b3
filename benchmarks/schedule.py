"""The order of cells and the leases on GPUs, with a sleep in place of each cell."""

import os
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

from benchmarks.engine import Bench
from benchmarks.measures import Row
from dlc_matrix.matrix.cell import Cell
from dlc_matrix.scheduling.gpus import Gpu
from dlc_matrix.scheduling.leases import GpuPool
from dlc_matrix.scheduling.order import order_for_testing
from dlc_matrix.util.concurrency import Cancellation

_GPUS, _CELLS, _SEEDS = 8, 40, 20
_WIDTHS = {1: 60, 2: 25, 4: 10, 8: 5}  # in 100 cells


def schedule(bench: Bench) -> Iterator[Row]:
    with ProcessPoolExecutor(_SEEDS) as pool:  # they sleep, so they may as well do so at once
        ratios = list(pool.map(_over_the_bound, range(_SEEDS), [str(bench.scratch / "leases")] * _SEEDS))
    told = f"{statistics.mean(ratios):.2f} times on average"
    yield Row(
        "40 mixed cells on 8 stand-in GPUs",
        told,
        f"{max(ratios):.2f} times at worst",
        "at most 1.1",
        max(ratios) <= 1.1,
    )


def _over_the_bound(seed: int, leases: str) -> float:
    os.environ["DLC_MATRIX_LEASES"] = f"{leases}-{seed}"
    chance = random.Random(seed)
    widths = chance.choices(list(_WIDTHS), list(_WIDTHS.values()), k=_CELLS)
    cells = [Cell(str(number), {"gpus": str(width)}) for number, width in enumerate(widths)]
    seconds = {cell.id: chance.uniform(0.5, 5) for cell in cells}
    # The last run is never quite like this one.
    past = {cell: taken * chance.uniform(0.9, 1.1) for cell, taken in seconds.items()}
    cards, pool = (
        [Gpu(str(number), f"GPU-{number}", "stand-in", "") for number in range(_GPUS)],
        GpuPool(Cancellation()),
    )

    def run(cell: Cell) -> None:
        with pool.lease(int(cell.gpus), cards):
            time.sleep(seconds[cell.id])

    started = time.monotonic()
    with ThreadPoolExecutor(_GPUS) as testing:
        list(testing.map(run, order_for_testing(cells, past)))
    bound = max(*seconds.values(), sum(seconds[cell.id] * int(cell.gpus) for cell in cells) / _GPUS)
    return (time.monotonic() - started) / bound
