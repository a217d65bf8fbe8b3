"""Readers for single values. Each returns the normalised value or raises `Invalid`."""

import datetime
import re
import shlex
from collections.abc import Callable, Collection
from pathlib import PurePosixPath
from typing import Any
from urllib.parse import urlsplit

from packaging.utils import canonicalize_name

from dlc_matrix.matrix.document import Decimal, Invalid
from dlc_matrix.util.text import suggest_choice

NOW = "now"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_BYTES = {"k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}


def expected(what: str, found: object) -> Invalid:
    if isinstance(found, list | dict):
        shown = "a list" if isinstance(found, list) else "a table"
    elif isinstance(found, str) and not isinstance(found, Decimal):
        shown = f'"{found}"'
    else:
        shown = str(found).lower()
    return Invalid(f"expected {what}, found {shown}")


def scalar(value: object, what: str) -> str:
    """Text, or a bare number as it was typed."""
    if isinstance(value, bool) or not isinstance(value, str | int) or "\0" in str(value):
        raise expected(what, value)
    return "".join(str(value))  # a plain str, never a Decimal


def text(value: object) -> str:
    if not (found := scalar(value, "text")).strip():
        raise expected("some text", value)
    return found


def several(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def table(value: object, example: str, keys: Collection[str] = (), *, required: Collection[str] = ()) -> dict[str, Any]:
    """With no `keys`, any will do."""
    if not isinstance(value, dict):
        raise expected(f"a table, as in {example}", value)
    for key in value:
        if keys and key not in keys:
            raise Invalid(f'"{key}" is not a key here; {suggest_choice(key, keys)}')
    for key in required:
        if key not in value:
            raise Invalid(f"{key} is missing; write it as in {example}")
    return value


def boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise expected("true or false, without quotes", value)
    return value


def one_of(*choices: str, **aliases: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        typed = scalar(value, "one of " + ", ".join(choices))
        found = aliases.get(typed.strip().lower(), typed.strip().lower())
        if found not in choices:
            raise Invalid(f'"{typed}" is not a choice; {suggest_choice(typed, choices)}')
        return found

    return read


def matching(pattern: str, what: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        if not re.fullmatch(pattern, found := scalar(value, what).strip(), re.ASCII):
            raise expected(what, value)
        return found

    return read


image_reference = matching(r"\w[\w.:/@-]*", 'an image such as "ubuntu:22.04"')


def repository(value: object) -> str:
    """A registry's host alone gets a repository named after this tool."""
    what = 'a repository without a tag, such as "ghcr.io/team/cells"'
    typed = scalar(value, what).strip().removeprefix("https://").removeprefix("http://").rstrip("/")
    part = r"[a-z0-9]+(?:(?:\.|__?|-+)[a-z0-9]+)*"
    found = re.fullmatch(rf"(localhost|[\w-]+(?:\.[\w-]+)+|[\w.-]+:\d+)((?:/{part})*)", typed, re.ASCII)
    if not found:
        # Without a host, the images and the code's dependencies would go to Docker Hub unasked.
        raise expected(f"{what}, with its host and in lower case", value)
    return found[1] + (found[2] or "/dlc-matrix")


def index_name(value: object) -> str:
    return matching(r"[A-Za-z0-9][\w-]*", "a name from indexes")(value).lower().replace("_", "-")


def package_name(value: object) -> str:
    name = canonicalize_name(matching(r"[A-Za-z0-9][\w.-]*", "one package's name")(value))
    return "torch" if name == "pytorch" else name


def project(value: object) -> str:
    """As pip takes it: a folder, with any extras."""
    found = re.fullmatch(r"(?:-e\s+)?([^\[\]]+?)\s*(?:\[([\w\s,.-]*)\])?", text(value).strip())
    if not found:
        raise expected('a folder, with any extras, as in ".[test]"', value)
    extras = sorted({canonicalize_name(name) for name in re.findall(r"[\w.-]+", found[2] or "")})
    return inner_path(found[1]) + (f"[{','.join(extras)}]" if extras else "")


def count_or(word: str) -> Callable[[object], str]:
    def read(value: object) -> str:
        what = f'a whole number or "{word}"'
        found = scalar(value, what).strip().lower().replace("_", "-")
        if not re.fullmatch(rf"[0-9]{{1,4}}|{word}", found):
            raise expected(what, value)
        return found if found == word else str(int(found))

    return read


def seconds(value: object) -> float:
    what = 'a duration such as "90s", "20m" or "1h30m"'
    found = "".join(scalar(value, what).lower().split())
    part = r"(\d+(?:\.\d+)?)(d(?:ays?)?|h(?:ours?|rs?)?|m(?:inutes?|ins?)?|s(?:econds?|ecs?)?)"
    # A bare number is refused: it is minutes to GitHub and seconds to pytest.
    if not re.fullmatch(f"(?:{part})+", found):
        raise expected(what, value)
    total = sum(float(amount) * _SECONDS[unit[0]] for amount, unit in re.findall(part, found))
    if not 0 < total <= 365 * _SECONDS["d"]:
        raise expected("a duration above zero and under a year", value)
    return total


def size(value: object) -> int:
    what = 'a size such as "512m" or "16g"'
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*([kmgt])(?:i?b|i)?", scalar(value, what).strip().lower())
    if not found or not float(found[1]):
        raise expected(what, value)
    return int(float(found[1]) * _BYTES[found[2]])


def day(value: object) -> str:
    if isinstance(value, datetime.date):
        return value.isoformat()[:10]
    what = f'a date such as "2024-01-15", or "{NOW}"'
    if scalar(value, what).strip().lower() == NOW:
        return NOW
    try:
        return datetime.date.fromisoformat(scalar(value, what).strip()).isoformat()
    except ValueError:
        raise expected(what, value) from None


def inner_path(value: object) -> str:
    path = PurePosixPath(text(value).strip().replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts:
        raise expected("a path inside the folder of the matrix file", value)
    return str(path)


def words(value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise Invalid(f"{str(error).lower()}; close the quote, or write a list of arguments") from None


def mount(value: object) -> str:
    found = text(value)
    if not re.fullmatch(r"[^:]+:/[^:]+(:r[ow])?", found):
        raise expected('"host-path:/cell-path", with ":ro" at the end for read-only', value)
    return found


def url(value: object) -> str:
    found = text(value).strip().rstrip("/")
    try:
        parts = urlsplit(found)
    except ValueError:
        raise expected("an http or https address", value) from None
    if parts.scheme not in ("http", "https") or not parts.hostname:
        raise expected("an http or https address", value)
    return found


def count(value: object) -> int:
    if isinstance(value, bool) or not re.fullmatch("[0-9]{1,2}", str(value)):
        raise expected("a whole number from 0 to 99", value)
    return int(str(value))
