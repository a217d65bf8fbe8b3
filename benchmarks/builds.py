"""Cold builds and their disk space: two torch 1.x releases by three of transformers, and then a fourth."""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import median

from benchmarks.engine import Bench, Disk, locked_cells
from benchmarks.measures import Folder, Row, Words, call, faster, medians, program, timed, within
from dlc_matrix.images.pythons import install_host_python
from dlc_matrix.locking.model import LockedCell, Pin
from dlc_matrix.util.concurrency import Cancellation

_TABLE = 'as-of = 2023-07-01\ntorch = ["1.11.0", "1.12.1"]\ntransformers = ["4.26.1", "4.28.1", "4.30.2"{}]'
_COLD = "Cold build of six cells"
_MODEL_TEST = """
    import torch, transformers

    def test_forward():
        config = transformers.BertConfig(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
        output = transformers.BertModel(config)(torch.ones(1, 4, dtype=torch.long))
        assert output.last_hidden_state.shape == (1, 4, 16)
"""


@dataclass(frozen=True)
class _Grid:
    """A locked project of six cells, with a tox.ini that has the same pins."""

    folder: Folder
    cells: list[LockedCell]
    python: Path  # on the host


@dataclass(frozen=True)
class _Build:
    seconds: float
    disk: Disk
    seconds_to_add: float  # for the cells of a fourth transformers release
    added: list[LockedCell]


def cold(bench: Bench) -> Iterator[Row]:
    grid, ours = _make_grid(bench), _build_images(bench)
    limit, distinct = _limit(bench, grid.python, grid.cells)
    yield within(_COLD, ours.seconds, "uv alone", limit, 2)
    row = within("Disk for their images", ours.disk.images / 1e9, "distinct", distinct / 1e9, 1.15, "GB")
    yield Row(row.measure, f"{row.figures}; caches {ours.disk.caches / 1e9:.2f} GB", row.ratio, row.target, row.met)


def dockerfile(bench: Bench) -> Iterator[Row]:
    grid, ours = _make_grid(bench), _build_images(bench)
    with bench.leaving_nothing():
        theirs = timed(lambda: bench.build_peer("single", grid.cells))
    yield faster(_COLD, ours.seconds, "simple Dockerfile", theirs, 4)


def layered(bench: Bench) -> Iterator[Row]:
    grid, ours = _make_grid(bench), _build_images(bench)
    with bench.leaving_nothing():
        theirs = timed(lambda: bench.build_peer("layered", grid.cells))
        to_add = timed(lambda: bench.build_peer("layered", ours.added))
    yield faster(_COLD, ours.seconds, "layered Dockerfile", theirs, 1.5)
    yield faster("One more transformers version", ours.seconds_to_add, "layered Dockerfile", to_add, 3)


def verdict(bench: Bench) -> Iterator[Row]:
    """Each tool is asked for all six cells, and is stopped once it has reported the first, which has no GPU."""
    assert bench.start
    grid = _make_grid(bench)
    with bench.leaving_nothing():
        ours = _time_first_verdict(grid, [program("dlc-matrix"), "run", "--locked"], r"partial \S+: 1 passed", {})
    with _make_empty_caches(bench, grid) as env:
        theirs = _time_first_verdict(grid, [program("tox"), "run"], r"cell\d: OK", env)
    yield within("Fresh clone to the first verdict", ours, "tox-uv", theirs, 1.5)


def venv(bench: Bench) -> Iterator[Row]:
    grid = _make_grid(bench)
    command: Words = [program("dlc-matrix"), "build", "--locked", "--runtime=venv"]
    tox: Words = [program("tox"), "run-parallel", "--notest", "--parallel=2", "--parallel-no-spinner"]
    # Two uv processes would each fetch the same torch, so the first cell of each goes ahead.
    firsts: Words = [*tox, "-e", f"cell0,cell{len(grid.cells) // 2}"]

    def measure(*commands: Words) -> float:
        shutil.rmtree(grid.folder.path / ".tox", ignore_errors=True)
        with _make_empty_caches(bench, grid) as env:
            return timed(lambda: [call(words, grid.folder.path, env) for words in commands])

    ours, theirs = zip(*((measure(command), measure(firsts, tox)) for _ in range(3)), strict=True)
    yield within(f"{_COLD} with `--runtime venv`", median(ours), "tox-uv", median(theirs), 1)


