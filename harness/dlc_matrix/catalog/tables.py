"""Reads the CSV files in `data/`, and compares the version numbers in them."""

import csv
from functools import cache
from pathlib import Path

DATA_DIRECTORY = Path(__file__).with_name("data")


@cache
def read_table(table: str) -> tuple[dict[str, str], ...]:
    with (DATA_DIRECTORY / f"{table}.csv").open(encoding="utf-8", newline="") as file:
        return tuple(csv.DictReader(file))


def split_version(version: str) -> tuple[int, ...]:
    """Return the numbers of a dotted version, so that 3.10 sorts after 3.9."""
    return tuple(int(part) for part in version.split("."))


def truncate_to_minor(version: str) -> str:
    return ".".join(version.split(".")[:2])
