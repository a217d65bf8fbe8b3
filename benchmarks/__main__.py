"""Prints the table of docs/explanation/performance.md. Name some parts to run only those."""

import argparse
import contextlib
import os
import tempfile
from pathlib import Path

from benchmarks import builds
from benchmarks.cover import cover
from benchmarks.cuda import cuda
from benchmarks.engine import Bench
from benchmarks.scale import plan, scale
from benchmarks.schedule import schedule
from benchmarks.suites import failures, passes, report, rerun

_ON_THE_ENGINE = (builds.cold, builds.dockerfile, builds.layered, builds.verdict, builds.venv, builds.idle, rerun, cuda)
PARTS = {part.__name__: part for part in (plan, cover, scale, schedule, passes, failures, report, *_ON_THE_ENGINE)}


def main() -> None:
    parser = argparse.ArgumentParser("benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    chosen = parser.parse_args().parts or list(PARTS)
    if unknown := set(chosen) - PARTS.keys():
        parser.error(f"there is no part {', '.join(unknown)}; choose from {', '.join(PARTS)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # no one runs these tools so
    for name in [name for name in os.environ if name.startswith("TOX_")]:
        del os.environ[name]  # these are meant for the tox that started the benchmark, not for the peer
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # so that it means the same on a GPU host
    print("| Measure | Figures | Ratio | Target | Met |\n|---|---|---|---|---|", flush=True)
    with tempfile.TemporaryDirectory(prefix="benchmark-") as scratch, contextlib.ExitStack() as stack:
        bench = Bench(Path(scratch))
        if any(PARTS[name] in _ON_THE_ENGINE for name in chosen):
            stack.enter_context(bench.leaving_nothing())
        for name in chosen:
            for row in PARTS[name](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
