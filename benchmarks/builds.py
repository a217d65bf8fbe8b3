"""Cold builds, disk, and a warm run: two torch 1.x releases by three of transformers, and then a fourth."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.engine import Bench, locked_cells
from benchmarks.measures import Folder, Row, Words, call, faster, medians, program, timed, within
from dlc_matrix.images.pythons import install_host_python
from dlc_matrix.locking.model import LockedCell, Pin
from dlc_matrix.util.concurrency import Cancellation

_TABLE = 'as-of = 2023-07-01\ntorch = ["1.11.0", "1.12.1"]\ntransformers = ["4.26.1", "4.28.1", "4.30.2"{}]'
_SUITE = """
    import time, pytest, torch

    @pytest.mark.parametrize("n", range(40))
    def test_step(n):
        model, ends = torch.nn.Linear(64, 64), time.monotonic() + 0.45
        while time.monotonic() < ends:
            model(torch.ones(8, 64)).sum().backward()
        assert model.weight.grad.any()
"""


def builds(bench: Bench) -> Iterator[Row]:
    assert bench.start
    folder = bench.project("builds", _TABLE.format(""))
    six = locked_cells(folder)
    grown = bench.project("grown", _TABLE.format(', "4.29.2"'))
    added = [one for one in locked_cells(grown) if "4.29.2" in one.cell.id]
    with bench.leaving_nothing():
        before = bench.disk()
        ours = timed(lambda: folder.harness("build", "--locked"))
        after = bench.disk()
        ours_again = timed(lambda: grown.harness("build", "--locked"))
        yield from _warm(bench, folder, six[-1].cell.id)
    with bench.leaving_nothing():
        layered = timed(lambda: bench.build_peer("layered", six))
        layered_again = timed(lambda: bench.build_peer("layered", added))
    yield faster("Cold build of six cells", ours, "B", layered, 1.5)
    yield faster("One more transformers version", ours_again, "B", layered_again, 3)
    python = install_host_python(six[0].target, bench.network, Cancellation())
    limit, distinct = _limit(bench, python, six)
    yield within("Cold build of six cells", ours, "uv alone", limit, 2)
    row = within("Disk for their images", (after.images - before.images) / 1e9, "distinct", distinct / 1e9, 1.15, "GB")
    caches = f"{row.figures}; caches {max(0, after.caches - before.caches) / 1e9:.2f} GB"
    yield Row(row.measure, caches, row.ratio, row.target, row.met)
    yield faster("Cold build of six cells", ours, "C", _tox(bench, python, six))
    with bench.leaving_nothing():
        yield faster("Cold build of six cells", ours, "A", timed(lambda: bench.build_peer("single", six)), 3)


def _warm(bench: Bench, folder: Folder, cell: str) -> Iterator[Row]:
    folder.write("test_steps.py", _SUITE)
    image = folder.harness("build", cell).split()[-1]
    bare = ["docker", "run", "--rm", "--init", "--shm-size=8g", f"--volume={folder.path}:/code", "--workdir=/code"]
    bare += [image, "python", "-B", "-m", "pytest", "-p", "no:cacheprovider", "--junitxml=/tmp/junit.xml"]
    ours, theirs = medians(lambda: folder.harness("run", cell), lambda: call(bare), rounds=3)
    yield within("Warm run of a 20-second torch suite", ours, "D", theirs, 1.08)

    peer = Folder(bench.scratch / "trivial")
    peer.write("tox.ini", "[testenv]\nskip_install = true\ndeps = pytest\ncommands = pytest")
    peer.write("test_it.py", "def test_it(): pass")

    def tox() -> None:
        call([program("tox"), "run"], peer.path, bench.network.host_environment())

    tox()
    idle = (lambda: folder.harness("build"), lambda: folder.harness("run", "--resume", cell))
    build, resume, theirs = medians(*idle, tox, rounds=7)
    assert folder.cells()[0]["reused"]
    yield within("`build` with nothing to do", build, "warm tox", theirs, 1)
    yield within("`run --resume` with nothing changed", resume, "warm tox", theirs, 1)


def _limit(bench: Bench, python: Path, cells: Sequence[LockedCell]) -> tuple[float, int]:
    """The time and the bytes of each distinct wheel, installed once. One call takes one release of a package."""
    rounds: list[dict[str, Pin]] = []
    for pin in dict.fromkeys(pin for locked in cells for pin in locked.pins):
        if all(pin.name in taken for taken in rounds):
            rounds.append({})
        next(taken for taken in rounds if pin.name not in taken)[pin.name] = pin
    top = bench.scratch / "limit"
    uv: Words = [program("uv"), "pip", "install", "--no-config", "--no-deps", "--compile-bytecode", "--python", python]
    env = {**bench.network.host_environment(), "UV_CACHE_DIR": str(top / "cache")}

    def install() -> None:
        for number, pins in enumerate(rounds):
            call([*uv, "--target", top / f"site-{number}", *map(str, pins.values())], env=env)

    seconds = timed(install)
    size = sum(file.stat().st_size for file in top.glob("site-*/**/*") if file.is_file())
    shutil.rmtree(top)
    return seconds, size


def _tox(bench: Bench, python: Path, cells: Sequence[LockedCell]) -> float:
    """With tox-uv's defaults, which compile no bytecode."""
    peer = Folder(bench.scratch / "tox")
    names = [f"cell{number}" for number in range(len(cells))]
    for name, locked in zip(names, cells, strict=True):
        peer.write(f"{name}.txt", "\n".join(map(str, locked.pins)))
    settings = f"skip_install = true\npass_env = *\nbase_python = {python}\ndeps = -r {{env_name}}.txt"
    peer.write("tox.ini", f"[tox]\nenv_list = {','.join(names)}\n[testenv]\n{settings}")
    env = {**bench.network.host_environment(), "UV_CACHE_DIR": str(peer.path / "cache")}
    # Two uv processes would each fetch the same torch, so the first cell of each goes ahead.
    firsts = ",".join(names[:: len(names) // 2])
    tox: Words = [program("tox"), "run-parallel", "--notest", "--parallel=2", "--parallel-no-spinner"]
    seconds = timed(lambda: [call(words, peer.path, env) for words in ([*tox, "-e", firsts], tox)])
    shutil.rmtree(peer.path)
    return seconds
