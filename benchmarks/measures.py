"""What every part of the benchmark shares: a row of the table, a clock, and a project to run the harness in."""

import json
import os
import statistics
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Words = Sequence[str | Path]
_MEASURED = """
import resource, sys
from dlc_matrix.cli.main import main
code = main(sys.argv[1:])
own = resource.getrusage(resource.RUSAGE_SELF)
peak = [line for line in open("/proc/self/status") if line.startswith("VmHWM")][0].split()[1]
print(own.ru_utime + own.ru_stime, int(peak) * 1024 / 1e6)
sys.exit(code)
"""


class Cost(NamedTuple):
    """The processor time and peak memory of the harness's process alone, without the cells that it starts."""

    seconds: float
    megabytes: float


@dataclass(frozen=True)
class Row:
    measure: str
    figures: str
    ratio: str
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {True: "yes", False: "**no**", None: ""}[self.met]
        return f"| {self.measure} | {self.figures} | {self.ratio} | {self.target} | {verdict} |"


def faster(measure: str, ours: float, peer: str, theirs: float, least: float | None = None) -> Row:
    target, met = (f"at least {least:g}", theirs / ours >= least) if least else ("", None)
    return Row(measure, f"{_time(ours)}; {peer} {_time(theirs)}", f"{theirs / ours:.2f} times as fast", target, met)


def within(measure: str, ours: float, peer: str, theirs: float, most: float, unit: str = "s") -> Row:
    ours_shown, theirs_shown = (_time(one) if unit == "s" else f"{one:.2f} {unit}" for one in (ours, theirs))
    figures = f"{ours_shown}; {peer} {theirs_shown}"
    return Row(measure, figures, f"{ours / theirs:.2f} times", f"at most {most:g}", ours / theirs <= most)


def under(measure: str, ours: float, most: float, unit: str) -> Row:
    return Row(measure, f"{ours:.3g} {unit}", "", f"under {most:g} {unit}", ours < most)


def _time(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds >= 100 else f"{seconds:.3g} s"


def call(words: Words, cwd: Path | None = None, env: Mapping[str, str] = {}, *, exits: int = 0) -> str:
    """Its output. A peer that fails must not pass for a quick one."""
    command = list(map(str, words))
    done = subprocess.run(
        command, cwd=cwd, env={**os.environ, **env}, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    if done.returncode != exits:
        raise SystemExit(f"error: {' '.join(command)} exited with {done.returncode}\n{done.stdout[-4000:]}")
    return done.stdout


def timed(work: Callable[[], object]) -> float:
    os.sync()  # or it pays for what the last one wrote
    started = time.monotonic()
    work()
    return time.monotonic() - started


def medians(*works: Callable[[], object], rounds: int) -> list[float]:
    """In turns, so that a busy moment is as likely to hit one as another."""
    return [statistics.median(times) for times in zip(*([timed(w) for w in works] for _ in range(rounds)), strict=True)]


def program(name: str) -> Path:
    return Path(sys.executable).with_name(name)


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path
        path.mkdir(parents=True)

    def write(self, name: str, text: str) -> Path:
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
        return path

    def harness(self, *words: str, exits: int = 0) -> str:
        return call([program("dlc-matrix"), *words], self.path, exits=exits)

    def measure(self, *words: str | Path, exits: int = 0) -> Cost:
        """Run the harness with this Python first on PATH, where the host runtime finds it."""
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        printed = call([sys.executable, "-c", _MEASURED, *words], self.path, path, exits=exits)
        return Cost(*map(float, printed.splitlines()[-1].split()))

    def cells(self) -> list[dict[str, Any]]:
        return list(json.loads((self.path / "reports/results.json").read_bytes())["cells"])
