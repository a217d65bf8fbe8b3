"""Measures `dlc-matrix api` on the known changes in symbols.csv, each with an empty cache."""

import argparse
import csv
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from uv import find_uv_bin

Row = dict[str, str]

_MIN_RIGHT = 20
_MAX_MEDIAN_SECONDS = 10
_LOOK_UP = """
import inspect, pkgutil, sys
path, _, keyword = sys.argv[1].removesuffix("=)").partition("(")
try:
    value = pkgutil.resolve_name(path)
except AttributeError:
    print(False)
else:
    print(not keyword or keyword in inspect.signature(value).parameters)
"""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--verify",
        action="store_true",
        help="check the table instead: install and import both releases of each row that has `import_with`",
    )
    with Path(__file__).with_suffix(".csv").open() as file:
        rows = list(csv.DictReader(file))
    return _verify(rows) if parser.parse_args().verify else _measure(rows)


def _measure(rows: list[Row]) -> int:
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Users do not compile every import each time.
    verdicts, seconds, cpu_seconds = [], [], []
    for package, symbol in dict.fromkeys((row["package"], row["symbol"]) for row in rows):
        started, cpu_before = time.monotonic(), _get_cpu_seconds()
        with tempfile.TemporaryDirectory() as empty:
            command = [sys.executable, "-m", "dlc_matrix", "api", package, symbol, "--json"]
            environment = {**os.environ, "DLC_MATRIX_CACHE": empty}
            answer = json.loads(subprocess.check_output(command, cwd=empty, env=environment, stderr=subprocess.DEVNULL))
            seconds.append(time.monotonic() - started)
        cpu_seconds.append(_get_cpu_seconds() - cpu_before)
        is_right = all(_has_change(answer, row) for row in rows if row["symbol"] == symbol)
        verdicts.append("unknown" if answer["unknown"] else "right" if is_right else "wrong")
        print(f"{verdicts[-1]:8}{seconds[-1]:5.1f} s {cpu_seconds[-1]:5.1f} s of CPU  {symbol}", flush=True)
    right, unknown, wrong = map(verdicts.count, ("right", "unknown", "wrong"))
    median = statistics.median(seconds)
    print(f"{right} right, {unknown} unknown, {wrong} wrong")
    print(f"median {median:.1f} s ({statistics.median(cpu_seconds):.1f} s of CPU), slowest {max(seconds):.1f} s")
    return int(right < _MIN_RIGHT or wrong > 0 or median >= _MAX_MEDIAN_SECONDS)


def _get_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _has_change(answer: dict[str, Any], row: Row) -> bool:
    spans = answer["present"]
    if row["change"] == "added":
        return bool(answer["added_in"] == row["release"])
    is_latest = bool(spans) and spans[-1]["last"] == row["previous"]
    return answer["removed_in"] == row["release"] if is_latest else row["previous"] in [one["last"] for one in spans]


def _verify(rows: list[Row]) -> int:
    mistakes = 0
    for row in (row for row in rows if row["import_with"]):
        found = [_look_up(row, version) for version in (row["previous"], row["release"])]
        is_confirmed = found == [row["change"] == "removed", row["change"] == "added"]
        mistakes += not is_confirmed
        print(f"{'confirmed' if is_confirmed else 'refuted':10}{row['symbol']}", flush=True)
    return int(mistakes > 0)


def _look_up(row: Row, version: str) -> bool:
    packages = ["--with", f"{row['package']}=={version}", "--with", row["import_with"]]
    command = [find_uv_bin(), "run", "--quiet", "--no-project", "--isolated", "--python", "3.11", *packages]
    return subprocess.check_output([*command, "python", "-c", _LOOK_UP, row["symbol"]], text=True).strip() == "True"


if __name__ == "__main__":
    sys.exit(main())