def idle(bench: Bench) -> Iterator[Row]:
    """Commands that find nothing to do."""
    folder, peer = bench.project("idle", ""), Folder(bench.scratch / "trivial")
    peer.write("tox.ini", "[testenv]\nskip_install = true\ndeps = pytest\ncommands = pytest")
    for project in (folder, peer):
        project.write("test_it.py", "def test_it(): pass")

    def tox() -> None:
        call([program("tox"), "run"], peer.path, bench.network.host_environment())

    with bench.leaving_nothing():
        tox()
        folder.harness("run")
        commands = (lambda: folder.harness("build"), lambda: folder.harness("run", "--resume"))
        build, resume, theirs = medians(*commands, tox, rounds=7)
    assert folder.cells()[0]["reused"]
    yield within("`build` with nothing to do", build, "warm tox", theirs, 1)
    yield within("`run --resume` with nothing changed", resume, "warm tox", theirs, 1)


@cache
def _make_grid(bench: Bench) -> _Grid:
    folder = bench.project("grid", _TABLE.format("") + "\nsubstitutes = true")  # A venv has no base image.
    cells = locked_cells(folder)
    python = install_host_python(cells[0].target, bench.network, Cancellation())
    names = [f"cell{number}" for number in range(len(cells))]
    for name, locked in zip(names, cells, strict=True):
        folder.write(f"{name}.txt", "\n".join(map(str, locked.pins)))
    settings = "skip_install = true\npass_env = *\ndeps = -r {env_name}.txt\ncommands = pytest"
    folder.write("tox.ini", f"[tox]\nenv_list = {','.join(names)}\n[testenv]\nbase_python = {python}\n{settings}")
    folder.write("test_model.py", _MODEL_TEST)
    git = ["git", "-c", "user.name=benchmark", "-c", "user.email=benchmark@example.invalid"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Add six cells"]):
        call([*git, *words], folder.path)
    return _Grid(folder, cells, python)


@cache
def _build_images(bench: Bench) -> _Build:
    assert bench.start
    folder, grown = _make_grid(bench).folder, bench.project("grown", _TABLE.format(', "4.29.2"'))
    with bench.leaving_nothing():
        before = bench.disk()
        seconds = timed(lambda: folder.harness("build", "--locked"))
        after = bench.disk()
        to_add = timed(lambda: grown.harness("build", "--locked"))
    disk = Disk(after.images - before.images, max(0, after.caches - before.caches))
    return _Build(seconds, disk, to_add, [one for one in locked_cells(grown) if "4.29.2" in one.cell.id])


@contextlib.contextmanager
def _make_empty_caches(bench: Bench, grid: _Grid) -> Iterator[dict[str, str]]:
    """Yield the variables with which tox and the venv runtime find the same Python, and nothing else from before."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as top:
        yield {
            **bench.network.host_environment(),
            "PATH": f"{grid.python.parent}{os.pathsep}{os.environ['PATH']}",
            "UV_CACHE_DIR": f"{top}/uv",
            "DLC_MATRIX_CACHE": f"{top}/dlc-matrix",
        }


def _time_first_verdict(grid: _Grid, words: Words, passed: str, env: Mapping[str, str]) -> float:
    """Return the seconds from `git clone` until the command prints a line that begins with the pattern `passed`."""
    with tempfile.TemporaryDirectory(dir=grid.folder.path.parent) as clone:
        os.sync()
        started, lines = time.monotonic(), []
        call(["git", "clone", grid.folder.path, clone])
        variables = {**os.environ, **env, "PYTHONUNBUFFERED": "1"}
        with subprocess.Popen(
            words, cwd=clone, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
        ) as process:
            assert process.stdout
            for line in process.stdout:
                lines.append(line)
                if re.match(passed, line):
                    seconds = time.monotonic() - started
                    process.send_signal(signal.SIGINT)
                    process.communicate()
                    return seconds
    raise SystemExit(f"error: {words[0]} reported no passing cell\n{''.join(lines)[-4000:]}")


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
