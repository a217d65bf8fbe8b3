"""A CUDA 12 torch: its cold build, its next patch release, and DeepSpeed's compiled ops."""

import re
from collections.abc import Iterator

from benchmarks.engine import Bench, locked_cells
from benchmarks.measures import Row, faster, timed

# torch 2.1 compiles nothing with setuptools 70.
_TABLE = 'as-of = 2024-06-01\ntorch = "{}"\npackages = {{ numpy = "1.26.4", setuptools = "69.5.1" }}'
_COMPILES = """
    def test_compiles():
        from deepspeed.ops.op_builder import CPUAdamBuilder

        assert CPUAdamBuilder().load().create_adam
"""


def cuda(bench: Bench) -> Iterator[Row]:
    assert bench.start
    folder = bench.project("cuda", _TABLE.format("2.1.1"))
    with bench.leaving_nothing():
        theirs = timed(lambda: bench.build_peer("layered", locked_cells(folder)))
    with bench.leaving_nothing():
        ours = timed(lambda: folder.harness("build"))
        yield faster("Cold build of torch 2.1.1 for CUDA 12.1", ours, "layered Dockerfile", theirs)

        bench.rewrite(folder, _TABLE.format("2.1.2"))
        before, printed = bench.disk(), folder.harness("build")
        grown = (bench.disk().images - before.images) / 1e9
        again = "NVIDIA's wheels" in printed
        told = f"{grown:.2f} GB more; NVIDIA's wheels {'built again' if again else 'neither fetched nor stored'}"
        yield Row("Its next patch release", told, "", "none of them again", not again)

        # The unique setup command gives the cell a cache of its own, which is empty at first.
        more = f'\ndeepspeed = "0.14.2"\npytest-args = "-s"\nsetup = ["true {bench.scratch.name}"]'
        bench.rewrite(folder, _TABLE.format("2.1.2") + more)
        folder.write("test_compiles.py", _COMPILES)
        folder.harness("build")
        seconds, steps = [], []
        for _ in range(2):
            seconds.append(timed(lambda: folder.harness("run")))
            [log] = folder.path.glob("reports/cells/*/log.txt")
            steps.append(len(re.findall(r"\[\d+/\d+\] c\+\+", log.read_text())))  # ninja's
        told = f"{steps[1]} compiler calls in {seconds[1]:.0f} s; the first, {steps[0]} in {seconds[0]:.0f} s"
        yield Row("A second DeepSpeed run", told, "", "none", steps[0] > 0 and steps[1] == 0)
